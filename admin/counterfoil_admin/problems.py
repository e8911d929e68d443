"""Errors over HTTP: RFC 9457 problems, and the shapes of OpenAI, JSON-RPC and OAuth."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from mcp import types
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.scopes import MCP_SCOPES
from counterfoil.chat.output import ModelError
from counterfoil.chat.replies import ChatError
from counterfoil.errors import Problem, StorageError
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

MEDIA_TYPE = "application/problem+json"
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
    # A call that cannot be decided, or that its policy no longer lets through:
    **dict.fromkeys(("already_decided", "approval_expired", "tool_disabled", "definition_changed"), 409),
    **dict.fromkeys(("invalid_arguments", "ungrounded_argument", "unknown_run"), 409),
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
_CHAT_STATUS = {"invalid_request": 400, "no_model": 503, "idempotency_conflict": 409, "invalid_checkpoint": 409}
NO_ROUTE = Problem("not_found", "There is no such route. See /admin/v1/openapi.json.")
INTERNAL = Problem("internal_error", "The gateway failed unexpectedly. Its log has the details.")


class ProblemView(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None, media_type: str = "application/json"
) -> Response:
    return Response(jsontext.dumps(body), status, {"Cache-Control": "no-store", **(headers or {})}, media_type)


def status_of(problem: Problem) -> HTTPStatus:
    return HTTPStatus(_STATUS.get(problem.code, 422))


def problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    status = status_of(problem)
    view = ProblemView(title=status.phrase, status=status, detail=logs.masked(problem.message), code=problem.code)
    return json_response(view.model_dump(), status, headers, MEDIA_TYPE)


def openai_error(problem: Problem) -> tuple[int, JsonObject]:
    """The status and body that OpenAI's clients expect."""
    status, extra = _CHAT_STATUS.get(problem.code) or _STATUS.get(problem.code, 422), {}
    kind = "server_error" if status >= 500 else "authentication_error" if status == 401 else "invalid_request_error"
    if isinstance(problem, ChatError):
        status, kind, extra = problem.status, problem.kind, problem.extra
    elif isinstance(problem, ModelError):
        status, kind = problem.status, "provider_error"
    error = {"type": kind, "code": problem.code, "message": logs.masked(problem.message), "param": None}
    return status, {"error": error, **extra}


def openai_error_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    status, body = openai_error(problem)
    advice = {"x-should-retry": "false"} if isinstance(problem, ChatError) or problem.code in _CHAT_STATUS else {}
    if isinstance(problem, ModelError) and (wait := problem.retry_after) and wait.isascii() and wait.isprintable():
        advice["Retry-After"] = wait
    return json_response(body | {"code": problem.code}, status, advice | dict(headers or {}))


def error_response(path: str, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    return (openai_error_response if is_chat(path) else problem_response)(problem, headers)


def refusal_response(path: str, problem: Problem) -> Response:
    """For a request that its route has not seen, in the shape that the route's clients read."""
    status = status_of(problem)
    if path.rstrip("/") in MCP_SCOPES:
        number = types.PARSE_ERROR if problem.code == "invalid_json" else types.INVALID_REQUEST
        error = {"code": number, "message": problem.message, "data": {"code": problem.code}}
        return json_response({"jsonrpc": "2.0", "id": None, "error": error}, status)
    if path.startswith("/oauth/"):
        code = "temporarily_unavailable" if status in (429, 503) else "invalid_request"
        return json_response({"error": code, "error_description": problem.message}, status)
    return error_response(path, problem)


def is_chat(path: str) -> bool:
    return path.startswith(("/v1/chat/", "/v1/models"))


def is_page(path: str) -> bool:
    return path == "/oauth/authorize" or f"{path}/".startswith("/console/")


async def handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 405:
        return error_response(
            path, Problem("method_not_allowed", f"{request.method} is not allowed here."), error.headers
        )
    if isinstance(error, HTTPException):
        return error_response(path, NO_ROUTE)
    if isinstance(error, StorageError) and path.startswith("/oauth/"):
        return refusal_response(path, error)
    return error_response(path, error if isinstance(error, Problem) else INTERNAL)
