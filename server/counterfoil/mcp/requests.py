"""Reads a call out of an MCP request."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pydantic_core
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.types import Message, Receive, Scope, Send

from counterfoil.auth.principal import Principal
from counterfoil.calls.call import TRACE_CONTEXT, CallRequest, CancelKey
from counterfoil.calls.result import foreign_meta
from counterfoil.receipts.digest import digest
from counterfoil.sources.base import OnProgress
from counterfoil.util import jsontext
from counterfoil.util.headers import header_text
from counterfoil.util.jsontext import JsonObject

SESSION_ID, SUBJECT = "mcp-session-id", "counterfoil-subject"
ONCE_WRITTEN = "counterfoil.once_written"
"""In the scope, from the HTTP server: runs a function once all that was sent has left, and never if it does not."""
_LONGEST_LABEL = 255
_LABELS = {
    "counterfoil/subject": SUBJECT,
    "counterfoil/idempotency-key": "idempotency-key",
    "counterfoil/run": "counterfoil-run",
}
_DISGUISED = "counterfoil.disguised"
_HEADERS = "counterfoil.headers"
_NAME = "counterfoil.name"
_GONE = "counterfoil.gone"
_ONCE_ANSWERED = "counterfoil.once_answered"


class TooDeep(Exception):
    def __init__(self, request_id: object) -> None:
        message = f"The request is nested more than {jsontext.DEEPEST} levels deep. Nothing was sent."
        self.reply = {
            "jsonrpc": "2.0",
            "id": request_id if type(request_id) in (int, str) else None,
            "error": {"code": types.INVALID_REQUEST, "message": message},
        }


def disguised(scope: Scope, body: bytes) -> bytes:
    """Gets lone surrogates past the SDK's parser."""
    changed = jsontext.disguise_wire(body)
    scope[_DISGUISED] = changed != body
    return changed


def replaying(first: Message | None, scope: Scope, receive: Receive) -> Receive:
    """Gives a message that has been read once more, and notes if the caller hangs up."""

    async def receive_noting() -> Message:
        nonlocal first
        message, first = first or await receive(), None
        if message["type"] == "http.disconnect":
            scope[_GONE] = True  # on the old protocol, this does not cancel the call
        return message

    return receive_noting


def following_up(scope: Scope, send: Send) -> Send:
    """Runs what was left with `once_answered`, as soon as the answer has been written."""
    waiting: list[Callable[[], None]] = []
    scope[_ONCE_ANSWERED] = waiting

    async def send_then(message: Message) -> None:
        await send(message)
        while waiting and _is_answer(message) and not scope.get(_GONE):
            scope.get(ONCE_WRITTEN, operator.call)(waiting.pop())

    return send_then


def _is_answer(message: Message) -> bool:
    """Not the end of the response: a client may hang up on an event stream as soon as it has the result."""
    return b'"counterfoil/call"' in message.get("body", b"")


def name_request(scope: Scope, name: CancelKey) -> None:
    scope[_NAME] = name


def once_answered(context: ServerRequestContext[Any, Any], then: Callable[[], None]) -> None:
    assert context.request
    context.request.scope[_ONCE_ANSWERED].append(then)


def parse(body: bytes) -> Any:
    """None if it is not JSON, which is the SDK's to say. Raises TooDeep."""
    try:
        message = pydantic_core.from_json(body)
    except ValueError as error:
        if "recursion limit" not in str(error):
            return None
        raise TooDeep(_leading_id(body)) from None
    if jsontext.is_too_deep(message, body):
        raise TooDeep(message.get("id") if isinstance(message, dict) else None)
    return message


def _leading_id(body: bytes) -> object:
    """The id of a message that cannot be read whole, if it comes early."""
    start = pydantic_core.from_json(body[:200], allow_partial=True) if body[:1] == b"{" else {}
    return start.get("id") if "params" in start else None


