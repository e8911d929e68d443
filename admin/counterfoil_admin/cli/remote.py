"""How a command reaches the gateway: through a running server's admin API, or by opening the home's database."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from counterfoil.cluster.node_files import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.urls import is_loopback, origin_of

if TYPE_CHECKING:
    import httpx2
    from sqlalchemy import Connection

_PAGE_SIZE = 200


class InputRejected(Problem):
    """The server answered that the command's input is faulty."""


class AdminApi:
    """A client of /admin/v1. A path is given in parts, such as `"tools", name`, and each part is escaped."""

    def __init__(self, url: str, token: str, *, prefix: str = "/admin/v1", seconds: float = 180) -> None:
        import httpx2

        self._url = url
        self._client = httpx2.Client(
            base_url=url + prefix,
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            timeout=httpx2.Timeout(seconds, connect=10),
            trust_env=not is_loopback(httpx2.URL(url).host),  # a proxy must not see the local token
        )

    def send(self, method: str, *path: str, body: JsonObject | None = None, **query: Any) -> JsonObject:
        with self.stream(method, *path, body=body, **query) as response:
            try:
                answer: JsonObject = json.loads(response.read())
            except ValueError:
                raise Problem("unreachable", f"{self._url} did not answer with JSON. Is it Counterfoil?") from None
        return answer

    def collect(self, path: str, limit: int | None = None, **query: Any) -> JsonObject:
        """Follows a list's cursors until it has `limit` items, or all. Returns them as one page."""
        items: list[JsonObject] = []
        while True:
            page_size = min(_PAGE_SIZE, limit - len(items)) if limit else _PAGE_SIZE
            page = self.send("GET", path, limit=page_size, **query)
            items += page["items"]
            if not page["next_cursor"] or len(items) == limit:
                return page | {"items": items}
            query["cursor"] = page["next_cursor"]

    @contextmanager
    def stream(
        self, method: str, *path: str, body: JsonObject | None = None, **query: Any
    ) -> Iterator["httpx2.Response"]:
        import httpx2

        if any(part in ("", ".", "..") for part in path):  # these would lead to another route
            raise Problem("invalid_option", "A name or an id is empty.")
        url = "/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        params = {name: value for name, value in query.items() if value is not None}
        content = None if body is None else json.dumps(body)
        try:
            with self._client.stream(method, url, params=params, content=content) as response:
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
            code = body["code"]
            message = f"{body['detail']} [{code}]"
        except (ValueError, LookupError, TypeError):
            return Problem("unreachable", f"{self._url} answered HTTP {response.status_code}. Is it Counterfoil?")
        if response.status_code in (400, 422):
            return InputRejected(code, message)
        return Problem(code, message)


def admin_api(home: Path | None, url: str | None) -> AdminApi:
    return AdminApi(*server_and_token(Home.locate(home), url))


def has_server(home: Path | None, url: str | None) -> bool:
    """For a command that opens the home itself if there is none."""
    return bool(url or running_servers(Home.locate(home)))


def server_and_token(located: Home, url: str | None) -> tuple[str, str]:
    """The server at `url`, or else the one that is running on the home."""
    local_tokens = running_servers(located)
    target = server_origin(url) if url else next(iter(local_tokens), None)
    if not target:
        message = f"No server is running on {located.path}. Start `counterfoil serve`, or give --home or --url."
        raise Problem("unreachable", message)
    token = token_from_environment()
    local_url = target.replace("//localhost:", "//127.0.0.1:")
    if not token and local_url in local_tokens:  # the home's own token goes only to the home's own server
        target = local_url
        token = local_tokens[local_url]
    if not (token and token.isascii() and token.isprintable()):
        raise Problem("invalid_option", f"Set COUNTERFOIL_TOKEN to a token for {target}.")
    return target, token


def server_origin(url: str) -> str:
    origin = origin_of(url)
    if not origin:
        raise Problem("invalid_option", "The server's URL must start with http:// or https://.")
    return origin


def token_from_environment() -> str:
    return os.environ.get("COUNTERFOIL_TOKEN", "").strip()


def write_home(home: Path | None, job: Callable[["Connection"], JsonObject]) -> JsonObject:
    """Runs one transaction on the home's database, whether or not a server is running."""
    from counterfoil.storage.database import Database

    with closing(Database(Home.locate(home))) as database:
        return database.write_now(job)
