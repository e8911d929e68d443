"""Which values a result shows to an agent, and which values of an action must have been shown."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterfoil.catalog.policy import Policy
from counterfoil.catalog.vocabulary import singular
from counterfoil.grounding import echoes, files, ids, not_found, tables, targets
from counterfoil.grounding.ids import uuid_spellings, values_in, visible
from counterfoil.outcomes.wrappers import python_literal
from counterfoil.util import jsontext
from counterfoil.util.expressions import evaluate
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import ParameterPath, parse_path, values_at
from counterfoil.util.values import data_of, plain, scalars

_SMALL_NUMBER = re.compile(r"-?[0-9]{1,3}(\.[0-9]+)?")
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.-]+")
_ONE_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,30}")  # too short for a UUID
_PROSE_FIELDS = ("", "result", "content", "text", "message", "output")
_WRAPPERS = ("N", "S", "value")  # {"id": {"N": "41"}}, as DynamoDB writes it


@dataclass(frozen=True)
class Given:
    """What the user supplied: prose, and values."""

    text: str = ""
    values: tuple[str, ...] = ()

    @cached_property
    def _all(self) -> frozenset[str]:
        found = frozenset([*self.values, *values_in(self.text), *ids.ids_in(self.text)])
        return found | {value.partition("@")[0] for value in found if "@" in value}  # an address gives its user name

    def __contains__(self, value: object) -> bool:
        if value in self._all or not isinstance(value, str):
            return value in self._all
        phrase = " " in value.strip() and value in self.text
        return phrase and bool(re.search(rf"(?<![\w./@-]){re.escape(value)}(?![\w/@-]|\.\w)", self.text))


def needed(policy: Policy, arguments: JsonObject) -> list[tuple[str, str]]:
    """Each path and value that must have been seen. What the policy itself supplies need not be."""
    found = []
    for path in policy.grounded:
        steps = parse_path(path)
        own = set(supplied(policy, steps))
        found += [(path, value) for value in _ids_at(arguments, steps) if value not in own]
    return found


def _ids_at(value: Any, path: ParameterPath) -> list[str]:
    """A boolean inside an object is a flag. One that stands for the id itself is 1 or 0 to many a source."""
    found = list(values_at(value, path))
    items = [item for each in found for item in (each if isinstance(each, list) else [each])]
    return [*scalars(found), *(plain(item) for item in items if isinstance(item, bool))]


def supplied(policy: Policy, path: ParameterPath) -> Iterator[str]:
    for text, value in (*policy.fixed.items(), *policy.defaults.items()):
        where = parse_path(text)
        if where[: len(path)] == path[: len(where)]:
            yield from _ids_at(value, path[len(where) :])


def shown_by_call(
    tool: str, arguments: list[JsonObject], result: JsonObject, grounds: str | None, *, has_effect: bool
) -> set[str]:
    """The values that a successful call grounds: those in its result, new records' ids, and files' paths.

    `arguments` are the call's own, in each form that they took. The last is what the source got.
    """
    created = targets.created_ids(tool, arguments[-1]) if has_effect else []
    paths = [] if grounds else files.paths_shown(tool, arguments[-1], result)
    return shown_by_result(result, arguments, grounds).union(created, paths)


def shown_by_result(result: JsonObject, arguments: Iterable[JsonObject], grounds: str | None) -> set[str]:
    """The values that a successful result grounds. `arguments` are its own call's, which it may merely echo."""
    data = data_of(result)
    if grounds:
        return set(scalars(evaluate(grounds, data)))
    reader = _Reader(echoes.of(arguments))
    if isinstance(data, dict) and (data.get("error") or data.get("isError")):
        # A failed job is still a record. What its error mentions is not.
        return set(reader.read(data | {"error": None}, "", True)) if not_found.owns_its_error(data) else set()
    blocks = [block.get("resource", block) for block in result.get("content", ())]
    texts = [block[key] for block in blocks for key in ("text", "uri") if block.get(key)]
    found = set(reader.read(data, "", True)) if isinstance(data, dict | list) else set()
    for text in texts:
        if isinstance(data, dict | list) and jsontext.embedded(text) == data:
            continue
        is_bare_number = text.strip().isdigit() and text.strip() not in reader.echoes  # a new record's id
        found.update([text.strip()] if is_bare_number else reader.read(text, "", True))
    return found


def may_hold(data: Any, values: Iterable[str]) -> bool:
    """False only if none of the values is anywhere in it, which is far cheaper to tell than what it shows."""
    text = json.dumps(data).replace("-", "").lower()
    return any(not _NEVER_ESCAPED.fullmatch(value) or value.replace("-", "").lower() in text for value in values)


