"""Which values a result vouches for, and which an action needs vouched for."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterfoil import jsontext
from counterfoil.catalog.expressions import evaluate
from counterfoil.catalog.policy import Policy
from counterfoil.jsontext import JsonObject
from counterfoil.paths import ParameterPath, parse_path, values_at
from counterfoil.redaction import is_id_field, words
from counterfoil.values import data_of, plain, scalars, values_in

_SMALL_NUMBER = re.compile(r"-?[0-9]{1,3}(\.[0-9]+)?")
_LABELLED_ID = re.compile(r"\b(?:id|ID|\w{1,30}(?:_id|Id)) ?[:=] ?#?([0-9]{1,3})(?![\w-]|\.[0-9])")
_FLAGS = frozenset({"found", "exists", "exist", "ok", "success", "valid", "matched"})
_OPPOSITE_FLAGS = frozenset({"error", "errors", "missing", "notfound", "iserror"})
_REMARKS = frozenset("status statuscode state result message msg note info detail reason code outcome".split())
_ECHOES = frozenset({"query", "input", "request", "requested", "arguments", "args", "params", "filter", "filters"})
_DOUBTFUL = _ECHOES | {"missing", "unknown", "invalid", "not", "failed"}  # as in missing_ids
_MISS = re.compile(
    r"not[ _-]?found|no[ _]such|no[ _](?:\w+ )?(?:match|result|record|found)|(?:not|n't) (?:exist|find)"
    r"|^(?:error|missing|unknown|invalid|404)\b",
    re.IGNORECASE,
)
_PLAIN_MISS = re.compile(r"(?:not[ _-]?found|(?:not|n't) exist)\W*$|^no[ _]such|^(?:404|missing)$", re.IGNORECASE)


@dataclass(frozen=True)
class Given:
    """What the user supplied: prose, and values."""

    text: str = ""
    values: tuple[str, ...] = ()

    @cached_property
    def _all(self) -> frozenset[str]:
        found = frozenset([*self.values, *values_in(self.text)])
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
        supplied = set(_supplied(policy, steps))
        found += [(path, value) for value in _ids_at(arguments, steps) if value not in supplied]
    return found


def _ids_at(value: Any, path: ParameterPath) -> list[str]:
    """A boolean inside an object is a flag. One that stands for the id itself is 1 or 0 to many a source."""
    found = list(values_at(value, path))
    items = [item for each in found for item in (each if isinstance(each, list) else [each])]
    return [*scalars(found), *(plain(item) for item in items if isinstance(item, bool))]


def _supplied(policy: Policy, path: ParameterPath) -> Iterator[str]:
    for text, value in (*policy.fixed.items(), *policy.defaults.items()):
        where = parse_path(text)
        if where[: len(path)] == path[: len(where)]:
            yield from _ids_at(value, path[len(where) :])


def vouched(result: JsonObject, arguments: Iterable[JsonObject], grounds: str | None) -> set[str]:
    """The values that a successful result grounds. `arguments` are its own call's, which it may merely echo."""
    data = data_of(result)
    if grounds:
        return set(scalars(evaluate(grounds, data)))
    if isinstance(data, dict) and (data.get("error") or data.get("isError")):
        return set()
    sent = [*scalars(given := list(arguments)), *_keys_in(given)]
    echoes = {value.casefold() for text in sent for value in values_in(text)}
    texts = [block.get("resource", block) for block in result.get("content", ())]
    parts = [data] if isinstance(data, dict | list) else []
    parts += [text for block in texts for key in ("text", "uri") if (text := block.get(key))]
    return {
        value
        for part in parts
        for value, as_id, trusted in _sightings(part, "", True)
        if (as_id or not _SMALL_NUMBER.fullmatch(value)) and ((as_id and trusted) or value.casefold() not in echoes)
    }


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys_in(item)


def says_not_found(data: Any) -> bool:
    if isinstance(data, str):
        return bool(_MISS.search(data[:200]))
    if not isinstance(data, dict):
        return data in (None, [])
    named = [("".join(words(key[:40])), value) for key, value in data.items() if not is_id_field(key)]
    facts = [value for name, value in named if name not in _REMARKS | _ECHOES]
    for name, value in named:
        if name in _OPPOSITE_FLAGS:
            if value:
                return True
        elif (name in _FLAGS or name.endswith(("found", "exists"))) and value in (False, "false", "no"):
            return True
        if name in _REMARKS and value and isinstance(value, dict) and says_not_found(value):
            return True
        # Beside a record's own fields, a remark may be the record's too: a job whose status is "error".
        if name in _REMARKS and (_PLAIN_MISS if any(facts) else _MISS).search(_remark(value)):
            return True
    rest = [value for name, value in named if name not in _ECHOES]
    is_empty = not any(value or value is False for value in rest)
    return not data or (is_empty and any(value in (None, [], {}) for value in rest))


def _remark(value: Any) -> str:
    return str(value)[:200] if isinstance(value, str | int) else ""


def _sightings(value: Any, field: str, trusted: bool) -> Iterator[tuple[str, bool, bool]]:
    """Each value, whether it stands in an id-like field, and whether that field speaks of a real record."""
    if isinstance(value, str) and (inner := jsontext.embedded(value)) is not None:
        value = inner
    if isinstance(value, dict):
        trusted = trusted and not says_not_found(value)
        for key, item in value.items():
            if isinstance(item, dict) or any(map(str.isdigit, key)):  # records are often keyed by their ids
                yield plain(key), False, False
            yield from _sightings(item, key, trusted and key not in _ECHOES | _OPPOSITE_FLAGS)
    elif isinstance(value, list):
        for item in value:
            yield from _sightings(item, field, trusted)
    elif value is None or isinstance(value, bool):
        return
    elif is_id_field(field):
        yield plain(value), True, trusted and _DOUBTFUL.isdisjoint(words(field[:60]))
    else:
        yield from ((found, False, False) for found in values_in(plain(value)))
        yield from ((found, True, False) for found in _LABELLED_ID.findall(plain(value)))
