"""Reads a JSON or TOML file as one object."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from counterfoil.errors import ConfigError
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject

_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?\*/|(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|["'\\/bfnrt\r\n]|(?P<unknown>.))""")


def read_document(path: Path) -> JsonObject:
    text = read_text(path)
    is_json = _is_json(path, text)
    try:
        document = _parse_json(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("<string>:", "line ")
        raise ConfigError(f"{path}: this is not valid {'JSON' if is_json else 'TOML'}: {reason}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error.message}") from None
    if not isinstance(document, dict):
        raise ConfigError(f'{path}: the file must hold one object, such as {{"mcpServers": {{...}}}}.')
    return document


def within(folder: Path, path: str) -> Path:
    """A path that a file names, which may be relative or start with ~."""
    return folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)


def value_at(document: Any, *keys: str) -> Any:
    """None where a key is missing, or the path leads through something that is not an object."""
    for key in keys:
        if not isinstance(document, dict):
            return None
        document = document.get(key)
    return document


def object_at(document: Any, *keys: str) -> JsonObject:
    value = value_at(document, *keys)
    return value if isinstance(value, dict) else {}


def list_at(document: Any, *keys: str) -> list[Any]:
    value = value_at(document, *keys)
    return value if isinstance(value, list) else []


def _is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonc", ".toml"):
        return suffix != ".toml"
    return text.lstrip().startswith(("{", "/"))  # An object or a comment.


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_as_object)
    except ValueError:
        _check_escapes(text)
        import json5  # It is slow, so it is kept for files with comments or trailing commas.

        return json5.loads(text, object_pairs_hook=_as_object)


def _as_object(pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    """Repeated plain values pass, as people repeat a key such as "//" for comments."""
    found: JsonObject = {}
    for key, value in pairs:
        if isinstance(found.get(key), dict) and found[key] != value:
            raise ConfigError(f"'{key}' is defined twice. Rename or remove one of them.")
        found[key] = value
    return found


def _check_escapes(text: str) -> None:
    """JSON5 drops the backslash of an escape that it does not know, which would garble a Windows path."""
    for token in _COMMENT_OR_STRING.finditer(text):
        for escape in _ESCAPE.finditer(token["string"] or ""):
            if escape["unknown"]:
                line = text.count("\n", 0, token.start() + escape.start()) + 1
                raise ValueError(rf"line {line} has {escape[0]}, which is not an escape. Write each backslash as \\")
