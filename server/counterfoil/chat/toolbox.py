"""The tools of one request: the gateway's that it names, and the client's own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from counterfoil.auth.principal import Principal
from counterfoil.catalog import validation
from counterfoil.catalog.policy.arguments import to_source
from counterfoil.catalog.policy.reshape import Edit
from counterfoil.catalog.tool import Tool
from counterfoil.chat.request import ChatRequest, invalid
from counterfoil.errors import Problem, suggest
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import is_glob


@dataclass(frozen=True)
class Toolbox:
    gateway: Mapping[str, Tool]
    """The disabled ones too. They are not offered, but a call to one is refused by name."""
    client: Mapping[str, JsonObject]
    as_sent: Sequence[Any]
    """The request's `tools`, with any that the provider runs itself."""
    out_of_reach: bool
    """It asked for the gateway's tools and gets none, which its model will not know."""

    @cached_property
    def offered(self) -> list[Any]:
        ours = [_as_function(tool) for tool in self.gateway.values() if tool.policy.enabled]
        return [*self.as_sent, *ours]

    @cached_property
    def schemas(self) -> dict[str, JsonObject]:
        theirs = {name: function.get("parameters") or {} for name, function in self.client.items()}
        return theirs | {name: tool.advertised["inputSchema"] for name, tool in self.gateway.items()}

    @property
    def definitions(self) -> dict[str, JsonObject]:
        return {**self.client, **{name: tool.advertised for name, tool in self.gateway.items() if tool.policy.enabled}}

    @property
    def gateway_actions(self) -> list[str]:
        return [name for name, tool in self.gateway.items() if tool.has_effect]

    def is_offered(self, name: str) -> bool:
        return name in self.client or (name in self.gateway and self.gateway[name].policy.enabled)

    def checked(self, name: str, arguments: JsonObject) -> JsonObject:
        """A client's tool's arguments, once they are valid. Raises `invalid_arguments`."""
        with suppress(
            ValueError, RecursionError
        ):  # a schema that cannot be read checks nothing, here or at the provider
            return to_source(arguments, self.schemas[name], Edit(), validation.compile_schema(self.schemas[name]))
        return arguments


def toolbox_for(
    request: ChatRequest, principal: Principal, catalog: Sequence[Tool], by_default: Sequence[str]
) -> Toolbox:
    asked = request.options.tools
    patterns = (by_default if asked is None else asked) if "mcp" in principal.scopes else ()
    usable = {tool.name: tool for tool in catalog if principal.may_use(tool.name)}
    for name in patterns if asked else ():
        if not is_glob(name) and principal.may_use(name) and name not in usable:
            raise Problem("unknown_tool", f"counterfoil.tools: there is no tool {name[:100]!a}.{suggest(name, usable)}")
    gateway = {name: tool for name, tool in usable.items() if any(fnmatchcase(name, glob) for glob in patterns)}
    client = _client_tools(request.tools)
    if twice := sorted(gateway.keys() & client.keys()):
        raise invalid(
            f"tools: {twice[0]} is also one of the gateway's. Rename it, or leave it out of counterfoil.tools."
        )
    return Toolbox(gateway, client, request.tools, bool(asked or patterns) and not gateway)


def _client_tools(listed: Sequence[Any]) -> dict[str, JsonObject]:
    functions: dict[str, JsonObject] = {}
    for index, tool in enumerate(listed):
        if isinstance(tool, dict) and tool.get("type", "function") not in ("function", "custom"):
            continue
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise invalid(f'tools.{index}: write a tool like {{"type": "function", "function": {{"name": ...}}}}.')
        if not isinstance(function.get("parameters"), dict | None):
            raise invalid(f"tools.{index}.function.parameters must be a JSON Schema object.")
        if name in functions:
            raise invalid(f"tools.{index}: there are two tools named {name[:100]!a}.")
        functions[name] = function
    return functions


def _as_function(tool: Tool) -> JsonObject:
    # Some providers refuse `$schema`, and some an object with no `properties`.
    schema: JsonObject = {"properties": {}} | {
        key: value for key, value in tool.advertised["inputSchema"].items() if key != "$schema"
    }
    function = {"name": tool.name, "description": tool.advertised.get("description") or "", "parameters": schema}
    return {"type": "function", "function": function}