def headers_of(scope: Scope) -> dict[str, str]:
    """The first value of each, by its name in lower case. Starlette's own searches them all at each look-up."""
    if (headers := scope.get(_HEADERS)) is None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        scope[_HEADERS] = headers
    return headers


def principal_of(context: ServerRequestContext[Any, Any]) -> Principal:
    assert context.request
    principal: Principal = context.request.scope["auth"]
    return principal


def is_legacy(context: ServerRequestContext[Any, Any]) -> bool:
    return context.protocol_version not in MODERN_PROTOCOL_VERSIONS


def session_of(context: ServerRequestContext[Any, Any]) -> str | None:
    assert context.request
    return headers_of(context.request.scope).get(SESSION_ID) if is_legacy(context) else None


def has_hung_up(context: ServerRequestContext[Any, Any]) -> bool:
    assert context.request
    return bool(context.request.scope.get(_GONE))


def meta_of(context: ServerRequestContext[Any, Any]) -> JsonObject:
    return (context.params or {}).get("_meta") or {}


def passed_meta(meta: JsonObject) -> JsonObject:
    passed = foreign_meta(meta)
    passed.pop("progressToken", None)
    return passed and dict(jsontext.scrub(passed))


def on_progress(context: ServerRequestContext[Any, Any], report: OnProgress) -> OnProgress | None:
    return None if meta_of(context).get("progressToken") is None else report


def identity_of(context: ServerRequestContext[Any, Any]) -> tuple[object, ...]:
    """What stays the same over the rounds of one request."""
    assert context.request
    params, scope = context.params or {}, context.request.scope
    labels = (_label(scope, meta_of(context), key) for key in _LABELS)
    target = digest([params.get("name"), params.get("uri"), params.get("arguments") or {}])
    return principal_of(context).client, context.method, target, *labels


def _trace_context(headers: Mapping[str, str], meta: JsonObject) -> JsonObject:
    """W3C trace context may come in `_meta` or, failing that, in headers."""
    return {} if "traceparent" in meta else {name: headers[name] for name in TRACE_CONTEXT if name in headers}


def party_of(context: ServerRequestContext[Any, Any]) -> tuple[str, str]:
    """The client and its subject."""
    assert context.request
    return principal_of(context).client, str(
        _label(context.request.scope, meta_of(context), "counterfoil/subject") or ""
    )


def _label(scope: Scope, meta: JsonObject, key: str) -> object:
    return meta.get(key, header_text(headers_of(scope).get(_LABELS[key])))


def call_request(context: ServerRequestContext[Any, Any]) -> partial[CallRequest]:
    """For a `tools/call` whose params are valid. What it returns takes the fields that lead back to the caller."""
    assert context.request
    assert context.params
    scope = context.request.scope
    name, arguments, meta = context.params["name"], context.params.get("arguments") or {}, meta_of(context)
    if scope.get(_DISGUISED):
        name, arguments, meta = jsontext.reveal([name, arguments, meta])

    def label(key: str) -> str | None:
        value = _label(scope, meta, key)
        if value is not None and not (isinstance(value, str) and value.isprintable() and len(value) <= _LONGEST_LABEL):
            raise MCPError(
                types.INVALID_PARAMS, f"{key} must be a string of up to {_LONGEST_LABEL} printable characters."
            )
        if value == "" and key == "counterfoil/run":  # a variable that was left unset must not slip out of its run
            raise MCPError(types.INVALID_PARAMS, f"{key} is empty. Give the run's id, or leave it out.")
        return value or None

    return partial(
        CallRequest,
        principal=principal_of(context),
        tool=name,
        arguments=arguments,
        subject=label("counterfoil/subject") or "",
        key=label("counterfoil/idempotency-key"),
        run=label("counterfoil/run"),
        meta=_trace_context(headers_of(scope), meta) | passed_meta(meta),
        cancel_key=scope.get(_NAME),
        objects_only=is_legacy(context),
        responses=(context.params or {}).get("inputResponses"),
    )
