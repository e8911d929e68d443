"""Reads a call out of an MCP request."""

from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil import jsontext
from counterfoil.auth.principal import Principal
from counterfoil.calls.answers import foreign_meta
from counterfoil.calls.call import CallRequest
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import digest
from counterfoil.sources.connection import OnProgress

LARGEST_BODY = 16 * 1024 * 1024
_LONGEST_LABEL = 255
_LABELS = {
    "counterfoil/subject": "Counterfoil-Subject",
    "counterfoil/idempotency-key": "Idempotency-Key",
    "counterfoil/run": "Counterfoil-Run",
}
_TRACE_CONTEXT = ("traceparent", "tracestate")
_DISGUISED = "counterfoil.disguised"
_GONE = "counterfoil.gone"


async def with_disguised_body(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Gets lone surrogates past the SDK's parser, and notes if the caller hangs up."""

    async def disguise(scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_disguised() -> Message:
            message = await receive()  # the limit middleware has gathered the body into one message
            if message["type"] == "http.disconnect":
                scope[_GONE] = True  # on the old protocol, this does not cancel the call
            if body := message.get("body"):
                message["body"] = jsontext.disguise_wire(body)
                scope[_DISGUISED] = message["body"] != body
            return message

        await app(scope, receive_disguised, send)

    await RequestBodyLimitMiddleware(disguise, LARGEST_BODY)(scope, receive, send)


def principal_of(context: ServerRequestContext[Any, Any]) -> Principal:
    assert context.request
    principal: Principal = context.request.scope["auth"]
    return principal


def is_legacy(context: ServerRequestContext[Any, Any]) -> bool:
    return context.protocol_version not in MODERN_PROTOCOL_VERSIONS


def session_of(context: ServerRequestContext[Any, Any]) -> str | None:
    assert context.request
    session: str | None = context.request.headers.get("mcp-session-id") if is_legacy(context) else None
    return session


def has_hung_up(context: ServerRequestContext[Any, Any]) -> bool:
    assert context.request
    return bool(context.request.scope.get(_GONE))


def meta_of(context: ServerRequestContext[Any, Any]) -> JsonObject:
    return (context.params or {}).get("_meta") or {}


def passed_meta(meta: JsonObject) -> JsonObject:
    return dict(jsontext.scrub({key: value for key, value in foreign_meta(meta).items() if key != "progressToken"}))


def on_progress(context: ServerRequestContext[Any, Any], report: OnProgress) -> OnProgress | None:
    return None if (context.meta or {}).get("progress_token") is None else report


def identity_of(context: ServerRequestContext[Any, Any]) -> tuple[object, ...]:
    """What stays the same over the rounds of one request."""
    assert context.request
    params, meta, headers = context.params or {}, meta_of(context), context.request.headers
    labels = (meta.get(key, headers.get(header)) for key, header in _LABELS.items())
    target = digest([params.get("name"), params.get("uri"), params.get("arguments") or {}])
    return principal_of(context).client, context.method, target, *labels


def _trace_context(headers: Headers, meta: JsonObject) -> JsonObject:
    """W3C trace context may come in `_meta` or, failing that, in headers."""
    return {} if "traceparent" in meta else {name: headers[name] for name in _TRACE_CONTEXT if name in headers}


def call_request(context: ServerRequestContext[Any, Any], params: types.CallToolRequestParams) -> CallRequest:
    assert context.request
    headers, scope = context.request.headers, context.request.scope
    name, arguments, meta = params.name, params.arguments or {}, meta_of(context)
    if scope.get(_DISGUISED):
        name, arguments, meta = jsontext.reveal([name, arguments, meta])

    def label(key: str) -> str | None:
        value = meta.get(key, headers.get(_LABELS[key]))
        if value is not None and not (isinstance(value, str) and value.isprintable() and len(value) <= _LONGEST_LABEL):
            raise MCPError(
                types.INVALID_PARAMS, f"{key} must be a string of up to {_LONGEST_LABEL} printable characters."
            )
        if value == "" and key == "counterfoil/run":  # a variable that was left unset must not slip out of its run
            raise MCPError(types.INVALID_PARAMS, f"{key} is empty. Give the run's id, or leave it out.")
        return value or None

    return CallRequest(
        principal=principal_of(context),
        tool=name,
        arguments=arguments,
        subject=label("counterfoil/subject") or "",
        key=label("counterfoil/idempotency-key"),
        run=label("counterfoil/run"),
        meta=_trace_context(headers, meta) | passed_meta(meta),
        objects_only=is_legacy(context),
        responses=(context.params or {}).get("inputResponses"),
    )
