"""Reads an MCP request: its JSON, who sent it, and the call that it asks for.

What must outlast one step is kept in the request's ASGI scope, which the SDK passes on to its handlers.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pydantic_core
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from counterfoil.auth.principal import Principal
from counterfoil.calls.call import TRACE_CONTEXT, CallRequest, CancelKey
from counterfoil.calls.result import foreign_meta
from counterfoil.errors import Problem
from counterfoil.receipts.digest import digest
from counterfoil.sources.base import OnProgress
from counterfoil.util import jsontext
from counterfoil.util.files import header_text
from counterfoil.util.jsontext import JsonObject

Context = ServerRequestContext[Any, Any]

SESSION_ID = "mcp-session-id"
SUBJECT = "counterfoil-subject"
MAX_LABEL = 255
_LABEL_HEADERS = {
    "counterfoil/subject": SUBJECT,
    "counterfoil/idempotency-key": "idempotency-key",
    "counterfoil/run": "counterfoil-run",
}
"""Each label that a request can carry in `_meta`, and the header that can carry it instead."""

# Keys in the ASGI scope.
EXCHANGE = "counterfoil.exchange"
_HEADERS = "counterfoil.headers"
_CANCEL_KEY = "counterfoil.cancel_key"
_ONCE_ANSWERED = "counterfoil.once_answered"


class Exchange:
    """What the HTTP server knows of one request. ASGI would tell it only through a task or a timer for each."""

    def __init__(self, once_written: Callable[[Callable[[], None]], None]) -> None:
        self.once_written = once_written
        """Runs a function once all that was sent has left, and never if it does not."""
        self.is_received = False
        """The whole body has arrived, so `receive` will not wait for it."""
        self.has_hung_up = False
        """The caller left before its answer had ended. On a 2025 protocol, that does not cancel the call."""
        self._on_hang_up: list[Callable[[], None]] = []

    def on_hang_up(self, then: Callable[[], None]) -> None:
        if self.has_hung_up:
            then()
        else:
            self._on_hang_up.append(then)

    def note_hang_up(self) -> None:
        self.has_hung_up = True
        while self._on_hang_up:
            self._on_hang_up.pop()()


class UnreadableRequest(Exception):
    """JSON that is valid, but that we will not read. `reply` is the JSON-RPC error."""

    def __init__(self, request_id: object, reason: str) -> None:
        self.reply = {
            "jsonrpc": "2.0",
            "id": request_id if type(request_id) in (int, str) else None,
            "error": {"code": types.INVALID_REQUEST, "message": f"{reason} Nothing was sent."},
        }


def parse(body: bytes) -> Any:
    """None if it is not JSON, which is left to the SDK to report. Raises UnreadableRequest."""
    too_deep = f"The request is nested more than {jsontext.DEEPEST} levels deep."
    try:
        message = pydantic_core.from_json(body)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise UnreadableRequest(_id_of_unreadable(body), too_deep) from None
        if jsontext.escapes_lone_surrogate(body.decode(errors="replace")):
            reason = f"The request cannot be read: {jsontext.LONE_SURROGATE}."
            raise UnreadableRequest(_id_of_unreadable(body), reason) from None
        return None
    if jsontext.is_too_deep(message, body):
        raise UnreadableRequest(message.get("id") if isinstance(message, dict) else None, too_deep)
    return message


def _id_of_unreadable(body: bytes) -> object:
    """A client can match an error to its request only by the id, so this tries a more lenient reader."""
    with suppress(ValueError, RecursionError, AttributeError):
        return jsontext.scrub(json.loads(body).get("id"))
    with suppress(ValueError, AttributeError):  # Too deep even for that, but the id may come before the params.
        start = pydantic_core.from_json(body[:200], allow_partial=True)
        return start.get("id") if "params" in start else None
    return None


def headers_of(scope: Scope) -> dict[str, str]:
    """The first value of each header, by its name in lower case. Starlette's own class searches a list each time."""
    headers: dict[str, str] | None = scope.get(_HEADERS)
    if headers is None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        scope[_HEADERS] = headers
    return headers


def header_values(scope: Scope, name: str) -> list[str]:
    """Every value of a header, for one that must not be given twice."""
    headers = headers_of(scope)
    if name not in headers:
        return []
    if len(headers) == len(scope["headers"]):
        return [headers[name]]
    return Headers(scope=scope).getlist(name)


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope[EXCHANGE]
    return exchange


