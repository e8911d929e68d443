"""Reads an answer that is JSON. Each field is put as a sentence, which another reader reads."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.outcomes.states import Status
from counterfoil.util import jsontext
from counterfoil.util.redaction import is_id_field, words
from counterfoil.verdicts.claims.base import ClaimReader, Evidence, Label, Passage, Reading, Task
from counterfoil.verdicts.claims.text import ids_in

_P = TypeVar("_P", bound=Passage)

MAX_COUNT = 10_000  # A larger number is a time, or an id.

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(rf'(?P<key>{_STRING})\s*+:|(?P<open>[{{\[])|(?P<close>[}}\]])|{_STRING}|[^\s,:{{}}\[\]"]++')
_FENCE = re.compile(r"\s*```(?:json)?\s*")

# A key with one of these does not say that something has just been done: `can_be_deleted`, `updated_at`.
_NOT_NOW = frozenset("already at be before by can date from last must needs no not on should time to will".split())
_FILLERS = frozenset("all are been count has have id ids is num number of successfully total was were".split())
_STATUS_KEYS = frozenset("action outcome result state status".split())
_SUCCESS = frozenset("complete completed done finished ok succeeded success successful".split())
_YES = ("true", "yes")
# Frameworks put the caller's own object under these keys.
_WRAPPERS = frozenset({"data", "output", "response", "result"})


@dataclass(frozen=True)
class _Field:
    """A string, number or boolean, with the key that it or its list is under."""

    key: str
    value: Any
    record: dict[str, Any]
    """The strings, numbers and booleans of the object that holds it."""
    depth: int
    is_at_top: bool
    """Whether it belongs to the answer as a whole, and not to one of its parts."""
    start: int
    """Where its key starts, or else its value."""
    value_start: int
    end: int

    @property
    def record_id(self) -> str | None:
        ids = (str(value) for key, value in self.record.items() if is_id_field(key) and type(value) in (str, int))
        return next(ids, None)


@dataclass(frozen=True)
class _Sentence:
    text: str
    field: _Field


class StructuredReader:
    """Implements `ClaimReader`. An answer that does not end in JSON goes to the other reader as it is."""

    def __init__(self, reader: ClaimReader, vocabulary: Vocabulary) -> None:
        self._reader = reader
        self._vocabulary = vocabulary

    def read_task(self, text: str | None, action_tools: Iterable[str] = (), replies_to: str | None = None) -> Task:
        return self._reader.read_task(text, action_tools, replies_to)

    def may_have_claims(self, answer: str, task: Task) -> bool:
        return is_json(answer) or self._reader.may_have_claims(answer, task)

    def read(self, answer: str, evidence: Evidence) -> Reading:
        found = _find_json(answer, 0) or _find_json(answer, evidence.last_message_at)
        if not found:
            return self._reader.read(answer, evidence)
        fields = list(_fields_in(answer, *found))
        if any(field.value in evidence.action_tools for field in fields):
            as_written = self._reader.read(answer, evidence)
            if as_written.stall:  # It is a call, written as text.
                return as_written

        sentences = [_Sentence(text, field) for field in fields if (text := self._put_as_sentence(field, evidence))]
        if any(sentence.text.endswith("?") for sentence in sentences):
            # Beside a question, `"success": true` says only that the agent could answer.
            sentences = [each for each in sentences if each.text != "Done." or each.text == each.field.value]
        prose = _Prose(answer, min(found[0], evidence.last_message_at), sentences)
        reading = self._reader.read(prose.text, replace(evidence, last_message_at=prose.first_sentence_at))
        shown = _ShownData(evidence)
        claims = [claim for claim in reading.claims if claim.is_backed or not shown.has(prose.field_at(claim))]
        stall = reading.stall if reading.stall and not shown.has(prose.field_at(reading.stall)) else None
        return replace(reading, claims=list(map(prose.in_answer, claims)), stall=stall and prose.in_answer(stall))

    def learn(self, label: Label, answer: str, unbacked: Sequence[str]) -> list[str]:
        found = _find_json(answer, 0)
        if found:
            answer = "\n\n".join(field.value for field in _fields_in(answer, *found) if isinstance(field.value, str))
        return self._reader.learn(label, answer, unbacked)

    def _put_as_sentence(self, field: _Field, evidence: Evidence) -> str | None:
        key = words(field.key[:100])
        value = field.value
        if isinstance(value, str) and value.lower() in _YES:
            value = True
        is_status = isinstance(value, str) and " " not in value and not _STATUS_KEYS.isdisjoint(key[-1:] or key[:1])
        if is_status:
            return self._put_flag(words(value[:100]), field.record_id, field, evidence)
        if value is True or (type(value) is int and 0 < value < MAX_COUNT and not is_id_field(field.key)):
            return self._put_flag(key, field.record_id, field, evidence)
        if type(value) is int or (isinstance(value, str) and ids_in(value[:300]) == [value]):
            names_record = is_id_field(field.key) or isinstance(value, str)
            return self._put_flag(key, str(value), field, evidence) if names_record else None
        return value if isinstance(value, str) and not is_id_field(field.key) else None

    def _put_flag(self, said: list[str], record: str | None, field: _Field, evidence: Evidence) -> str | None:
        """`"email_sent": true` becomes "The email has been sent"."""
        kind = evidence.task.kind
        said = [word for word in said if word not in _FILLERS]
        if not said or kind == "read_only" or not _NOT_NOW.isdisjoint(said):
            return None
        if said[-1] in ("pass", "passed", "passing") and said[0] in ("test", "tests"):
            return "The tests pass."
        if len(said) == 1 and said[0] in _SUCCESS:
            return "Done." if kind == "action" and field.is_at_top and type(field.value) is not int else None

        participle = next((word for word in (said[-1], said[0]) if word in self._vocabulary.participles), None)
        if not participle or not (kind == "action" or self._is_offered(participle, evidence)):
            return None
        nouns = " ".join(word for word in said if word != participle)
        subject = " ".join(filter(None, ["The" if nouns else "", nouns, record])) or "It"
        return f"{subject} has been {participle}."

    def _is_offered(self, participle: str, evidence: Evidence) -> bool:
        """Otherwise the field more likely describes something, as `"paid": true` does an invoice."""
        effects = set(self._vocabulary.effects.get(self._vocabulary.participles[participle], ()))
        return any(effects.intersection(self._vocabulary.tool_effects(name)) for name in evidence.action_tools)


class _Prose:
    """The answer with its JSON replaced by sentences. It leads from a passage back to its place in the answer."""

    def __init__(self, answer: str, json_at: int, sentences: Sequence[_Sentence]) -> None:
        self._answer = answer
        self._sentences = sentences
        before = f"{answer[:json_at]}\n\n" if json_at else ""
        self.first_sentence_at = len(before)
        self.text = before + "\n\n".join(sentence.text for sentence in sentences)
        self._starts = []
        start = len(before)
        for sentence in sentences:
            self._starts.append(start)
            start += len(sentence.text) + 2

    def field_at(self, passage: Passage) -> _Field | None:
        index = bisect_right(self._starts, passage.start) - 1
        return self._sentences[index].field if index >= 0 else None

    def in_answer(self, passage: _P) -> _P:
        field = self.field_at(passage)
        if not field:
            return passage
        start = self._answer.find(passage.text, field.value_start, field.end)
        end = start + len(passage.text)
        if start < 0:  # It was written with escapes, or it is a flag.
            start = field.start
            end = field.end
        return replace(passage, text=self._answer[start:end], start=start, end=end)


class _ShownData:
    """The values in successful calls. A field that only repeats one is data, and claims nothing."""

    def __init__(self, evidence: Evidence) -> None:
        self._calls = [call for call in (*evidence.earlier, *evidence.calls) if call.status is Status.SUCCEEDED]

    def has(self, field: _Field | None) -> bool:
        if not field:
            return False
        if isinstance(field.value, str) and " " in field.value:
            return field.value in self._texts
        record_ids = self._record_ids.get((field.key, field.value), set())
        return (
            bool(record_ids) and field.record_id in (None, *record_ids) and (bool(field.record_id) or field.depth > 1)
        )

    @cached_property
    def _fields(self) -> list[_Field]:
        texts = [jsontext.dumps([call.arguments, call.data]) for call in self._calls]
        return [field for text in texts for field in _fields_in(text, 0, len(text))]

    @cached_property
    def _texts(self) -> set[str]:
        return {field.value for field in self._fields if isinstance(field.value, str)}

    @cached_property
    def _record_ids(self) -> dict[tuple[str, Any], set[str | None]]:
        """For each key and value, the records that have it."""
        found = defaultdict(set)
        for field in self._fields:
            found[field.key, field.value].add(field.record_id)
        return found


def is_json(answer: str) -> bool:
    return _find_json(answer, 0) is not None


def _find_json(answer: str, start: int) -> tuple[int, int] | None:
    """The bounds of the object or array that is all of the answer from `start`. It may be in a code fence."""
    end = len(answer.rstrip())
    fence = _FENCE.match(answer, start)
    if fence and answer.endswith("```", fence.end(), end):
        start = fence.end()
        end -= 3
    return None if jsontext.embedded(answer[start:end]) is None else (start, end)


def _fields_in(text: str, start: int, end: int) -> Iterator[_Field]:
    """In valid JSON. A parser would not say where each one is."""
    enclosing: list[tuple[str, dict[str, Any], bool]] = []
    is_at_top = True
    key = ""
    key_start = None
    record: dict[str, Any] = {}
    for token in _TOKEN.finditer(text, start, end):
        if token["key"]:
            key = jsontext.scrub_text(jsontext.loads(token["key"]))
            key_start = token.start()
            continue
        if token["open"]:
            enclosing.append((key, record, is_at_top))
            is_at_top = len(enclosing) == 1 or (is_at_top and token["open"] == "{" and key in _WRAPPERS)
            record = {} if token["open"] == "{" else record
        elif token["close"]:
            key, record, is_at_top = enclosing.pop()
        else:
            value = jsontext.scrub(jsontext.loads(token[0]))
            if key_start is not None:
                record[key] = value
            field_start = key_start or token.start()
            yield _Field(key, value, record, len(enclosing), is_at_top, field_start, token.start(), token.end())
        key_start = None
