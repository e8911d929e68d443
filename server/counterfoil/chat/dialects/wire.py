"""What the dialects share: checking a request's fields, reading a provider's JSON, and writing events and errors."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from counterfoil.chat.events import ModelError
from counterfoil.chat.request import MAX_LABEL, ChatError, HttpFields, check_label
from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import invalid

NO_ANSWER = "(no answer)"
"""Stands for an empty reply in a history, which servers refuse."""

_COMMON_FIELDS = {"tools": list, "model": str, "stream": bool, "counterfoil": dict}
_TYPE_NAMES = {list: "a list", str: "a string", bool: "true or false", dict: "an object"}


def check_fields(body: JsonObject, types: Mapping[str, type]) -> None:
    for name, expected in (_COMMON_FIELDS | dict(types)).items():
        if body.get(name) is not None and not isinstance(body[name], expected):
            raise invalid(f"{name} must be {_TYPE_NAMES[expected]}.")


def read_subject(http: HttpFields, user: str | None, provider_id: Any) -> str:
    """`provider_id` is the id that a client gives the provider for its end user, which may be any text."""
    check_label("Idempotency-Key", http.key or "")
    subject = user or http.subject or ""
    check_label("user", subject)
    if subject or not isinstance(provider_id, str):
        return subject
    if len(provider_id) > MAX_LABEL or not provider_id.isprintable():
        return hashlib.sha256(provider_id.encode()).hexdigest()
    return provider_id


def openai_error(problem: Problem, status: int) -> JsonObject:
    message = logs.masked(problem.message)
    error = {"type": _error_type(problem, status), "code": problem.code, "message": message, "param": None}
    return {"error": error, "code": problem.code} | report_of(problem)


def report_of(problem: Problem) -> JsonObject:
    """An error's `counterfoil` field, if it has one."""
    if isinstance(problem, ChatError) and problem.report:
        return {"counterfoil": problem.report}
    return {}


def providers_error(problem: Problem) -> JsonObject | None:
    """The provider's own body, if it has an `error` object. Clients match its wording to decide what to do."""
    body = problem.body if isinstance(problem, ModelError) else None
    if not isinstance(body, dict) or not isinstance(body.get("error"), dict):
        return None
    return without(body, ("counterfoil",))


def server_sent_event(chunk: JsonObject, *, is_named: bool) -> str:
    # This escapes all but ASCII, because some clients split lines at U+2028.
    data = f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
    name = str(chunk.get("type"))
    if is_named and name.isprintable():
        return f"event: {name}\n{data}"
    return data


def without(fields: JsonObject, names: Collection[str]) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}


def object_at(parent: JsonObject, key: str) -> JsonObject:
    """Providers put null, and worse, where an object belongs."""
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def objects_at(parent: JsonObject, key: str) -> list[JsonObject]:
    value = parent.get(key)
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def join_surrogates(text: str) -> str:
    """A provider written in JavaScript may cut an emoji in two between chunks."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def clean(text: str) -> str:
    return jsontext.scrub_text(join_surrogates(text))


def _error_type(problem: Problem, status: int) -> str:
    if isinstance(problem, ChatError):
        return problem.kind
    if isinstance(problem, ModelError):
        return "provider_error"
    if status >= 500:
        return "server_error"
    if status == 401:
        return "authentication_error"
    return "invalid_request_error"
