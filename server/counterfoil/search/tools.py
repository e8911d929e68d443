"""`search_tools` and `call_tool`: their definitions, and how their arguments and results are written and read.

A call to `call_tool` is unwrapped where it arrives or is reported. From there on, it is the call inside it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from counterfoil.catalog.policy import is_valid_name
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

SEARCH_TOOLS = "search_tools"
CALL_TOOL = "call_tool"
DEFAULT_LIMIT = 5
MAX_LIMIT = 50

DEFINITIONS: dict[str, JsonObject] = {
    SEARCH_TOOLS: {
        "name": SEARCH_TOOLS,
        "description": (
            "Search for a tool. Many more are available than are listed, so search before you say that something "
            "cannot be done. Returns the best matches, each with its name, description and input schema, and whether "
            f"it is an action. Searching changes nothing. To use a match, pass its name to {CALL_TOOL}."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What you want to do, in a few words, or a tool's name."},
                "limit": {
                    "type": "integer",
                    "minimum": 1,
                    "description": f"How many to return: {DEFAULT_LIMIT} by default, and at most {MAX_LIMIT}.",
                },
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    },
    CALL_TOOL: {
        "name": CALL_TOOL,
        "description": f"Run a tool that {SEARCH_TOOLS} has found, and get its result.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's name."},
                "arguments": {
                    "type": "object",
                    "additionalProperties": True,
                    "description": "The tool's arguments, as its input schema describes them.",
                },
            },
            "required": ["name"],
        },
        # An assistant asks its user's permission by these, and the tool behind it may be any.
        "annotations": {"readOnlyHint": False, "destructiveHint": True},
    },
}

_NOTHING_FOUND = "No tool matches. Try other words, or an empty query to see some of the tools."
_LISTING = re.compile(r'\\*"input(?:Schema|_schema)\\*"\s*:|' + re.escape(_NOTHING_FOUND))
_PREFIXED = r"(?:.*[_.:/-])?{}(?:_mcp_.+)?"  # Most clients put a server's name in front, and LibreChat puts it behind.
_CALL_TOOL_NAME = re.compile(_PREFIXED.format(CALL_TOOL))
_SEARCH_TOOLS_NAME = re.compile(_PREFIXED.format(SEARCH_TOOLS))
_NAMES_A_SERVER = re.compile(r"mcp|counterfoil|__|[.:/]", re.IGNORECASE)


@dataclass(frozen=True)
class Wrapper:
    """A call to `call_tool` as it was written. Chat checkpoints store these, so the fields' names must not change."""

    name: str
    arguments: JsonObject


def read_search(arguments: JsonObject) -> tuple[str, int]:
    """The query and the limit. Raises `invalid_arguments`."""
    query = arguments.get("query")
    limit = arguments.get("limit")
    if not isinstance(query, str):
        raise Refusal("invalid_arguments", f"{SEARCH_TOOLS} needs `query`: a few words on what you want to do.")
    if limit is None:
        return query, DEFAULT_LIMIT
    if isinstance(limit, str):
        limit = int(limit) if re.fullmatch(r"[0-9]{1,9}", limit) else None
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 1 or limit % 1:
        raise Refusal("invalid_arguments", "`limit` must be a whole number, and at least 1.")
    return query, min(int(limit), MAX_LIMIT)


def write_listing(tools: Sequence[Tool]) -> JsonObject:
    """What a search returns."""
    if not tools:
        return {"tools": [], "note": _NOTHING_FOUND}
    entries = [
        {
            "name": tool.name,
            "action": tool.policy.require_receipt,
            "inputSchema": tool.advertised["inputSchema"],
            "description": tool.advertised.get("description") or "",
        }
        for tool in tools
    ]
    return {"tools": entries}


def read_call(arguments: JsonObject) -> tuple[str, JsonObject]:
    """The tool and the arguments that a call to `call_tool` names. Raises `invalid_arguments`."""
    name = arguments.get("name")
    if not isinstance(name, str) or not name:
        raise _invalid_call(f"needs `name`: that of a tool which {SEARCH_TOOLS} has found")
    # To drop them would send another call than was meant, such as a delete without its filter.
    misplaced = sorted(arguments.keys() - {"name", "arguments"})
    if misplaced:
        raise _invalid_call(f"has no parameter {misplaced[0][:100]!a}. Put the tool's own inside `arguments`")

    given = arguments.get("arguments")
    if given is None or given == "":
        return name, {}
    if isinstance(given, str):  # Models often write an object of no fixed shape as JSON text.
        try:
            given = jsontext.loads_input(given.encode())
        except ValueError:
            given = None
    if not isinstance(given, dict):
        raise _invalid_call("takes `arguments` as one JSON object")
    return name, given


def is_call_tool(name: str) -> bool:
    """Whether a client's tool may be `call_tool`, under the name that the client gives it."""
    return CALL_TOOL in name and bool(_CALL_TOOL_NAME.fullmatch(name))


def reported_call(name: str, arguments: JsonObject) -> tuple[str, JsonObject] | None:
    """The tool and the arguments inside a client's call, if that is to `call_tool`."""
    if not is_call_tool(name):
        return None
    # Otherwise it may be some other tool that takes a name, such as `phone_call_tool`.
    if not (name == CALL_TOOL or "arguments" in arguments or _NAMES_A_SERVER.search(name)):
        return None
    try:
        tool, inner = read_call(arguments)
    except Refusal:
        return None
    return (tool, inner) if is_valid_name(tool) else None


def is_reported_search(name: str, result: str | None) -> bool:
    """Goes by the result too, since a shop's `search_tools` finds hammers, and their ids are evidence."""
    if SEARCH_TOOLS not in name or not _SEARCH_TOOLS_NAME.fullmatch(name):
        return False
    return bool(_LISTING.search(result or ""))


def read_listing(text: str) -> list[JsonObject]:
    """The definitions in a search's result. Empty if a client has cut it short."""
    listing = jsontext.embedded(text)
    entries = listing.get("tools") if isinstance(listing, dict) else listing
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if _is_definition(entry)]


def _is_definition(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("name"), str)
        and isinstance(entry.get("description") or "", str)
        and isinstance(entry.get("inputSchema"), dict)
    )


def _invalid_call(reason: str) -> Refusal:
    return Refusal("invalid_arguments", f"{CALL_TOOL} {reason}. Nothing was sent.")
