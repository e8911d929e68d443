"""The answer to `tools/list`. Writing a long one is slow, so it is kept until the catalog changes."""

from collections.abc import Hashable

import pydantic_core
from mcp import types
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from counterfoil.auth.principal import Principal
from counterfoil.catalog.catalog import Catalog
from counterfoil.search import tools as search
from counterfoil.sources.sources import Sources
from counterfoil.util.jsontext import JsonObject

METHOD = "tools/list"
MAX_KEPT = 16

_NOT_CACHEABLE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Listings:
    def __init__(self, catalog: Catalog, sources: Sources, server_info: JsonObject) -> None:
        self._catalog = catalog
        self._sources = sources
        self._server_info = server_info
        self._written: dict[Hashable, bytes] = {}
        self._written_at_version = catalog.listing_version

    async def result(self, principal: Principal, protocol: str) -> JsonObject:
        await self._wait_for_tools(principal)
        return self._result(principal, protocol)

    async def written(self, principal: Principal, protocol: str) -> bytes:
        """The result as JSON, as the SDK would write it."""
        await self._wait_for_tools(principal)
        if self._written_at_version != self._catalog.listing_version:
            self._written_at_version = self._catalog.listing_version
            self._written.clear()
        key = (protocol, principal.tool_search, principal.tools)
        if key not in self._written:
            if len(self._written) >= MAX_KEPT:
                del self._written[next(iter(self._written))]
            self._written[key] = self._write(principal, protocol)
        return self._written[key]

    async def _wait_for_tools(self, principal: Principal) -> None:
        if not principal.tool_search:
            await self._sources.wait_briefly_for_tools()

    def _result(self, principal: Principal, protocol: str) -> JsonObject:
        if principal.tool_search:
            listed = list(search.DEFINITIONS.values())
        else:
            listed = [definition for definition in self._catalog.listing() if principal.may_use(definition["name"])]
        if protocol in MODERN_PROTOCOL_VERSIONS:
            return {"tools": listed} | _NOT_CACHEABLE
        return {"tools": [_for_legacy_clients(definition) for definition in listed]}

    def _write(self, principal: Principal, protocol: str) -> bytes:
        result = methods.serialize_server_result(METHOD, protocol, self._result(principal, protocol))
        if protocol in MODERN_PROTOCOL_VERSIONS:
            result["_meta"] = {types.SERVER_INFO_META_KEY: self._server_info}
        return pydantic_core.to_json(result, inf_nan_mode="null", ensure_ascii=True)


def _for_legacy_clients(definition: JsonObject) -> JsonObject:
    """Drops an output schema that is not an object's, since one such schema would fail their whole listing."""
    if definition.get("outputSchema", {}).get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}
