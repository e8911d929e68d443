"""Reads JSON requests and writes responses. An error takes the shape that its endpoint's clients expect."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from mcp import types
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive

from counterfoil.auth.principal import MCP_SCOPES
from counterfoil.errors import Problem, Refusal, StorageError
from counterfoil.mcp.requests import replaying
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.urls import is_chat

PROBLEM_MEDIA_TYPE = "application/problem+json"
NO_ROUTE = Problem("not_found", "There is no such route. See /admin/v1/openapi.json.")
INTERNAL_ERROR = Problem("internal_error", "The gateway failed unexpectedly. Its log has the details.")
PAGE_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",  # under no-referrer, browsers post forms with `Origin: null`
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

# The HTTP status of each error code. Any other code gets 422.
_STATUS = {
    "invalid_json": 400,
    "invalid_token": 401,
    "insufficient_scope": 403,
    "invalid_origin": 403,
    "invalid_form": 403,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "already_exists": 409,
    "conflict": 409,
    "revoked": 409,
    "ledger_broken": 409,
    "already_decided": 409,
    "account_not_connected": 409,
    "approval_expired": 409,
    "tool_disabled": 409,
    "definition_changed": 409,
    "precondition_failed": 412,
    "too_large": 413,
    "invalid_host": 421,
    "rate_limited": 429,
    "headers_too_large": 431,
    "internal_error": 500,
    "overloaded": 503,
    "invalid_home": 503,
    "config_mismatch": 503,
    "identity_unavailable": 503,
    "source_unavailable": 503,
    "storage_unavailable": 503,
}


class ProblemView(BaseModel):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str


async def read_json(request: Request) -> JsonObject:
    """An empty body reads as an empty object. `limits.py` has bounded its size."""
    data = await request.body() or b"{}"
    try:
        body = jsontext.loads_input(data)
    except ValueError as error:
        raise Problem("invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Problem("invalid_request", "The body must be a JSON object.")
    return body


def replay_body(body: bytes, receive: Receive) -> Receive:
    """An ASGI `receive` that gives a body which was already read, and then whatever comes next."""
    return replaying({"type": "http.request", "body": body, "more_body": False}, receive)


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None, media_type: str = "application/json"
) -> Response:
    return Response(jsontext.dumps(body), status, {"Cache-Control": "no-store", **(headers or {})}, media_type)


def redirect(location: str) -> Response:
    return RedirectResponse(location, 303, PAGE_HEADERS)


def status_of(problem: Problem) -> HTTPStatus:
    # A Refusal comes from approving a call that its policy no longer lets through.
    default = 409 if isinstance(problem, Refusal) else 422
    return HTTPStatus(_STATUS.get(problem.code, default))


def error_response(path: str, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """The dialect's error shape on the chat endpoints, and an RFC 9457 problem elsewhere."""
    if is_chat(path):
        from counterfoil_admin.http.chat_errors import chat_error_response, dialect_of  # chat is loaded on first use

        return chat_error_response(dialect_of(path), problem, headers)
    status = status_of(problem)
    view = ProblemView(title=status.phrase, status=status, detail=logs.masked(problem.message), code=problem.code)
    return json_response(view.model_dump(), status, headers, PROBLEM_MEDIA_TYPE)


def refusal_response(path: str, problem: Problem) -> Response:
    """For a request that is refused before its endpoint sees it. MCP and OAuth clients get their own shapes."""
    status = status_of(problem)
    if path.rstrip("/") in MCP_SCOPES:
        number = types.PARSE_ERROR if problem.code == "invalid_json" else types.INVALID_REQUEST
        error = {"code": number, "message": problem.message, "data": {"code": problem.code}}
        return json_response({"jsonrpc": "2.0", "id": None, "error": error}, status)
    if path.startswith("/oauth/"):
        code = "temporarily_unavailable" if status in (429, 503) else "invalid_request"
        return oauth_error_response(code, problem.message, status)
    return error_response(path, problem)


def oauth_error_response(code: str, description: str, status: int = 400) -> Response:
    return json_response({"error": code, "error_description": description}, status)


def is_plain_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


async def handle_error(request: Request, error: Exception) -> Response:
    """The application's exception handler. An unexpected error's text is kept from the client."""
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 405:
        problem = Problem("method_not_allowed", f"{request.method} is not allowed here.")
        return error_response(path, problem, error.headers)
    if isinstance(error, HTTPException):
        return error_response(path, NO_ROUTE)
    if isinstance(error, StorageError) and path.startswith("/oauth/"):
        return refusal_response(path, error)
    if isinstance(error, Problem):
        return error_response(path, error)
    return error_response(path, INTERNAL_ERROR)
