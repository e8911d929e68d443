"""Errors over HTTP, as RFC 9457 problems."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from counterfoil import jsontext, logs
from counterfoil.errors import Problem

MEDIA_TYPE = "application/problem+json"
_STATUS = {
    "invalid_json": 400,
    "invalid_token": 401,
    "insufficient_scope": 403,
    "invalid_origin": 403,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "already_exists": 409,
    "conflict": 409,
    "revoked": 409,
    # A call that cannot be decided, or that its policy no longer lets through:
    **dict.fromkeys(("already_decided", "approval_expired", "tool_disabled", "definition_changed"), 409),
    **dict.fromkeys(("invalid_arguments", "ungrounded_argument", "unknown_run"), 409),
    "precondition_failed": 412,
    "too_large": 413,
    "invalid_host": 421,
    "internal_error": 500,
    "invalid_home": 503,
    "source_unavailable": 503,
    "storage_unavailable": 503,
}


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


def problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    status = HTTPStatus(_STATUS.get(problem.code, 422))
    view = ProblemView(title=status.phrase, status=status, detail=logs.masked(problem.message), code=problem.code)
    return json_response(view.model_dump(), status, headers, MEDIA_TYPE)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, Problem):
        return problem_response(error)
    if isinstance(error, HTTPException) and error.status_code == 405:
        return problem_response(Problem("method_not_allowed", f"{request.method} is not allowed here."), error.headers)
    if isinstance(error, HTTPException):
        return problem_response(Problem("not_found", "There is no such route. See /admin/v1/openapi.json."))
    return problem_response(Problem("internal_error", "The gateway failed unexpectedly. Its log has the details."))
