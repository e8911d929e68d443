"""Hands a request to authlib, which is synchronous, as a job for the database's threads."""

from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import parse_qsl

from starlette.requests import Request

from counterfoil.node import Node
from counterfoil.util.concurrency import lane
from counterfoil_admin.oauth.models import FormRequest
from counterfoil_admin.oauth.server import OAuthServer
from counterfoil_admin.site import Site

_T = TypeVar("_T")


def read_parameters(text: str) -> dict[str, str] | None:
    """None if there are none, or one is given twice."""
    pairs = parse_qsl(text)
    # RFC 8707 lets `resource` repeat. A token has one audience, so several become a value that is no resource of ours.
    if resources := dict.fromkeys(value for name, value in pairs if name == "resource"):
        pairs = [*(pair for pair in pairs if pair[0] != "resource"), ("resource", " ".join(resources))]
    return dict(pairs) if pairs and len(dict(pairs)) == len(pairs) else None


class Exchange:
    def __init__(self, request: Request) -> None:
        self.node: Node = request.app.state.node
        self.config = self.node.loaded.config.oauth
        self._site: Site = request.app.state.site
        self._headers = request.headers
        self._host = request.headers.get("host", "")
        self.issuer = self._site.base(self._host)

    def form(self, parameters: Mapping[str, str]) -> FormRequest:
        audience = self._site.audience(parameters["resource"], self._host) if "resource" in parameters else ""
        return FormRequest(parameters, self._headers, audience)

    async def read(self, job: Callable[[OAuthServer], _T]) -> _T:
        return await self.node.database.read(lambda c: job(OAuthServer(c, self.issuer, self.config)))

    async def write(self, job: Callable[[OAuthServer], _T]) -> _T:
        async with lane("oauth", width=8):  # anyone can ask, and must not queue ahead of every action
            return await self.node.database.write(lambda c: job(OAuthServer(c, self.issuer, self.config)))
