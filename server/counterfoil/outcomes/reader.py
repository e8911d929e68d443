"""The one reader of an action's result, whether the gateway made the call or a conversation reports it.

Many servers report a failure in a result's body and leave `isError` false. Some errors come after the effect.
"""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterfoil.outcomes import exit_codes, wording
from counterfoil.outcomes.fields import (
    ERROR_FIELDS,
    SUCCESS_FLAGS,
    bad_state,
    has_flag,
    integer,
    is_error_field,
    is_error_value,
    is_mutation_result,
    is_record,
    plain_name,
    shows_effect,
    shows_success,
)
from counterfoil.outcomes.phrases import own_effects, verbs_of
from counterfoil.outcomes.states import Status
from counterfoil.outcomes.wrappers import parsed, unwrapped
from counterfoil.util import jsontext
from counterfoil.util.expressions import holds
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_id_field, words
from counterfoil.util.values import data_of, scalars, text_of

# Field names are compared in lower case, without separators.
_TIMEOUT_FLAGS = frozenset({"timedout", "timeout", "istimeout"})
_EXIT_CODES = ("exitcode", "exitstatus", "returncode")
_HTTP_STATUSES = frozenset({"status", "statuscode", "httpstatus", "httpstatuscode", "httpcode"})
_STATES = frozenset({"status", "state", "result", "outcome"})
_KINDS = frozenset({"type", "object", "responsetype"})
_MESSAGES = frozenset({"message", "msg", "detail", "details", "reason", "result", "text", "output", "response"})
_ENVELOPES = frozenset({"data", "result", "results", "response", "body", "output", "payload", "metadata"})
_OUTPUTS = frozenset({"stdout", "stderr"})
# Verbs in a tool's name that change what a word of failure in its result means.
_RUNS_COMMANDS = frozenset("run exec execute shell bash sh command cmd terminal script ssh".split())
_STORES_RECORDS = frozenset("create add update edit set log record save".split())
_DECIDES = frozenset("review respond rsvp transition moderate decide".split())
_TURNS_OFF = frozenset("off disable deactivate toggle".split())
_EVALUATES = frozenset({"eval", "evaluate"})
_DECISIONS = frozenset({"reject", "den", "declin"})
_AFTER_PREFIX = re.compile(r"([^{\[]{1,120}[:\n]) *([{\[].*[}\]])(?:\n```)?", re.DOTALL)
_DEEPEST_ENVELOPE = 3
_MOST_ITEMS = 1000
_MOST_ECHOES = 200


def read_outcome(
    result: JsonObject,
    tool: str,
    arguments: JsonObject,
    failed_if: str | None = None,
    error_patterns: Sequence[str] = (),
) -> Status:
    """`succeeded`, `failed` or `unknown`. `failed_if` replaces only the reading of a failure from the body."""
    reader = _Reader(tool, arguments, error_patterns)
    is_error = bool(result.get("isError"))
    said = reader.read_result(result, is_error)
    if said is Status.UNKNOWN or is_error or failed_if is None:
        return said
    if holds(failed_if, {"arguments": arguments, "result": data_of(result)}):
        return reader.read_result(result, is_error=True)
    return Status.SUCCEEDED


def status_of_http(status: int | None) -> Status | None:
    """For an action at a REST API. None if its body must be read."""
    if status is None or 200 <= status < 300:
        return None
    # 307 and 308 ask for the request to be made elsewhere. Another redirect often follows the effect.
    return Status.FAILED if 400 <= status < 500 or status in (307, 308) else Status.UNKNOWN


