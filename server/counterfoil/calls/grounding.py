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
from counterfoil.paths import parse_path, values_at
from counterfoil.redaction import is_id_field, words
from counterfoil.values import data_of, plain, scalars, values_in

_SMALL_NUMBER = re.compile(r"-?[0-9]{1,3}(\.[0-9]+)?")
_LABELLED_ID = re.compile(r"\b(?:id|ID|\w{1,30}(?:_id|Id)) ?[:=] ?#?([0-9]{1,3})(?![\w-]|\.[0-9])")
_FLAGS = frozenset({"found", "exists", "exist", "ok", "success", "valid", "matched"})
_OPPOSITE_FLAGS = frozenset({"error", "errors", "missing", "notfound", "iserror"})
_REMARKS = frozenset({"status", "state", "result", "message", "detail", "reason", "code", "outcome"})
_ECHOES = frozenset({"query", "input", "request", "requested", "arguments", "args", "params", "filter", "filters"})
_DOUBTFUL = _ECHOES | {"missing", "unknown", "invalid", "not", "failed"}  # as in missing_ids
_MISS = re.compile(
    r"not[ _-]?found|no[ _]such|no[ _](?:\w+ )?(?:match|result|record|found)|(?:not|n't) (?:exist|find)"
    r"|^(?:error|missing|unknown|invalid|404)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Given:
    """What the user supplied: prose, and values."""

    text: str = ""
    values: tuple[str, ...] = ()

    @cached_property
    def _all(self) -> frozenset[str]:
        found = frozenset([*self.values, *values_in(self.text)])
        return found | {value.partition("@")[0] for value in found if "@" in value}  # an address gives its user name

    def __contains__(self, value: str) -> bool:
        if value in self._all:
            return True
        phrase = " " in value.strip() and value in self.text
        return phrase and bool(re.search(rf"(?<![\w./@-]){re.escape(value)}(?![\w/@-]|\.\w)", self.text))


def needed(policy: Policy, arguments: JsonObject) -> list[tuple[str, str]]:
    """Each path and value that must have been seen. What the policy itself supplies need not be."""
    supplied = set(scalars([policy.fixed, policy.defaults]))
    found = (
        (path, value) for path in policy.grounded for value in scalars(list(values_at(arguments, parse_path(path))))
    )
    return [(path, value) for path, value in found if value not in supplied]


def vouched(result: JsonObject, arguments: Iterable[JsonObject], grounds: str | None) -> set[str]:
    """The values that a successful result grounds. `arguments` are its own call's, which it may merely echo."""
    data = data_of(result)
    if grounds:
        return set(scalars(evaluate(grounds, data)))
    if isinstance(data, dict) and (data.get("error") or data.get("isError")):
        return set()
    echoes = {value.casefold() for text in scalars(list(arguments)) for value in values_in(text)}
    texts = [block.get("resource", block) for block in result.get("content", ())]
    parts = [data] if isinstance(data, dict | list) else []
    parts += [text for block in texts for key in ("text", "uri") if (text := block.get(key))]
    return {
        value
        for part in parts
        for value, as_id, trusted in _sightings(part, "", True)
        if (as_id or not _SMALL_NUMBER.fullmatch(value)) and ((as_id and trusted) or value.casefold() not in echoes)
    }


def says_not_found(data: Any) -> bool:
    if isinstance(data, str):
        return bool(_MISS.search(data[:200]))
    if not isinstance(data, dict):
        return data in (None, [])
    for key, value in data.items():
        name = "".join(words(key[:40]))
        if (
            (name in _FLAGS and value in (False, "false", "no"))
            or (name in _OPPOSITE_FLAGS and value)
            or (name in _REMARKS and isinstance(value, str | int) and says_not_found(str(value)))
        ):
            return True
    rest = [value for key, value in data.items() if not is_id_field(key) and key not in _ECHOES]
    return not data or (any(value in (None, [], {}) for value in rest) and not any(rest))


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