@dataclass(frozen=True)
class _Reader:
    """A small number counts only as an id, and an echo only as the id or the name of a real record."""

    echoes: frozenset[str]

    def read(self, value: Any, field: str, is_real: bool) -> Iterable[str]:
        """`is_real` is false within anything that says a record was not found, or that repeats the request."""
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            value = jsontext.embedded(value) or python_literal(value.strip()) or value
        if isinstance(value, dict):
            return self._read_record(value, field, is_real and not_found.may_be_a_record(value))
        if isinstance(value, list):
            return self._read_list(value, field, is_real)
        if value is None or isinstance(value, bool):
            return ()
        return self._read_scalar(plain(value), field, is_real)

    def _read_scalar(self, text: str, field: str, is_real: bool) -> Iterable[str]:
        kind = not_found.field_named(field)
        is_small = bool(_SMALL_NUMBER.fullmatch(text))
        if kind.is_id or (is_small and ids.holds_ids(field)):
            if self._is_echo(text) and (kind.is_doubtful or not is_real):
                return ()
            within = self._read_text(text, is_real=False) if " " in text or "/" in text else ()
            return (text, text.lstrip("#"), *uuid_spellings(text), *within)
        if is_small or _ONE_WORD.fullmatch(text):  # most values, which need no closer reading
            return () if is_small or self._is_echo(text) else (text,)
        return self._read_text(text, is_real and field in _PROSE_FIELDS)

    def _read_record(self, record: JsonObject, field: str, is_real: bool) -> Iterator[str]:
        columns = record.get("columns") or record.get("fields") or record.get("headers")
        names = []
        for key, item in record.items():
            if (isinstance(item, dict) or not key.isalpha()) and self._is_keyed_by_id(key, item, is_real):
                yield plain(key)
            kind = not_found.field_named(key)
            is_own = is_real and not kind.repeats_the_request
            if is_own and isinstance(item, str) and self._is_echo(item) and not (kind.is_remark or kind.is_doubtful):
                names.append(item)
            if isinstance(item, list):
                item = tables.with_named_cells(item, columns)
            is_wrapped = len(record) == 1 and key in _WRAPPERS and ids.holds_ids(field)
            yield from self.read(item, field if is_wrapped else key, is_own)
        # As when a search for Carol returns her.
        if names and self._has_facts(record):
            yield from (plain(name) for name in names if not _SMALL_NUMBER.fullmatch(name))

    def _is_keyed_by_id(self, key: str, item: Any, is_real: bool) -> bool:
        """Records are often keyed by their ids."""
        if _SMALL_NUMBER.fullmatch(key):
            may_be_an_id = key.isdigit() and isinstance(item, dict | str)
        else:
            may_be_an_id = isinstance(item, dict) or any(map(str.isdigit, key))
        if not may_be_an_id or not self._is_echo(key):
            return may_be_an_id
        return is_real and isinstance(item, dict) and self._has_facts(item) and not_found.may_be_a_record(item)

    def _has_facts(self, record: JsonObject) -> bool:
        """Whether it says anything beyond the request."""
        own = [value for key, value in record.items() if not_found.field_named(key).may_be_a_fact]
        return any(leaf and not self._is_echo(plain(leaf)) for leaf in jsontext.leaves(own))

    def _read_list(self, items: list[Any], field: str, is_real: bool) -> Iterator[str]:
        # {"tasks": [41, 42]} lists ids, and {"names": ["Carol"]} records, unless the call passed that very field.
        lists_records = is_real and not self._is_echo(field) and not not_found.field_named(field).is_doubtful
        lists_ids = not field or singular(field.lower()) in ids.RECORD_NOUNS
        for item in tables.with_named_cells(items):
            is_name = isinstance(item, str) and self._is_echo(item) and not _SMALL_NUMBER.fullmatch(item)
            if lists_records and (is_name or (lists_ids and type(item) is int)):
                yield plain(item)
            yield from self.read(item, field, is_real)

    def _read_text(self, text: str, is_real: bool) -> Iterator[str]:
        values = {value for value in set(values_in(text)) if not _SMALL_NUMBER.fullmatch(value)}
        text = visible(text)
        values -= ids.counts_in(text)
        values.update(ids.small_ids_in(text), ids.listed_names_in(text))
        echoed = {value for value in values if value.casefold() in self.echoes}
        yield from values - echoed
        if is_real and echoed:
            named = echoes.records_named_in(text, self.echoes)
            yield from (name for name in named if name in echoed or not _SMALL_NUMBER.fullmatch(name))
        if "\n" in text or "</t" in text.lower():
            for record in tables.records_in(text):
                yield from self._read_row(record, values, is_real, has_echoes=bool(echoed))

    def _read_row(self, row: JsonObject, known: set[str], is_real: bool, *, has_echoes: bool) -> Iterable[str]:
        """Most rows hold only single words, which the text as a whole has given already."""
        is_known = all(cell in known and _ONE_WORD.fullmatch(cell) for cell in row.values())
        if is_known and not (has_echoes and any(map(self._is_echo, row.values()))):
            return ()
        return self.read(row, "", is_real)

    def _is_echo(self, value: str) -> bool:
        return value.casefold() in self.echoes
