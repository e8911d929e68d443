"""Finds the servers in an assistant's file, each with its folder and the settings that apply to it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from counterfoil.config.assistant_switches import ToolFilter, excludes_server, settings_filters
from counterfoil.config.documents import object_at, read_document, value_at
from counterfoil.errors import ConfigError
from counterfoil.util.jsontext import JsonObject

URL_KEYS = ("httpUrl", "url", "serverUrl")
# The keys under which assistants list their servers.
_ROOTS = ("mcpServers", "servers", "mcp_servers", "mcp", "mcp.servers", "context_servers")
_COMMENT_MARKS = ("//", "#", "_", "$")
# A file in one of these folders belongs to the project around that folder.
_SETTINGS_FOLDERS = (
    ".amazonq",
    ".claude",
    ".codex",
    ".cursor",
    ".gemini",
    ".github",
    ".junie/mcp",
    ".kilocode",
    ".kiro/settings",
    ".opencode",
    ".qwen",
    ".roo",
    ".trae",
    ".vs",
    ".vscode",
    ".windsurf",
    ".zed",
)
# These are in the user's home. Their assistants run servers in the folder that they were started in.
_TERMINAL_SETTINGS = (".claude.json", ".codex", ".config/opencode", ".copilot", ".gemini", ".qwen")


@dataclass(frozen=True)
class Server:
    """One server of the file, as it is written there."""

    name: str
    own_name: str
    """As the file has it. `name` differs where two projects use the same one."""
    entry: JsonObject
    workspace: Path
    filters: tuple[ToolFilter, ...] = ()
    excluded_by: str | None = None
    """Where, outside its own entry, it is switched off."""
    is_in_project: bool = False
    """Whether it is under `projects` in Claude Code's own file."""


def is_assistants_file(document: JsonObject, path: Path) -> bool:
    if path.suffix.lower() == ".toml":
        return "mcp_servers" in document and "sources" not in document
    if "sources" in document:
        return False
    return bool(_roots(document) or object_at(document, "projects") or any(map(_is_server, document.values())))


def servers_in(document: JsonObject, path: Path, home: Path) -> list[Server]:
    settings = {path.name: document} | _settings_beside(path)
    projects = {folder: object_at(document, "projects", folder) for folder in object_at(document, "projects")}

    servers: dict[str, Server] = {}
    for name, entry in _entries(document).items():
        # The gateway serves every project at once, so a shared server that one of them switches off is off.
        sharing = {
            f"the project {folder}": project
            for folder, project in projects.items()
            if name not in object_at(project, "mcpServers")
        }
        servers[name] = _server(name, entry, path, _workspace_of(path, home), settings | sharing)

    for folder, project in projects.items():
        workspace = path.parent / folder
        for name, entry in _without_comments(object_at(project, "mcpServers")).items():
            own_settings = settings | {f"the project {folder}": project} | _claude_settings(workspace)
            server = _server(name, entry, path, workspace, own_settings)
            if not any(_is_same(server, other) for other in servers.values()):
                free_name = _free_name(name, workspace, servers)
                servers[free_name] = replace(server, name=free_name, is_in_project=True)
    return list(servers.values())


def _roots(document: JsonObject) -> dict[str, JsonObject]:
    tables = {root: document[root] for root in _ROOTS if isinstance(document.get(root), dict)}
    roots = {root: table for root, table in tables.items() if not _is_server(table)}  # A server may be called `mcp`.
    if isinstance(value_at(roots, "mcp", "servers"), dict):
        roots["mcp"] = roots["mcp"]["servers"]
    elif "mcp" in roots:  # Gemini CLI keeps settings there.
        roots["mcp"] = {name: entry for name, entry in roots["mcp"].items() if isinstance(entry, dict)}
    return roots


def _entries(document: JsonObject) -> JsonObject:
    roots = _roots(document)
    if not roots:
        if not any(map(_is_server, document.values())):
            return {}
        return {name: entry for name, entry in document.items() if isinstance(entry, dict)}  # They are at the top.
    entries: JsonObject = {}
    for root, table in roots.items():
        for name, entry in _without_comments(table).items():
            if entries.setdefault(name, entry) != entry:
                raise ConfigError(f"'{name}' is defined again under {root}. Rename or remove one of them.")
    return entries


def _is_server(value: Any) -> bool:
    return any(isinstance(value_at(value, key), str | list) for key in ("command", *URL_KEYS))


def _without_comments(table: JsonObject) -> JsonObject:
    """Plain JSON has no comments, so people write `"//": "text"`."""
    return {
        name: entry for name, entry in table.items() if isinstance(entry, dict) or not name.startswith(_COMMENT_MARKS)
    }


def _server(name: str, entry: Any, path: Path, workspace: Path, settings: dict[str, JsonObject]) -> Server:
    if entry in (None, ""):
        entry = {}
    if not isinstance(entry, dict):
        raise ConfigError(f"{name}: a server must be an object with a command or a url.")
    filters = []
    excluded_by = None
    for place, values in settings.items():
        filters += [each for each in settings_filters(values, name) if each.switches]
        if excludes_server(values, name, is_in_mcp_json=path.name.endswith(".mcp.json")):
            excluded_by = place
    return Server(name, name, entry, workspace, tuple(filters), excluded_by)


def _settings_beside(path: Path) -> dict[str, JsonObject]:
    """Claude Code and Gemini CLI keep some switches in other files than their servers."""
    if path.name.endswith((".mcp.json", ".claude.json")):
        return _claude_settings(path.parent)
    enablement = path.with_name("mcp-server-enablement.json")
    if _has_content(enablement):
        states = read_document(enablement)
        excluded = [name for name, state in states.items() if value_at(state, "enabled") is False]
        return {str(enablement): {"mcp": {"excluded": excluded}}}
    return {}


def _claude_settings(folder: Path) -> dict[str, JsonObject]:
    paths = [folder / ".claude" / name for name in ("settings.json", "settings.local.json")]
    return {str(path): read_document(path) for path in paths if _has_content(path)}


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except (OSError, ValueError):
        return False


def _is_same(server: Server, other: Server) -> bool:
    """Projects often repeat a url. A program is another one in each folder, since it may work on that folder."""
    if server.entry.get("command"):
        return False
    return replace(server, name=other.name, workspace=other.workspace, is_in_project=other.is_in_project) == other


def _free_name(name: str, workspace: Path, taken: dict[str, Server]) -> str:
    if name not in taken:
        return name
    candidate = f"{name}-{workspace.name}"
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{workspace.name}-{number}"
    return candidate


def _workspace_of(path: Path, home: Path) -> Path:
    """The folder in which the assistant would run this file's servers."""
    path = Path(os.path.normpath(path))
    if any(home / name in (path, path.parent) for name in _TERMINAL_SETTINGS):
        return Path.cwd()
    for name in _SETTINGS_FOLDERS:
        if path.parent.match(name):
            return path.parents[len(Path(name).parts)]
    return path.parent
