"""Reads a request's body, up to a limit."""

import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from counterfoil import jsontext
from counterfoil.errors import Problem

_LARGEST = 8 * 1024 * 1024
_MAY_HOLD_SURROGATES = re.compile(rb"\\u[dD]|[\x00\xed]")  # escaped, raw, or in UTF-16


async def read_body(request: Request, largest: int = _LARGEST) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > largest:
                raise Problem("too_large", f"The request's body is larger than {largest} bytes.")
    except ClientDisconnect:
        raise Problem("invalid_request", "The request's body was cut short.") from None
    return bytes(body)


async def read_json(request: Request, largest: int = _LARGEST) -> dict[str, Any]:
    """An empty body reads as an empty object, and a lone surrogate as U+FFFD."""
    try:
        body = jsontext.loads(data := await read_body(request, largest) or b"{}")
    except ValueError as error:
        raise Problem("invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Problem("invalid_request", "The body must be a JSON object.")
    return dict(jsontext.scrub(body)) if _MAY_HOLD_SURROGATES.search(data) else body
