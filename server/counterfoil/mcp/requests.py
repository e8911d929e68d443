"""Reads a call out of an MCP request."""

from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil import jsontext
from counterfoil.auth.principal import Principal
from counterfoil.calls.answers import foreign_meta
from counterfoil.calls.call import CallRequest
from counterfoil.sources.connection import OnProgress

LARGEST_BODY = 16 * 1024 * 1024
_LONGEST_LABEL = 255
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


def call_request(
    context: ServerRequestContext[Any, Any], params: types.CallToolRequestParams, on_progress: OnProgress | None
) -> CallRequest:
    assert context.request
    headers, scope = context.request.headers, context.request.scope
    name, arguments, meta = params.name, params.arguments or {}, (context.params or {}).get("_meta") or {}
    if scope.get(_DISGUISED):
        name, arguments, meta = jsontext.reveal([name, arguments, meta])

    def label(key: str, header: str) -> str | None:
        value = meta.get(key, headers.get(header))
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
        subject=label("counterfoil/subject", "Counterfoil-Subject") or "",
        key=label("counterfoil/idempotency-key", "Idempotency-Key"),
        run=label("counterfoil/run", "Counterfoil-Run"),
        has_gone=lambda: bool(scope.get(_GONE)),
        meta=jsontext.scrub({key: value for key, value in foreign_meta(meta).items() if key != "progressToken"}),
        on_progress=on_progress,
        objects_only=context.protocol_version not in MODERN_PROTOCOL_VERSIONS,
    )