def replaying(already_read: Message, receive: Receive) -> Receive:
    """Wraps `receive` to give first a message that has already been read."""
    unread = [already_read]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def noting_answer(scope: Scope, send: Send) -> Send:
    """Wraps `send` to run the functions given to `once_answered`, as soon as a call's result has been written."""
    waiting: list[Callable[[], None]] = []
    scope[_ONCE_ANSWERED] = waiting
    exchange = exchange_of(scope)

    async def send_and_note(message: Message) -> None:
        await send(message)
        # The end of the response would be too late: a client may hang up as soon as it has the result.
        while waiting and b'"counterfoil/call"' in message.get("body", b"") and not exchange.has_hung_up:
            exchange.once_written(waiting.pop())

    return send_and_note


def set_cancel_key(scope: Scope, cancel_key: CancelKey) -> None:
    scope[_CANCEL_KEY] = cancel_key


def once_answered(context: Context, then: Callable[[], None]) -> None:
    _scope_of(context)[_ONCE_ANSWERED].append(then)


def has_hung_up(context: Context) -> bool:
    return exchange_of(_scope_of(context)).has_hung_up


def principal_of(context: Context) -> Principal:
    principal: Principal = _scope_of(context)["auth"]
    return principal


def is_legacy(context: Context) -> bool:
    """Whether the client speaks a 2025 revision of the protocol, which has sessions."""
    return context.protocol_version not in MODERN_PROTOCOL_VERSIONS


def session_of(context: Context) -> str | None:
    return headers_of(_scope_of(context)).get(SESSION_ID) if is_legacy(context) else None


def params_of(context: Context) -> JsonObject:
    return context.params or {}  # type: ignore[return-value]


def meta_of(context: Context) -> JsonObject:
    return (context.params and context.params.get("_meta")) or {}


def meta_for_source(context: Context) -> JsonObject:
    meta = foreign_meta(meta_of(context))
    meta.pop("progressToken", None)  # The connection to the source uses a token of its own.
    return meta


def on_progress(context: Context, report: OnProgress) -> OnProgress | None:
    """`report`, if the client has asked for progress."""
    return None if meta_of(context).get("progressToken") is None else report


def identity_of(context: Context) -> tuple[object, ...]:
    """What stays the same over the rounds of one request, so that a later round can be matched to it."""
    params = params_of(context)
    target = digest([params.get("name"), params.get("uri"), params.get("arguments") or {}])
    labels = [_raw_label(meta_of(context), headers_of(_scope_of(context)), key) for key in _LABEL_HEADERS]
    return principal_of(context).client, context.method, target, *labels


def party_of(context: Context) -> tuple[str, str]:
    """The client and its subject."""
    scope = _scope_of(context)
    subject = _raw_label(meta_of(context), headers_of(scope), "counterfoil/subject") or ""
    return scope["auth"].client, str(subject)


def call_request(context: Context) -> partial[CallRequest]:
    """Reads a `tools/call` whose params are valid. The fields that lead back to the caller are still to be given."""
    scope = _scope_of(context)
    params = params_of(context)
    headers = headers_of(scope)
    sent_meta = meta_of(context)
    run = _label(sent_meta, headers, "counterfoil/run")
    if run == "":  # A script's unset variable must not take the call out of its run.
        raise MCPError(types.INVALID_PARAMS, "counterfoil/run is empty. Give the run's id, or leave it out.")
    meta = meta_for_source(context)
    if "traceparent" not in meta:  # W3C trace context may come in headers instead.
        meta = {name: headers[name] for name in TRACE_CONTEXT if name in headers} | meta
    return partial(
        CallRequest,
        principal=scope["auth"],
        tool=params["name"],
        arguments=params.get("arguments") or {},
        subject=_label(sent_meta, headers, "counterfoil/subject") or "",
        key=_label(sent_meta, headers, "counterfoil/idempotency-key") or None,
        run=run,
        meta=meta,
        responses=params.get("inputResponses"),
        objects_only=is_legacy(context),
        cancel_key=scope.get(_CANCEL_KEY),
    )


def _label(meta: JsonObject, headers: dict[str, str], key: str) -> str | None:
    value = _raw_label(meta, headers, key)
    if value is None or (isinstance(value, str) and value.isprintable() and len(value) <= MAX_LABEL):
        return value
    raise MCPError(types.INVALID_PARAMS, f"{key} must be a string of up to {MAX_LABEL} printable characters.")


def _raw_label(meta: JsonObject, headers: dict[str, str], key: str) -> object:
    if key in meta:
        return meta[key]
    try:
        return header_text(headers, _LABEL_HEADERS[key])
    except Problem as problem:
        raise MCPError(types.INVALID_PARAMS, problem.message) from None


def _scope_of(context: Context) -> Scope:
    assert context.request is not None
    scope: Scope = context.request.scope
    return scope
