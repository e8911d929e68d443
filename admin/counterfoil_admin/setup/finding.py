"""Works out what each file or address that `init` is given is, and the source that it becomes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from counterfoil.config.assistant_files import is_assistants_file, servers_in
from counterfoil.config.documents import read_document, within
from counterfoil.config.model import SourceConfig
from counterfoil.config.variables import Variables
from counterfoil.errors import Problem
from counterfoil.sources.base import SourceFault
from counterfoil.sources.http_pool import open_pool
from counterfoil.sources.openapi.connection import load_document
from counterfoil.sources.openapi.credentials import place_of_key
from counterfoil.sources.openapi.document import Document
from counterfoil.util.jsontext import JsonObject

ASSISTANTS_FILES = (
    ".mcp.json",
    "mcp.json",
    ".vscode/mcp.json",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".codex/config.toml",
    ".roo/mcp.json",
    ".kiro/settings/mcp.json",
    ".amazonq/mcp.json",
    ".zed/settings.json",
    "opencode.json",
    "claude_desktop_config.json",
)
DOCUMENT_FILES = tuple(f"{stem}.{suffix}" for stem in ("openapi", "swagger") for suffix in ("json", "yaml", "yml"))

_FILLERS = frozenset("api app com http https io localhost mcp net open openapi org rest server swagger the www".split())
_DOCUMENT_ADDRESS = re.compile(r"\.(?:json|ya?ml)$|openapi|swagger|api-docs", re.IGNORECASE)


@dataclass
class NewSource:
    name: str
    fields: JsonObject
    """Its keys in the config."""
    to_fill_in: JsonObject = field(default_factory=dict)
    """Keys that it needs, for which there is no value yet."""
    advice: list[str] = field(default_factory=list)


@dataclass
class Found:
    sources: list[NewSource] = field(default_factory=list)
    imports: list[Path] = field(default_factory=list)
    """Assistants' files. They are imported and not copied, since they may hold secrets."""
    imported_names: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def free_name(self, text: str) -> str:
        said = [word for word in re.findall(r"[a-z][a-z0-9]*", text.lower()) if word not in _FILLERS]
        base = (said[0] if said else "api")[:30]
        taken = self.imported_names.union(source.name for source in self.sources)
        return next(name for name in (base, *(f"{base}{n}" for n in range(2, len(taken) + 3))) if name not in taken)


async def find_sources(given: Sequence[str], options: JsonObject) -> Found:
    """With nothing `given`, it looks in this folder. Raises a Problem for a given one that is of no use.

    `options` are keys for the new source: `headers`, `base_url` or `per_user`.
    """
    found = Found()
    locations = list(dict.fromkeys(given)) or _in_this_folder(found)
    documents = [location for location in locations if not _add_if_assistants_file(location, found)]
    if options and len(documents) != 1:
        message = "--header, --base-url and --per-user are for one address or document. Give exactly one."
        raise Problem("invalid_option", message)
    for location in documents:
        found.sources.append(await _new_source(location, found, options))
    if not found.sources and not found.imports:
        message = "Give an OpenAPI document, the URL of an MCP server, or an assistant's MCP config."
        raise Problem("invalid_option", " ".join([*found.notes, "No source was found here.", message]))
    return found


def _in_this_folder(found: Found) -> list[str]:
    locations = [name for name in DOCUMENT_FILES if Path(name).is_file()][:1]
    for path in filter(Path.is_file, map(Path, ASSISTANTS_FILES)):
        try:
            if is_assistants_file(read_document(path), path):  # Some hold other settings only.
                locations.append(str(path))
        except Problem as problem:
            found.notes.append(f"Left out: {problem.message}")
    return locations


def _add_if_assistants_file(location: str, found: Found) -> bool:
    path = Path(location).expanduser()
    if "://" in location or path.suffix.lower() in (".yaml", ".yml") or _mentions_openapi(path):
        return False
    document = read_document(path)
    if not is_assistants_file(document, path):
        message = f"{location} is neither an OpenAPI document nor an assistant's list of MCP servers."
        raise Problem("invalid_file", message)

    names = {server.name for server in servers_in(document, path.absolute(), Path.home())}
    again = sorted(names & found.imported_names)
    if again:
        found.notes.append(f"{location} is left out, because another file has a server named {again[0]!a} too.")
    elif names:
        found.imports.append(path.absolute())
        found.imported_names |= names
    return True


def _mentions_openapi(path: Path) -> bool:
    """A document can be large, and the reader for configs is slow."""
    try:
        return bool(
            re.search(rb"""(?m)(?:"(?:openapi|swagger)"|^(?:openapi|swagger))\s*:\s*["']?[0-9]""", path.read_bytes())
        )
    except OSError:
        return False


async def _new_source(location: str, found: Found, options: JsonObject) -> NewSource:
    base_url = options.get("base_url")
    is_url = "://" in location
    fields: JsonObject = {"openapi": location if is_url else _absolute(location)}
    config = SourceConfig.parse(Variables(os.environ).fill(fields | options), "invalid_option")
    try:
        async with open_pool() as http:
            document = await load_document(config, http)
    except (SourceFault, Problem) as fault:
        if is_url and not base_url and not _DOCUMENT_ADDRESS.search(urlsplit(location).path):
            return NewSource(found.free_name(urlsplit(location).hostname or ""), {"url": location} | options)
        raise Problem("invalid_file", f"{location}: {fault}." if is_url else str(fault)) from None

    name = found.free_name(f"{document.title} {urlsplit(document.server_url or '').hostname or ''}")
    source = NewSource(name, fields)
    server_url = base_url or document.server_url
    if server_url:
        # Written out, so that a changed document cannot send the credentials elsewhere.
        source.fields["base_url"] = server_url.rstrip("/")
    else:
        source.to_fill_in["base_url"] = "https://api.example.com"
        source.advice.append("its document does not say where it is served. Set base_url")
    source.fields |= {name: value for name, value in options.items() if name != "base_url"}
    if "headers" not in options and "per_user" not in options:
        _add_credentials(source, document)
    return source


def _absolute(location: str) -> str:
    return str(within(Path.cwd(), location).resolve())


def _add_credentials(source: NewSource, document: Document) -> None:
    """As the document asks for them. They stay a comment until their variable is set, so that the config loads."""
    variable = f"{source.name.upper()}_TOKEN"
    place = place_of_key(document, f"${{{variable}}}")
    if not place:
        return
    fields = {"headers": place.headers} if place.headers else {"query": place.query}
    if os.environ.get(variable):
        source.fields |= fields
    else:
        source.to_fill_in |= fields
        source.advice.append(
            f"it may need a credential. Set {variable}, and remove the # before `{next(iter(fields))}`"
        )
