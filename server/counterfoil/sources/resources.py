"""The sources' resources and prompts, as one collection. Nothing is stored: each listing asks the sources."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import anyio
from mcp import MCPError, types
from mcp.shared.uri_template import UriTemplate

from counterfoil.auth.principal import Principal
from counterfoil.catalog.catalog import Catalog
from counterfoil.sources.base import Caller, OnProgress, Request, SourceFault, Unanswered, through_rounds
from counterfoil.sources.mcp.pages import read_pages
from counterfoil.sources.sources import Sources
from counterfoil.sources.supervisor import Source
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

LISTS = {"prompts/list": "prompts", "resources/list": "resources", "resources/templates/list": "resourceTemplates"}
_KEY = {"prompts/list": "name", "resources/list": "uri", "resources/templates/list": "uriTemplate"}
_LIST_SECONDS = 10
_READ_SECONDS = 120
_Entries = dict[str, tuple[Source, JsonObject]]
"""Prompts, resources or templates, by the name or URI that clients see, each with its source."""


class Resources:
    def __init__(self, sources: Sources, catalog: Catalog) -> None:
        self._sources = sources
        self._catalog = catalog
        self._listed: dict[tuple[str, str], list[JsonObject]] = {}
        """The latest listing, by source and method."""

    def open_to(self, principal: Principal) -> list[Source]:
        """The sources all of whose tools the client may use. Otherwise it could read forbidden data as a resource."""
        if principal.tools is None or "*" in principal.tools:
            return list(self._sources.all())
        tools = self._catalog.all()
        usable = {tool.source for tool in tools} - {tool.source for tool in tools if not principal.may_use(tool.name)}
        # Until a source has listed its tools, nobody knows whether the client may use them all.
        return [s for s in self._sources.all() if s.name in usable and s.state == "up"]

    async def listing(self, principal: Principal, method: str) -> list[JsonObject]:
        await self._refresh(method)
        entries = self._entries(method, self.open_to(principal))
        return [item | {_KEY[method]: key} for key, (source, item) in entries.items() if source.state == "up"]

    async def prompt(self, principal: Principal, name: str) -> tuple[Source, str]:
        """Its source, and its name there."""
        if name not in self._entries("prompts/list", self.open_to(principal)):
            await self._refresh("prompts/list")
        prompts = self._entries("prompts/list", self.open_to(principal))
        if name not in prompts:
            raise MCPError(types.INVALID_PARAMS, f"Unknown prompt: {name[:200]}")
        source, prompt = prompts[name]
        return source, prompt["name"]

    async def holders(self, principal: Principal, uri: str) -> list[Source]:
        """The source that lists a URI or template. For one that none lists, such as a tool's link, all that might."""
        await self._sources.wait_briefly_for_tools()
        sources = [source for source in self.open_to(principal) if source.supports("resources")]
        if len(sources) > 1 and not self._holder(sources, uri):
            await asyncio.gather(self._refresh("resources/list"), self._refresh("resources/templates/list"))
        holder = self._holder(sources, uri)
        return [holder] if holder else sources

    async def read(
        self, principal: Principal, params: JsonObject, caller: Caller, on_progress: OnProgress | None
    ) -> JsonObject:
        faults = []
        for source in await self.holders(principal, params["uri"]):
            try:
                return await self.request(source, "resources/read", params, caller, on_progress)
            except MCPError as fault:
                faults.append(fault)
        if faults:
            raise faults[0]
        raise MCPError(types.INVALID_PARAMS, "Unknown resource", {"uri": params["uri"]})

    async def request(
        self, source: Source, method: str, params: JsonObject, caller: Caller, on_progress: OnProgress | None = None
    ) -> JsonObject:
        """Raises the source's own error, or one that names the source."""
        first = {key: value for key, value in params.items() if key not in ("inputResponses", "requestState")}

        async def send(more: JsonObject) -> JsonObject:
            return await source.request(Request(method, first | more, caller, on_progress), _READ_SECONDS)

        try:
            return await through_rounds(send, caller, params.get("inputResponses"))
        except SourceFault as fault:
            raise MCPError(types.INTERNAL_ERROR, f"The source {source.name} is unavailable: {fault}.") from None
        except Unanswered as reason:
            raise MCPError(types.INTERNAL_ERROR, f"The source {source.name} asked for input, but {reason}.") from None

    def _holder(self, sources: Sequence[Source], uri: str) -> Source | None:
        templates = self._entries("resources/templates/list", sources)
        found = self._entries("resources/list", sources).get(uri) or templates.get(uri)
        if found:
            return found[0]
        for template, (source, _) in templates.items():
            with suppress(ValueError):
                if UriTemplate.parse(template).match(uri) is not None:
                    return source
        return None

    def _entries(self, method: str, among: Sequence[Source]) -> _Entries:
        """The first source in the config keeps a contested URI or name. A later one's prompt gets its source's name."""
        entries: _Entries = {}
        is_prompts = method == "prompts/list"
        # A prompt's name must not depend on which sources a client may see.
        for source in self._sources.all() if is_prompts else among:
            for item in self._listed.get((source.name, method), ()):
                key = item[_KEY[method]]
                if is_prompts:
                    key = source.config.prefix + key
                if is_prompts and key in entries:
                    key = f"{source.name}_{key}"
                entries.setdefault(key, (source, item))
        return {key: entry for key, entry in entries.items() if entry[0] in among}

    async def _refresh(self, method: str) -> None:
        await self._sources.wait_briefly_for_tools()
        offering = (source for source in self._sources.all() if source.supports(method.partition("/")[0]))
        await asyncio.gather(*(self._list(source, method) for source in offering))

    async def _list(self, source: Source, method: str) -> None:
        """After a fault, the last whole listing stands."""

        async def fetch(cursor: str | None) -> tuple[list[JsonObject], str | None]:
            params = {} if cursor is None else {"cursor": cursor}
            page = await source.request(Request(method, params), _LIST_SECONDS)
            return page[LISTS[method]], page.get("nextCursor")

        try:
            with anyio.fail_after(_LIST_SECONDS):
                listing = await read_pages(fetch)
        except (SourceFault, MCPError, TimeoutError) as fault:
            if not (isinstance(fault, MCPError) and fault.code == types.METHOD_NOT_FOUND):
                log.warning("Source %s: %s failed: %s.", source.name, method, str(fault) or "it took too long")
        else:
            self._listed[source.name, method] = listing.items