@dataclass(frozen=True)
class _Reader:
    tool: str
    arguments: JsonObject
    error_patterns: Sequence[str]

    def read_result(self, result: JsonObject, is_error: bool) -> Status:
        structured = result.get("structuredContent")
        parts = [] if structured is None else [structured]
        texts = [block["text"] for block in result.get("content", ()) if block.get("type") == "text"]
        embedded = [jsontext.embedded(text) for text in texts[:2]]
        if all(value is None for value in embedded):
            parts.append(text_of(result))
        elif len(texts) == 1:
            if jsontext.encode(embedded[0]) != jsontext.encode(structured):  # as a rule, it is the same data again
                parts.append(embedded[0])
        elif len(texts) > 1 and all(text.startswith("{") for text in texts):
            parts.append([jsontext.embedded(text) for text in texts[:_MOST_ITEMS]])  # a list, an item to a block
        else:
            parts += texts[:2]
        parts = [unwrapped(part) for part in parts]

        for part in parts:
            outcome = self._read_command(part, is_error)
            if outcome is not None:
                return outcome
        outcomes = {self._read(part) for part in parts}
        if is_error:
            outcomes |= {self._read_error(part) for part in parts} | {Status.FAILED}
        return _worst(outcomes)

    def _read_command(self, part: Any, is_error: bool) -> Status | None:
        """A command that ended with an exit code has told us its outcome, whatever its output says."""
        code = None
        if isinstance(part, str):
            code = self._exit_code_in(part)
        elif isinstance(part, dict):
            fields = self._own_fields(part)
            if any(fields.get(name) is True for name in _TIMEOUT_FLAGS):
                return Status.UNKNOWN
            code = self._exit_code_of(fields)
        if code is None:
            return None
        return Status.FAILED if code or is_error else Status.SUCCEEDED

    def _exit_code_in(self, text: str) -> int | None:
        if text.startswith("```diff") or not exit_codes.may_have_code(text):
            return None
        text = self._without_echoes(text)
        code = exit_codes.reported_code(text)
        if code is not None:
            return code
        code = exit_codes.mentioned_code(text)
        if code is None or self._is_named(_RUNS_COMMANDS):
            return code
        # Another tool may give the code of something else, as in "Container stopped (exit code 137)".
        return None if wording.opens_with_effect(text, self.tool) else code

    def _exit_code_of(self, fields: JsonObject) -> int | None:
        if self._is_named({"stop", "kill"}) and not fields.keys() & _OUTPUTS:
            return None  # the code is that of what it stopped
        inner = [
            self._own_fields(value) for name, value in fields.items() if name in _ENVELOPES and type(value) is dict
        ]
        for place in (fields, *inner):
            names = [*_EXIT_CODES, "code", "rc", "status", "exit"] if place.keys() & _OUTPUTS else _EXIT_CODES
            for name in names:
                code = integer(place[name]) if name in place else None
                if code is not None and (name in _EXIT_CODES or not 200 <= code <= 204):
                    return code
        return None

    def _read(self, part: Any) -> Status:
        if isinstance(part, str):
            return self._read_text(part)
        if isinstance(part, dict):
            return self._read_object(part)
        if isinstance(part, list):
            return self._read_items(part)
        is_refusal = part is False and False not in self._given and not self._is_named(_EVALUATES)
        return Status.FAILED if is_refusal else Status.SUCCEEDED

    def _read_text(self, text: str) -> Status:
        own_text = self._without_echoes(text).strip()
        if any(re.match(pattern, own_text[:500], re.IGNORECASE) for pattern in self.error_patterns):
            return wording.read_error(own_text, self.tool)
        outcome = wording.read_text(own_text, self.tool)
        prefixed = _AFTER_PREFIX.fullmatch(own_text)  # Result: {"ok": false}
        if not prefixed or wording.opens_with_effect(prefixed[1], self.tool):
            return outcome
        return _worst([outcome, self._read_enclosed(parsed(prefixed[2]), depth=1)])

    def _read_items(self, items: list[Any], depth: int = 0) -> Status:
        """The results of a batch. A list of records, whose fields may say anything, is a success."""
        if any(text[:7].lower() == "select " for text in self._echoes):
            return Status.SUCCEEDED
        outcomes = set()
        for item in items[:_MOST_ITEMS]:
            if not isinstance(item, dict):
                return Status.SUCCEEDED
            fields = self._own_fields(item)
            is_bare_error = fields.keys() <= ERROR_FIELDS | _MESSAGES | {"code", "fields", "statuscode"}
            is_result = has_flag(fields) or (is_bare_error and depth == 0)  # in an envelope, it may be a row
            outcomes.add(self._read_object(item, depth) if is_result else Status.SUCCEEDED)
        return _together(outcomes)

    def _read_object(self, data: JsonObject, depth: int = 0) -> Status:
        fields = self._own_fields(data)
        if any(re.match(pattern, jsontext.dumps(data)[:500], re.IGNORECASE) for pattern in self.error_patterns):
            return self._read_error(data)
        if self._says_it_failed(data, fields) or self._has_error_shape(fields):
            return self._read_error(data)
        if is_record(data):
            return Status.SUCCEEDED  # a record's `message` or `data` is its own
        outcomes = [self._read_enclosed(value, depth + 1) for name, value in fields.items() if name in _ENVELOPES]
        if depth == 0 and not shows_success(fields):
            messages = [value for name, value in fields.items() if name in _MESSAGES and isinstance(value, str)]
            outcomes += map(self._read_text, messages)
        return _worst(outcomes)

    def _read_enclosed(self, value: Any, depth: int) -> Status:
        """What an envelope holds: the real result, or a record. An outer `success` only says that it arrived."""
        if depth > _DEEPEST_ENVELOPE:
            return Status.SUCCEEDED
        if isinstance(value, str):
            value = jsontext.embedded(value)
        if isinstance(value, list):
            return self._read_items(value, depth)
        if not isinstance(value, dict):
            return Status.SUCCEEDED
        fields = self._own_fields(value)
        if has_flag(fields):
            return self._read_object(value, depth)
        if is_record(value) or value.keys() & {"name", "title", "subject", "key"}:
            return Status.SUCCEEDED
        if len(fields) > 2 and not fields.keys() & (_MESSAGES | ERROR_FIELDS | {"success"}) and fields.keys() & _STATES:
            return Status.SUCCEEDED  # a record too: an error would give its reason
        if all(type(count) is int for count in fields.values()) and "warnings" in fields:
            return Status.SUCCEEDED  # what a checker found
        # GraphQL puts each mutation's result under the mutation's name.
        mutations = [inner for inner in fields.values() if is_mutation_result(inner)]
        if mutations and len(mutations) == len(fields):
            return _together({self._read_object(inner, depth) for inner in mutations[:_MOST_ITEMS]})
        return self._read_object(value, depth)

    def _says_it_failed(self, data: JsonObject, fields: JsonObject) -> bool:
        has_message = bool(fields.keys() & (_MESSAGES - {"result"}))
        for name, value in fields.items():
            if name in SUCCESS_FLAGS and (value is False or value == "false"):
                is_switch = name == "status" and self._is_named(_TURNS_OFF)
                if not is_switch:
                    return True
            if is_error_field(name) and is_error_value(value):
                is_history = name in ("failures", "failurecount", "errorcount") and self._is_changed_record(data)
                if not is_history:
                    return True
            is_error_kind = name in _KINDS and value == "error"
            if is_error_kind and not self._is_asked_for("error") and not self._is_stored_record(data):
                return True
            if name in _HTTP_STATUSES or (name == "code" and has_message):
                status = integer(value) or 0
                is_the_records = not has_message and self._is_stored_record(data)
                if 400 <= status < 600 and not self._is_asked_for(str(status)) and not is_the_records:
                    return True
            is_state = name in _STATES or (name == "code" and has_message)
            stem = bad_state(value) if is_state and isinstance(value, str) else None
            if stem:
                is_the_records = not has_message and self._is_changed_record(data)
                is_decision = stem in _DECISIONS and self._is_named(_DECIDES)
                if not self._is_asked_for(stem) and not is_the_records and not is_decision:
                    return True
            if value is False and self._is_own_effect(name):
                return True
        return False

    def _has_error_shape(self, fields: JsonObject) -> bool:
        """Errors that have no flag, and are known by their fields."""
        if "documentationurl" in fields and "message" in fields:
            return True  # GitHub
        detail = fields.get("detail")
        if isinstance(detail, list) and any(isinstance(item, dict) and "loc" in item for item in detail[:1]):
            return True  # FastAPI
        # An API's own error number, with a message and nothing else.
        code = fields.get("code")
        message = fields.get("msg") or fields.get("message")
        if not isinstance(code, int) or 0 <= code < 1000 or not isinstance(message, str) or fields.get("data"):
            return False
        is_bare = fields.keys() <= {"code", "msg", "message", "data", "requestid"}
        return is_bare and is_error_value(message) and not wording.opens_with_effect(message, self.tool)

    def _read_error(self, part: Any) -> Status:
        """For a part of a result that is known to be an error."""
        if isinstance(part, dict):
            fields = self._own_fields(part)
            if shows_effect(fields, self.tool) or any(
                integer(fields.get(n)) in (502, 504) for n in (*_HTTP_STATUSES, "code")
            ):
                return Status.UNKNOWN
            part = [value for name, value in fields.items() if name in ERROR_FIELDS | _MESSAGES | _STATES | {"code"}]
            if "traceback" in fields or any(plain_name(text).startswith("partial") for text in scalars(part)):
                return Status.UNKNOWN
        texts = [text for text in scalars(part) if not text.isdigit() or text in ("502", "504")][:50]
        texts = [self._without_echoes(text).strip() for text in texts]
        if len(texts) > 1:
            texts.append("\n".join(texts))  # the effect may be in one field and the error in another
        return _worst([Status.FAILED, *(wording.read_error(text, self.tool) for text in texts)])

    def _own_fields(self, data: JsonObject) -> JsonObject:
        """By their plain names, and without those that echo an argument."""
        return {
            plain_name(name): value
            for name, value in data.items()
            if name not in self.arguments or value != self.arguments[name]
        }

    def _is_named(self, verbs: Set[str]) -> bool:
        return not verbs.isdisjoint(words(self.tool))

    def _is_asked_for(self, stem: str) -> bool:
        short_arguments = (text for text in self._echoes if len(text) <= 40)
        return any(stem in plain_name(text) for text in (self.tool, *short_arguments))

    def _is_changed_record(self, data: JsonObject) -> bool:
        """The record that the call named, showing a value that the call gave it. Its status is then its own."""
        names_it = "id" in data and data["id"] in self._given
        changes = (name for name in self.arguments if not is_id_field(name))
        return names_it and any(data.get(name) == self.arguments[name] for name in changes)

    def _is_stored_record(self, data: JsonObject) -> bool:
        """A record that shows a value which the call stored in it. Its `type` or `status_code` is then its own."""
        if "id" not in data or verbs_of(self.tool).isdisjoint(_STORES_RECORDS):
            return False
        stored = {value for name, value in self.arguments.items() if isinstance(value, str) and not is_id_field(name)}
        return any(isinstance(value, str) and value in stored for value in data.values())

    def _is_own_effect(self, name: str) -> bool:
        """Whether a field says if this tool did its work, as `deleted` does for delete_task."""
        return name in own_effects(self.tool) and not self._is_named({"or", "toggle"}) and False not in self._given

    @cached_property
    def _given(self) -> list[Any]:
        return [leaf for leaf in jsontext.leaves(self.arguments) if leaf != 0 or leaf is False]

    @cached_property
    def _echoes(self) -> list[str]:
        """The arguments that a result may repeat, the longest first."""
        texts = {text.strip() for text in scalars(self.arguments)}
        return sorted(texts - {""}, key=len, reverse=True)[:_MOST_ECHOES]

    def _without_echoes(self, text: str) -> str:
        if text.strip() in self._echoes:
            return ""
        for echo in self._echoes:
            if len(echo) < 3 or echo not in text:
                continue
            if " " in echo or "\n" in echo:
                text = text.replace(echo, "X")
            elif not (echo.isalpha() and text.startswith(echo)):  # a level of "Error" must not hide "Error: 404"
                text = re.sub(rf"(?<!\w){re.escape(echo)}(?!\w)", "X", _shortened(text))
        return text


def _worst(outcomes: Iterable[Status]) -> Status:
    found = set(outcomes)
    return next((status for status in (Status.UNKNOWN, Status.FAILED) if status in found), Status.SUCCEEDED)


def _together(outcomes: Set[Status]) -> Status:
    """The outcome of a batch, which is unknown if only some of it worked."""
    return Status.UNKNOWN if len(outcomes) > 1 else _worst(outcomes)


def _shortened(text: str) -> str:
    """Without the middle of a long text, which is never read."""
    edge = wording.LONGEST_READ * 2
    return text if len(text) <= 2 * edge else text[:edge] + text[-edge:]
