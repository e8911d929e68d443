"""The dialect of each chat endpoint, and an error in that dialect's shape."""

from collections.abc import Mapping

from starlette.responses import Response

from counterfoil.chat.dialects.anthropic.dialect import Messages
from counterfoil.chat.dialects.base import Dialect
from counterfoil.chat.dialects.chat_completions.dialect import ChatCompletions
from counterfoil.chat.dialects.responses.dialect import Responses
from counterfoil.chat.events import ModelError
from counterfoil.chat.request import ChatError
from counterfoil.errors import Problem
from counterfoil_admin.http.messages import is_plain_header, json_response, status_of

_CHAT_STATUS = {"invalid_request": 400, "no_model": 503, "idempotency_conflict": 409, "invalid_checkpoint": 409}


def dialect_of(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return Messages()
    if path.startswith("/v1/responses"):
        return Responses()
    return ChatCompletions()


def chat_status_of(problem: Problem) -> int:
    if isinstance(problem, ChatError | ModelError):
        return problem.status
    return _CHAT_STATUS.get(problem.code) or status_of(problem).value


def chat_error_response(dialect: Dialect, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    status = chat_status_of(problem)
    body = dialect.write_error(problem, status)
    retry_headers = {}
    if isinstance(problem, ChatError) or problem.code in _CHAT_STATUS:
        retry_headers["x-should-retry"] = "false"
    if isinstance(problem, ModelError):
        retry_headers |= {name: value for name, value in problem.headers.items() if is_plain_header(value)}
    return json_response(body, status, retry_headers | dict(headers or {}))
