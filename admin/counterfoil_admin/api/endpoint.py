"""Binds an operation to a route. Its signature says what it takes: path parameters, `query`, `body`, headers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from starlette.requests import Request
from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.util.files import header_text
from counterfoil.util.models import Input
from counterfoil_admin.bodies import read_json
from counterfoil_admin.oauth.gate import ScopedRoute
from counterfoil_admin.operations.base import SCOPES_OF, Context, checked_name
from counterfoil_admin.problems import json_response

HEADERS = {"if_match": "If-Match", "subject": "Counterfoil-Subject"}


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    operation: Callable[..., Any]
    status: int = 200

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.operation, include_extras=True)

    @property
    def scopes(self) -> tuple[str, ...]:
        return SCOPES_OF[self.operation]

    def route(self) -> ScopedRoute:
        return ScopedRoute(self.path, self._handle, [self.method], self.scopes)

    async def _handle(self, request: Request) -> Response:
        context = Context(request.app.state.node, request.auth)
        answer = await self.operation(context, **await self._arguments(request))
        if isinstance(answer, Response):
            return answer
        etag = {"ETag": f'"{answer.revision}"'} if "revision" in type(answer).model_fields else None
        return json_response(answer.model_dump(mode="json"), self.status, etag)

    async def _arguments(self, request: Request) -> dict[str, Any]:
        arguments: dict[str, Any] = {name: checked_name(value) for name, value in request.path_params.items()}
        given = [(name, value) for name, value in request.query_params.multi_items() if value]
        if len(dict(given)) != len(given):
            raise Problem("invalid_request", "A query parameter is given twice. Give each once.")
        query = self.hints.get("query", Input).parse(dict(given), "invalid_request", strict=False)
        if "query" in self.hints:
            arguments["query"] = query
        if model := self.hints.get("body"):
            body = await read_json(request)
            is_model = inspect.isclass(model) and issubclass(model, Input)
            arguments["body"] = model.parse(body, "invalid_request") if is_model else body
        taken = HEADERS.keys() & self.hints
        return arguments | {name: header_text(request.headers, HEADERS[name]) for name in taken}
