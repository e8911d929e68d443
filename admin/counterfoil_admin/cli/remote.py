"""Calls the admin API."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from counterfoil.cluster.presence import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.site import is_loopback, origin_of

if TYPE_CHECKING:
    import httpx2


class Rejected(Problem):
    """The server found the input faulty."""


class Remote:
    def __init__(self, home: Path | None, url: str | None, token: str | None = None) -> None:
        import httpx2

        self._url, token = (url, token) if url and token else _locate(Home.locate(home), url)
        self._client = httpx2.Client(
            base_url=f"{self._url}/admin/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx2.Timeout(180, connect=10),
            trust_env=not is_loopback(httpx2.URL(self._url).host),  # a proxy must not see the local token
        )

    def send(self, method: str, *path: str, body: JsonObject | None = None, **query: Any) -> JsonObject:
        with self.stream(method, *path, body=body, **query) as response:
            try:
                answer: JsonObject = json.loads(response.read())
            except ValueError:
                raise Problem("unreachable", f"{self._url} did not answer with JSON. Is it Counterfoil?") from None
        return answer

    def collect(self, path: str, limit: int | None = None, **query: Any) -> JsonObject:
        """Follows cursors until it has `limit` items, or all."""
        items: list[JsonObject] = []
        while True:
            page = self.send("GET", path, limit=min(200, limit - len(items)) if limit else 200, **query)
            items += page["items"]
            if not page["next_cursor"] or len(items) == limit:
                return page | {"items": items}
            query["cursor"] = page["next_cursor"]

    @contextmanager
    def stream(
        self, method: str, *path: str, body: JsonObject | None = None, **query: Any
    ) -> Iterator["httpx2.Response"]:
        import httpx2

        if any(part in ("", ".", "..") for part in path):
            raise Problem("invalid_option", "A name or an id is empty.")
        url = "/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        given = {name: value for name, value in query.items() if value is not None}
        content = None if body is None else json.dumps(body)
        try:
            with self._client.stream(
                method, url, params=given, content=content, headers={"Content-Type": "application/json"}
            ) as response:
                if not response.is_success:
                    raise self._problem(response)
                yield response
        except httpx2.ConnectError:
            raise Problem("unreachable", f"Cannot reach {self._url}. Is `counterfoil serve` running?") from None
        except httpx2.HTTPError as error:
            message = f"{self._url} did not finish answering ({type(error).__name__}). Check what was done."
            raise Problem("unreachable", message) from None

    def _problem(self, response: "httpx2.Response") -> Problem:
        try:
            body = json.loads(response.read())
            kind = Rejected if response.status_code in (400, 422) else Problem
            return kind(body["code"], f"{body['detail']} [{body['code']}]")
        except (ValueError, LookupError, TypeError):
            return Problem("unreachable", f"{self._url} answered HTTP {response.status_code}. Is it Counterfoil?")


def _locate(home: Home, url: str | None) -> tuple[str, str]:
    local = running_servers(home)
    if url and not origin_of(url):
        raise Problem("invalid_option", "The server's URL must start with http:// or https://.")
    if not (target := origin_of(url) if url else next(iter(local), None)):
        message = f"No server is running on {home.path}. Start `counterfoil serve`, or give --home or --url."
        raise Problem("unreachable", message)
    token = os.environ.get("COUNTERFOIL_TOKEN", "").strip()
    if not token and (own := target.replace("//localhost:", "//127.0.0.1:")) in local:
        target, token = own, local[own]  # the home's token goes to the home's server only
    if not (token and token.isascii() and token.isprintable()):
        raise Problem("invalid_option", f"Set COUNTERFOIL_TOKEN to a token for {target}.")
    return target, token
