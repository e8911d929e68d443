"""Whether a successful look-up returned a record, or only said that there is none. That is called a miss."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_id_field, words

REMARKS = frozenset("status statuscode state result message msg note info detail reason code outcome".split())
REQUEST_WORDS = frozenset(
    "query input request requested arguments args params filter filters q search searched term keyword pattern".split()
)
MISS = re.compile(
    r"not[ _-]?found|no[ _]such|no[ _](?:\w+ )?(?:match|result|record|found)|(?:not|n't) (?:exist|find)"
    r"|\b0 (?:match|result)|^(?:error|missing|unknown|invalid|404)\b",
    re.IGNORECASE,
)
PLAIN_MISS = re.compile(r"(?:not[ _-]?found|(?:not|n't) exist)\W*$|^no[ _]such|^(?:404|missing)$", re.IGNORECASE)

_FLAGS = frozenset({"found", "exists", "exist", "ok", "success", "valid", "matched"})
_OPPOSITE_FLAGS = frozenset({"error", "errors", "missing", "notfound", "iserror"})
_DOUBTFUL = REQUEST_WORDS | {"missing", "unknown", "invalid", "not", "failed"}  # as in missing_ids
_STATES = ("status", "state")
_PAGING = re.compile(
    r"(?:current|per|next|total|max)?(?:pages?|limit|offset|cursor)(?:size|number|token|info)?|pagination|paging"
    r"|has(?:more|next\w*)|maxresults|startat|(?:took|elapsed)\w*|(?:query|search|response)?timems|meta|sort\w*"
    r"|(?:generated|fetched|retrieved)at"
)
_ERROR_ENVELOPE = re.compile(
    r"error\w*|retry\w*|details|hint|help|suggestions?|type|title|timestamp|path|method|tool|jsonrpc|\w*url|stack\w*"
)
_ID_OF_THE_CALL = re.compile(r"(?:request|trace|correlation|error|call)id")
_STATE_OF_THE_CALL = re.compile(r"error|fail|failure|ok|success|denied|forbidden|unauthorized|[0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class Field:
    """What a field's name says about its value."""

    name: str
    """In lower case, with nothing between its words."""
    is_id: bool
    is_flag: bool
    is_remark: bool
    is_paging: bool
    is_doubtful: bool
    repeats_the_request: bool
    may_be_a_fact: bool


def field_named(key: str) -> Field:
    return _field_named(key[-60:])


@lru_cache(maxsize=4096)
def _field_named(key: str) -> Field:
    """Cached, since every record in a result has the same fields."""
    parts = words(key)
    name = "".join(parts)
    is_paging = bool(_PAGING.fullmatch(name))
    is_about_the_call = is_paging or name in REMARKS or name in _FLAGS or name in REQUEST_WORDS
    return Field(
        name=name,
        is_id=is_id_field(key),
        is_flag=name in _FLAGS or name.endswith(("found", "exists")),
        is_remark=name in REMARKS,
        is_paging=is_paging,
        is_doubtful=not _DOUBTFUL.isdisjoint(parts),
        repeats_the_request=name in _OPPOSITE_FLAGS or not REQUEST_WORDS.isdisjoint(parts[-1:]),
        may_be_a_fact=name in _STATES or not is_about_the_call,
    )


def says_not_found(data: Any) -> bool:
    if isinstance(data, str):
        return bool(MISS.search(data[:200]))
    if not isinstance(data, dict):
        return data in (None, [])
    if data.get("error") and owns_its_error(data):
        return False
    fields = _beside_ids(data)
    has_facts = any(value for field, value in fields if not field.is_remark)
    if any(_denies(field, value, has_facts) for field, value in fields):
        return True
    values = [value for _, value in fields]
    is_empty = not any(value or value is False for value in values)
    return not data or (is_empty and any(value in (None, [], {}) for value in values))


def _beside_ids(record: JsonObject) -> list[tuple[Field, Any]]:
    """Its fields, without those that even a miss would fill in from the request."""
    fields = [(field_named(key), value) for key, value in record.items()]
    return [(field, value) for field, value in fields if not field.is_id and field.name not in REQUEST_WORDS]


def _denies(field: Field, value: Any, has_facts: bool) -> bool:
    if field.name in _OPPOSITE_FLAGS:
        return bool(value)
    if field.is_flag:
        return value in (False, "false", "no")
    if not field.is_remark or not value:
        return False
    if isinstance(value, dict):
        return says_not_found(value)
    # Beside a record's own fields, a remark may be the record's too: a job whose status is "error".
    return isinstance(value, str | int) and bool((PLAIN_MISS if has_facts else MISS).search(str(value)[:200]))


def may_be_a_record(data: JsonObject) -> bool:
    return not says_not_found(data) and not _is_an_empty_page(data)


def _is_an_empty_page(data: JsonObject) -> bool:
    """As {"task_id": "T-77", "comments": [], "page": 1}, which a source may answer for any id."""
    if [] not in data.values():
        return False
    fields = [(field, value) for field, value in _beside_ids(data) if not field.is_paging]
    if any(field.name in ("found", "exists") for field, _ in fields):
        return False
    own = [(field, value) for field, value in fields if not field.is_flag and value not in ("ok", "success")]
    lists_nothing = any(value == [] and field.name not in ("errors", "warnings") for field, value in own)
    return lists_nothing and not any(value or value is False for _, value in own)


def owns_its_error(data: JsonObject) -> bool:
    """Whether its `error` belongs to a record, such as a job that failed, and not to the call."""
    has_id = any(
        value and field_named(key).is_id and not _ID_OF_THE_CALL.fullmatch(field_named(key).name)
        for key, value in data.items()
    )
    rest = [(field, value) for field, value in _beside_ids(data) if field.name != "error"]
    if not has_id or any(_denies(field, value, has_facts=True) for field, value in rest):
        return False
    states = [value for field, value in rest if field.name in _STATES and isinstance(value, str)]
    has_state = any(not _STATE_OF_THE_CALL.fullmatch(state) for state in states)
    has_facts = any(
        value and field.may_be_a_fact and not field.is_remark and not _ERROR_ENVELOPE.fullmatch(field.name)
        for field, value in rest
    )
    # "File not found" may be why a job failed, but it takes more of a record to believe so.
    if MISS.search(str(data.get("error"))[:200]):
        return has_state and has_facts
    return has_state or has_facts
