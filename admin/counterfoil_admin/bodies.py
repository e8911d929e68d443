"""Reads a request's body. By now `limits.requests` has bounded it, and holds it whole."""

import re
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive

from counterfoil.errors import Problem
from counterfoil.util import jsontext

_MAY_HOLD_SURROGATES = re.compile(rb"\\u[dD]|[\x00\xed]")  # escaped, raw, or in UTF-16


async def read_json(request: Request) -> dict[str, Any]:
    """An empty body reads as an empty object, and a lone surrogate as U+FFFD."""
    try:
        body = jsontext.loads(data := await request.body() or b"{}")
    except ValueError as error:
        raise Problem("invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Problem("invalid_request", "The body must be a JSON object.")
    return dict(jsontext.scrub(body)) if _MAY_HOLD_SURROGATES.search(data) else body


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read, in one piece, and then whatever comes next."""
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
