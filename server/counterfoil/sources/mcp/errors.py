"""Says what went wrong with an MCP server, and whether a tool could have run.

The SDK reports most HTTP statuses as JSON-RPC -32603, which hides both.
"""

import ssl

import httpx2
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.shared._per_request_error import PerRequestError
from pydantic import BaseModel, ValidationError

from counterfoil.sources.base import NoAnswer, SourceFault

NO_BACK_CHANNEL = "no back-channel"
"""The Python SDK's words when a tool, already running, asks a question that its connection cannot carry."""

_BEFORE_SENDING = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)
_MAY_HAVE_RUN = (408, 424, 499)  # a timeout, a failed dependency, and a proxy's lost connection
_STALE_SESSION = (400, 404, 410)  # the specification says 404, and the reference server says 400
_ABOUT_THE_REQUEST = (
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.INTERNAL_ERROR,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
    -32002,  # no such resource, on the old protocol
)
_ADVICE = {
    404: "Check its url",
    405: 'Check its url, or set transport = "sse" if it is a legacy SSE server',
}


class WrongProtocol(NoAnswer):
    """The source seems to have asked a question in a way that this connection's protocol version cannot carry."""


class HttpError(PerRequestError):
    """Both of the SDK's HTTP transports hand this to the request's sender, and stay open."""

    def __init__(self, reason: str, *, is_refusal: bool, may_be_stale_session: bool = False) -> None:
        super().__init__(reason)
        self.is_refusal = is_refusal
        """The request was turned down before any tool ran."""
        self.may_be_stale_session = may_be_stale_session


class _ErrorBody(BaseModel):
    error: types.ErrorData


def error_in(body: bytes) -> types.ErrorData | None:
    try:
        return _ErrorBody.model_validate_json(body).error
    except ValidationError:
        return None


def is_servers_own_answer(method: str, error: types.ErrorData | None) -> bool:
    """Whether the JSON-RPC error in the body says more than the status does."""
    if error is None:
        return False
    if method in ("initialize", "tools/list"):
        return error.code in (types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.UNSUPPORTED_PROTOCOL_VERSION)
    return error.code in _ABOUT_THE_REQUEST or NO_BACK_CHANNEL in error.message


def not_mcp(response: httpx2.Response, expected: tuple[str, ...]) -> HttpError | None:
    """For the answer that opens a connection. A wrong url often leads to a web page, with status 200."""
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type in expected:
        return None
    reason = f"it answered HTTP {response.status_code} with {media_type[:100] or 'no content type'}, which is not MCP"
    return HttpError(f"{reason}. Check its url", is_refusal=True)


def http_error(status: int, method: str | None, error: types.ErrorData | None, *, in_session: bool) -> HttpError:
    """`method` is None for all but a JSON-RPC request: a GET that resumes an answer, say, refuses no call."""
    reason = f"it answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
    if error:
        reason += f" ({error.message[:500]})"
    if method == "initialize" and status in _ADVICE:
        reason += f". {_ADVICE[status]}"
    return HttpError(
        reason,
        is_refusal=method is not None and status < 500 and status not in _MAY_HAVE_RUN,
        may_be_stale_session=in_session and status in _STALE_SESSION,
    )


def never_arrived(cause: BaseException | None) -> bool:
    """Only for the call's own POST: a GET is the SDK trying to resume an answer to a call that did arrive."""
    return isinstance(cause, _BEFORE_SENDING) and cause.request.method == "POST"


def suggests_wrong_protocol(error: MCPError, *, is_legacy: bool) -> bool:
    """The protocol has no code for this, so these are the Python SDK's words."""
    if is_legacy:
        return error.code == types.INTERNAL_ERROR and "returned an invalid result" in error.message
    return error.code == types.INVALID_REQUEST and NO_BACK_CHANNEL in error.message


def explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    # httpx2's own messages can quote a URL or a header.
    match error:
        case HttpError() | SourceFault():
            return str(error)
        case httpx2.HTTPStatusError() if error.response.status_code == 405:  # only the SSE transport raises these
            return 'it answered HTTP 405. Check its url, or set transport = "http" if it is not a legacy SSE server'
        case httpx2.HTTPStatusError():
            return f"it answered HTTP {error.response.status_code}. Check its url"
        case httpx2.ConnectError() | httpx2.ConnectTimeout():
            return _why_not_connected(error)
        case httpx2.ProxyError() | httpx2.LocalProtocolError():  # the pool's own words
            return str(error)
        case httpx2.HTTPError() | ConnectionClosedError():
            return "the connection was lost"
        case SessionNotFoundError():
            return "it no longer knows our session"
        case MCPError() if error.code == types.PARSE_ERROR and error.message.startswith("Failed to parse"):
            return "its answer is not valid MCP"  # the SDK's own words list every field that it looked for
        case MCPError():
            return f"{error.message[:500]} (JSON-RPC {error.code})"
        case ValidationError():
            return "its answer is not valid MCP"
    return f"{type(error).__name__}: {error}"


def _why_not_connected(error: httpx2.TransportError) -> str:
    host = error.request.url.netloc.decode()
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = getattr(cause, "verify_message", None) or str(cause)
        return f"the certificate of {host} is not trusted ({reason})"
    if cause:
        return f"the TLS handshake with {host} failed. Check that it serves https://"
    return f"cannot connect to {host}. Check its url, and that it is running"
