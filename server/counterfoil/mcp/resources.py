"""Resources, prompts and completion, passed through."""

from typing import Any

from mcp import types
from mcp.server import Server

from counterfoil.calls.result import foreign_meta
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Context, Line
from counterfoil.mcp.questions import Exchanges, Work
from counterfoil.sources.base import Caller
from counterfoil.sources.resources import LISTS, Library
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_HOP_FIELDS = ("resultType", "ttlMs", "cacheScope", "_meta")  # what one client may cache says nothing of the next


class Reading:
    def __init__(self, library: Library, exchanges: Exchanges) -> None:
        self._library, self._exchanges = library, exchanges

    def serve_on(self, server: Server[Any]) -> None:
        for method in LISTS:
            server.add_request_handler(method, types.PaginatedRequestParams, self._list)
        server.add_request_handler("resources/read", types.ReadResourceRequestParams, self._read)
        server.add_request_handler("prompts/get", types.GetPromptRequestParams, self._get_prompt)
        server.add_request_handler("completion/complete", types.CompleteRequestParams, self._complete)

    async def _list(self, context: Context, _: object) -> Any:
        items = await self._library.listing(requests.principal_of(context), context.method)
        return _RESULTS[context.method].model_validate({LISTS[context.method]: items})

    async def _read(self, context: Context, _: object) -> Any:
        async def read(caller: Caller, line: Line) -> JsonObject:
            principal, params = requests.principal_of(context), _params(context)
            return _passed_on(
                await self._library.read(principal, params, caller, requests.on_progress(context, line.progress))
            )

        return await self._result(context, read)

    async def _get_prompt(self, context: Context, params: types.GetPromptRequestParams) -> Any:
        async def get(caller: Caller, line: Line) -> JsonObject:
            source, name = await self._library.prompt(requests.principal_of(context), params.name)
            asked, on_progress = _params(context) | {"name": name}, requests.on_progress(context, line.progress)
            return _passed_on(await self._library.request(source, context.method, asked, caller, on_progress))

        return await self._result(context, get)

    async def _complete(self, context: Context, _: object) -> Any:
        async def complete(caller: Caller, _: Line) -> JsonObject:
            principal, params = requests.principal_of(context), _params(context)
            if params["ref"]["type"] == "ref/prompt":
                source, name = await self._library.prompt(principal, params["ref"]["name"])
                sources, params["ref"] = [source], params["ref"] | {"name": name}
            else:
                sources = await self._library.holders(principal, params["ref"]["uri"])
            if len(sources) != 1 or not sources[0].offers("completions"):
                return {"completion": {"values": []}}
            return _passed_on(await self._library.request(sources[0], context.method, params, caller))

        return await self._result(context, complete)

    async def _result(self, context: Context, work: Work) -> Any:
        result = await self._exchanges.run(context, work)
        return result if "requestState" in result else _RESULTS[context.method].model_validate(result)


_RESULTS: dict[str, type[types.Result]] = {
    "prompts/list": types.ListPromptsResult,
    "prompts/get": types.GetPromptResult,
    "resources/list": types.ListResourcesResult,
    "resources/templates/list": types.ListResourceTemplatesResult,
    "resources/read": types.ReadResourceResult,
    "completion/complete": types.CompleteResult,
}


def _params(context: Context) -> JsonObject:
    params: JsonObject = jsontext.scrub(jsontext.reveal(dict(context.params or {})))
    return params | {"_meta": requests.passed_meta(params.get("_meta") or {})}


def _passed_on(result: JsonObject) -> JsonObject:
    meta = foreign_meta(result.get("_meta"))
    return {key: value for key, value in result.items() if key not in _HOP_FIELDS} | ({"_meta": meta} if meta else {})
