"""Turns an HTTP answer into a tool's result. It is never checked against the document, which is often out of date."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import httpx2

from counterfoil.sources.base import HttpResult
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import mask_echoes

MAX_BYTES = 16 * 1024**2
MAX_ERROR_TEXT = 10_000

_TEXT_TYPES = ("text/", "json", "xml", "yaml", "javascript", "x-www-form-urlencoded")


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    content_type: str
    location: str
    body: bytes
    is_too_large: bool = False
    """If so, the body is left out."""

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status < 400


def read_response(response: Answer, secrets: Sequence[str]) -> HttpResult:
    """`secrets` are the credentials that were sent. An API may repeat one, as in a link to the next page."""
    status = response.status
    body = response.body
    media_type = response.content_type.partition(";")[0].strip().lower()
    is_text = not body or any(part in media_type for part in _TEXT_TYPES) or (not media_type and b"\0" not in body)
    if response.is_success and not is_text:
        return HttpResult(status, content=[_binary_block(body, media_type)], isError=False)

    text = jsontext.scrub_wire(body).decode() if "json" in media_type else _decoded(response)
    text = mask_echoes(text, secrets)  # Before it is cut, which could leave part of one.
    if not response.is_success:
        text = f"{_status_line(response, secrets)}\n{text[:MAX_ERROR_TEXT] if is_text else ''}".strip()
    elif not text.strip():
        text = _status_line(response, secrets)

    result = HttpResult(status, content=[{"type": "text", "text": text}], isError=not response.is_success)
    data = None if jsontext.escapes_lone_surrogate(text) else jsontext.embedded(text)
    if isinstance(data, dict):
        result["structuredContent"] = data
    return result


def _status_line(response: Answer, secrets: Sequence[str]) -> str:
    line = f"HTTP {response.status} {httpx2.codes.get_reason_phrase(response.status)}".strip()
    location = response.location
    if not location:
        return line
    not_followed = ". The gateway follows no redirect" if response.is_redirect else ""
    return f"{line}{not_followed}. Location: {mask_echoes(location, secrets)[:2000]}"


def _decoded(response: Answer) -> str:
    decoded = httpx2.Response(200, headers={b"content-type": response.content_type.encode()}, content=response.body)
    return jsontext.scrub_text(decoded.text)


def _binary_block(body: bytes, media_type: str) -> JsonObject:
    data = base64.b64encode(body).decode()
    kind = media_type.partition("/")[0]
    if kind in ("image", "audio"):
        return {"type": kind, "data": data, "mimeType": media_type}
    resource = {"uri": "counterfoil:answer", "mimeType": media_type or "application/octet-stream", "blob": data}
    return {"type": "resource", "resource": resource}
