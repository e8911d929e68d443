"""Passes requests for resources, prompts and completions through to the sources."""

from typing import Any

from mcp import types
from mcp.server import Server

from counterfoil.calls.result import foreign_meta
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Backchannel
from counterfoil.mcp.questions import Questions, Work
from counterfoil.mcp.requests import Context
from counterfoil.sources.base import Caller
from counterfoil.sources.resources import LISTS, Resources
from counterfoil.util.jsontext import JsonObject

# These describe the hop from the source to the gateway. What we may cache says nothing of what a client may.
_HOP_FIELDS = ("resultType", "ttlMs", "cacheScope", "_meta")
_RESULT_TYPES: dict[str, type[types.Result]] = {
    "prompts/list": types.ListPromptsResult,
    "prompts/get": types.GetPromptResult,
    "resources/list": types.ListResourcesResult,
    "resources/templates/list": types.ListResourceTemplatesResult,
    "resources/read": types.ReadResourceResult,
    "completion/complete": types.CompleteResult,
}


class ResourceHandlers:
    def __init__(self, resources: Resources, questions: Questions) -> None:
        self._resources = resources
        self._questions = questions

    def add_to(self, server: Server[Any]) -> None:
        for method in LISTS:
            server.add_request_handler(method, types.PaginatedRequestParams, self._list)
        server.add_request_handler("resources/read", types.ReadResourceRequestParams, self._read)
        server.add_request_handler("prompts/get", types.GetPromptRequestParams, self._get_prompt)
        server.add_request_handler("completion/complete", types.CompleteRequestParams, self._complete)

    async def _list(self, context: Context, _: object) -> Any:
        items = await self._resources.listing(requests.principal_of(context), context.method)
        return _RESULT_TYPES[context.method].model_validate({LISTS[context.method]: items})

    async def _read(self, context: Context, _: object) -> Any:
        async def read(caller: Caller, backchannel: Backchannel) -> JsonObject:
            principal = requests.principal_of(context)
            on_progress = requests.on_progress(context, backchannel.progress)
            result = await self._resources.read(principal, _params_for_source(context), caller, on_progress)
            return _for_client(result)

        return await self._run(context, read)

    async def _get_prompt(self, context: Context, params: types.GetPromptRequestParams) -> Any:
        async def get(caller: Caller, backchannel: Backchannel) -> JsonObject:
            source, name = await self._resources.prompt(requests.principal_of(context), params.name)
            asked = _params_for_source(context) | {"name": name}
            on_progress = requests.on_progress(context, backchannel.progress)
            result = await self._resources.request(source, context.method, asked, caller, on_progress)
            return _for_client(result)

        return await self._run(context, get)

    async def _complete(self, context: Context, _: object) -> Any:
        async def complete(caller: Caller, _: Backchannel) -> JsonObject:
            principal = requests.principal_of(context)
            params = _params_for_source(context)
            reference = params["ref"]
            if reference["type"] == "ref/prompt":
                source, name = await self._resources.prompt(principal, reference["name"])
                sources = [source]
                params["ref"] = reference | {"name": name}
            else:
                sources = await self._resources.holders(principal, reference["uri"])
            if len(sources) != 1 or not sources[0].supports("completions"):
                return {"completion": {"values": []}}
            result = await self._resources.request(sources[0], context.method, params, caller)
            return _for_client(result)

        return await self._run(context, complete)

    async def _run(self, context: Context, work: Work) -> Any:
        result = await self._questions.run(context, work)
        is_question = "requestState" in result
        return result if is_question else _RESULT_TYPES[context.method].model_validate(result)


def _params_for_source(context: Context) -> JsonObject:
    return {**requests.params_of(context), "_meta": requests.meta_for_source(context)}


def _for_client(result: JsonObject) -> JsonObject:
    passed = {key: value for key, value in result.items() if key not in _HOP_FIELDS}
    meta = foreign_meta(result.get("_meta"))
    if meta:
        passed["_meta"] = meta
    return passed
