"""A tool's policy as a form, and a submitted form as a patch of only what was changed."""

from typing import Any

from starlette.datastructures import ImmutableMultiDict

from counterfoil.catalog import schemas
from counterfoil.catalog.policy.model import difference
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path
from counterfoil.util.redaction import MASK
from counterfoil_admin.console.formats import pretty
from counterfoil_admin.operations.tools import ToolView

Form = ImmutableMultiDict[str, str]

SWITCHES = ("enabled", "require_receipt", "require_approval", "show_receipt", "pin")
_TEXTS = ("description", "effect", "repeat", "timeout_seconds", "rate_limit", "grounds", "failed_if")
_OBJECTS = ("confirm", "preview", "fixed", "defaults")
_LISTS = ("grounded", "redact")
_RENAME = "rename:"


def parameters(tool: ToolView) -> list[str]:
    """Those of its schema, and any others that its policy names."""
    policy, declared = tool.model_dump(), schemas.parameter_paths(tool.source_definition["inputSchema"])
    return list(dict.fromkeys([*map(format_path, declared), *policy["rename"], *policy["grounded"], *policy["redact"]]))


def form_of(tool: ToolView) -> Form:
    policy: JsonObject = tool.model_dump() | {"timeout_seconds": f"{tool.model_dump()['timeout_seconds']:g}"}
    return Form(
        [
            ("revision", str(tool.revision)),
            *((name, "on") for name in SWITCHES if policy[name]),
            *((name, _shown(name, policy[name] or "")) for name in _TEXTS),
            *((name, pretty(policy[name]) if policy[name] else "") for name in _OBJECTS),
            *((name, path) for name in _LISTS for path in policy[name]),
            *((_RENAME + path, name) for path, name in policy["rename"].items()),
        ]
    )


def patch_from(tool: ToolView, form: Form) -> JsonObject:
    """A field that was left alone makes no override, and a masked value that was left alone stays what it is."""
    before, after = _policy(form_of(tool)), _policy(form)
    for name in ("fixed", "defaults"):
        typed = after[name] if isinstance(after[name], dict) else {}
        for path, value in (before[name] or {}).items():
            if value == MASK and isinstance(typed.get(path), dict):  # a patch would merge it with what is hidden
                raise Problem("invalid_policy", f"{name}: to replace {path} with an object, first save without it.")
    return {name: difference(before[name], value) for name, value in after.items() if value != before[name]}


def _policy(form: Form) -> JsonObject:
    policy: JsonObject = {name: name in form for name in SWITCHES}
    policy |= {name: form.get(name, "").replace("\r\n", "\n").strip() or None for name in _TEXTS}
    policy |= {name: _parsed(name, form.get(name, "")) for name in ("timeout_seconds", *_OBJECTS)}
    policy |= {name: sorted(form.getlist(name)) for name in _LISTS}
    renames = ((key.removeprefix(_RENAME), new.strip()) for key, new in form.items() if key.startswith(_RENAME))
    return policy | {"rename": {path: new for path, new in renames if new}}


def _shown(name: str, text: str) -> str:
    """A browser drops the line breaks from a one-line field, which would count as an edit."""
    return text if name == "description" else " ".join(text.splitlines())


def _parsed(name: str, text: str) -> Any:
    try:
        return jsontext.loads_input(text.encode()) if text.strip() else None
    except ValueError as error:
        kind = "a number" if name == "timeout_seconds" else f"valid JSON ({error})"
        raise Problem("invalid_policy", f"{name}: this is not {kind}.") from None
