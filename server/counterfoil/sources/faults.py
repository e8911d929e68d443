"""Says in a phrase what went wrong with a source."""

import ssl

import httpx2
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError, types
from pydantic import ValidationError

from counterfoil.sources.base import SourceFault
from counterfoil.sources.http_errors import NO_BACK_CHANNEL, HttpError


def suggests_other_era(error: MCPError, *, is_legacy: bool) -> bool:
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
