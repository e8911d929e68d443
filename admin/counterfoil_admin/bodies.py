"""Reads a request's body. By now `limits.requests` has bounded it, and holds it whole."""

from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive

from counterfoil.errors import Problem
from counterfoil.util import jsontext


async def read_json(request: Request) -> dict[str, Any]:
    """An empty body reads as an empty object."""
    try:
        body = jsontext.loads_input(await request.body() or b"{}")
    except ValueError as error:
        raise Problem("invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Problem("invalid_request", "The body must be a JSON object.")
    return body


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read, in one piece, and then whatever comes next."""
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
