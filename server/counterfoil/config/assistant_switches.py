"""The servers and tools that a user has switched off in an assistant's file, in each assistant's own spelling."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter, ValidationError

from counterfoil.config.documents import list_at, object_at, value_at
from counterfoil.errors import ConfigError
from counterfoil.util.jsontext import JsonObject

_TOOLS_OFF = ("disabledTools", "disabled_tools", "excludeTools")
_TOOLS_ON = ("enabledTools", "enabled_tools", "includeTools")
_SERVERS_OFF = (("mcp", "excluded"), ("excludeMCPServers",), ("disabledMcpServers",))
_SERVERS_ON = (("mcp", "allowed"), ("allowMCPServers",))


@dataclass(frozen=True)
class Switch:
    pattern: str
    """A tool's name, in which * and ? are wildcards."""
    is_on: bool

    def matches(self, name: str) -> bool:
        pattern = self.pattern.replace("[", "[[]")
        if self.is_on:
            return fnmatchcase(name, pattern)
        return fnmatchcase(name.lower(), pattern.lower())  # Some assistants ignore case.


@dataclass(frozen=True)
class ToolFilter:
    """Which of a source's tools are served. The last switch that matches decides, and with none a tool is on."""

    switches: tuple[Switch, ...]
    prefix: str = ""
    """For settings that name a tool together with its server, as in `mcp__git__git_reset`."""

    def allows(self, tool: str) -> bool:
        spellings = [self.prefix + tool]
        if self.prefix:
            spellings.append(_model_safe(self.prefix + tool))
        for switch in reversed(self.switches):
            if any(switch.matches(name) for name in spellings):
                return switch.is_on
        return True


def _only(patterns: list[str]) -> ToolFilter:
    return ToolFilter((Switch("*", is_on=False), *(Switch(pattern, is_on=True) for pattern in patterns)))


def _all_but(patterns: list[str], prefix: str = "") -> ToolFilter:
    return ToolFilter(tuple(Switch(pattern, is_on=False) for pattern in patterns), prefix)


def _model_safe(name: str) -> str:
    """The name as assistants show it to a model."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def read_flag(entry: JsonObject, key: str, where: str, *, default: bool = False) -> bool:
    """Takes a quoted "false" for what it says."""
    if entry.get(key) is None:
        return default
    try:
        return TypeAdapter(bool).validate_python(entry[key])
    except ValidationError:
        raise ConfigError(f"{where}.{key}: write true or false.") from None


def is_disabled(name: str, entry: JsonObject) -> bool:
    return read_flag(entry, "disabled", name) or not read_flag(entry, "enabled", name, default=True)


def excludes_server(settings: JsonObject, name: str, *, is_in_mcp_json: bool) -> bool:
    """Reads Gemini CLI's and Claude Code's lists of servers."""
    if is_in_mcp_json and name in _names_at(settings, "disabledMcpjsonServers"):
        return True
    for path in _SERVERS_OFF:
        if name.lower() in map(str.lower, _names_at(settings, *path)):
            return True
    for path in _SERVERS_ON:
        allowed = _names_at(settings, *path)
        if allowed and name.lower() not in map(str.lower, allowed):
            return True
    denied = _names_at(settings, "permissions", "deny")
    return f"mcp__{name}" in denied or f"mcp__{_model_safe(name)}" in denied


def entry_filters(name: str, entry: JsonObject) -> list[ToolFilter]:
    """From a server's own entry. An empty list of tools to include leaves none."""
    filters = [_all_but(_names(entry.get(key), f"{name}.{key}")) for key in _TOOLS_OFF]
    for key in _TOOLS_ON:
        if entry.get(key) is not None:
            included = _names(entry[key], f"{name}.{key}")
            filters.append(_only([tool.partition("(")[0] for tool in included]))  # Gemini CLI takes `tool(args)`

    tools = entry.get("tools")
    if isinstance(tools, dict):
        off = [tool for tool, value in tools.items() if value is False or value_at(value, "enabled") is False]
        filters.append(_all_but(off))
    elif isinstance(tools, str | list) and all(isinstance(tool, str) for tool in tools):  # GitHub Copilot
        filters.append(_only(_names(tools, f"{name}.tools")))
    return filters


def bridge_filter(words: list[str]) -> ToolFilter:
    """From the options of `mcp-remote`."""
    return _all_but([value for option, value in pairwise(words) if option == "--ignore-tool"])


def settings_filters(settings: JsonObject, name: str) -> list[ToolFilter]:
    """From the settings around the servers."""
    claude_code = _all_but(_names_at(settings, "permissions", "deny"), f"mcp__{name}__")
    return [
        claude_code,
        *_gemini_filters(settings, name),
        _opencode_filter(settings, name),
        _zed_profile_filter(settings, name),
        _zed_permission_filter(settings, name),
    ]


def _gemini_filters(settings: JsonObject, name: str) -> list[ToolFilter]:
    excluded = _names_at(settings, "tools", "exclude") + _names_at(settings, "excludeTools")
    return [_all_but(excluded, prefix) for prefix in ("", f"{name}__", f"mcp_{name}_")]


def _opencode_filter(settings: JsonObject, name: str) -> ToolFilter:
    tools = object_at(settings, "tools")
    switches = [Switch(pattern, is_on) for pattern, is_on in tools.items() if isinstance(is_on, bool)]

    if settings.get("permission") == "deny":
        switches.append(Switch("*", is_on=False))
    for pattern, rule in object_at(settings, "permission").items():
        effect = rule if isinstance(rule, str) else value_at(rule, "*")
        if effect:
            switches.append(Switch(pattern, effect != "deny"))

    for rule in list_at(settings, "permissions"):
        action = value_at(rule, "action")
        if isinstance(action, str) and rule.get("resource", "*") == "*":
            switches.append(Switch(action, rule.get("effect") != "deny"))
    return ToolFilter(tuple(switches), f"{name}_")


def _zed_profile_filter(settings: JsonObject, name: str) -> ToolFilter:
    profile_name = str(value_at(settings, "agent", "default_profile") or "write")
    profile = object_at(settings, "agent", "profiles", profile_name)
    switches = []
    if profile and not profile.get("enable_all_context_servers", profile_name == "write"):
        switches.append(Switch("*", is_on=False))
    for tool, is_on in object_at(profile, "context_servers", name, "tools").items():
        switches.append(Switch(tool, is_on is True))
    return ToolFilter(tuple(switches))


def _zed_permission_filter(settings: JsonObject, name: str) -> ToolFilter:
    permissions = object_at(settings, "agent", "tool_permissions")
    switches = []
    if permissions.get("default") == "deny":
        switches.append(Switch("*", is_on=False))
    for tool, rule in object_at(permissions, "tools").items():
        if value_at(rule, "default"):
            switches.append(Switch(tool, rule["default"] != "deny"))
    return ToolFilter(tuple(switches), f"mcp:{name}:")


def _names_at(settings: JsonObject, *path: str) -> list[str]:
    value = value_at(settings, *path)
    if isinstance(value, dict | bool):
        return []  # OpenCode has a server, or a tool's switch, under the same key
    return _names(value, ".".join(path))


def _names(value: Any, where: str) -> list[str]:
    """A list that cannot be read is an error, or what it switches off would be served."""
    if value is None:
        return []
    if isinstance(value, str):
        value = value.split(",")
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ConfigError(f'{where}: write a list of names, such as ["a", "b"].')
    return [name.strip() for name in value]
