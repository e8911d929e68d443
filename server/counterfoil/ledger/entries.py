"""The format of ledger entries: what their digests cover, and the tags that show who wrote them.

A tag is an HMAC under a key that the database does not hold. All of this is stored, so none of it may change.
"""

import re
from datetime import UTC, datetime
from typing import Any

from counterfoil.errors import Problem
from counterfoil.receipts.digest import digest
from counterfoil.receipts.keys import Keys
from counterfoil.util.jsontext import JsonObject

EMPTY_HEAD = "0" * 64
COVERED_COLUMNS = {
    "call": tuple(
        "id client subject run tool source action effect policy status code message confirmed idempotency_key "
        "arguments_sha256 receipt steps started_at ended_at duration_ms node parent fingerprint".split()
    ),
    "decision": tuple("id call stage kind actor time note outcome receipt".split()),
    "change": tuple("id time actor operation target before after".split()),
}
"""For each kind of record."""
TIME_COLUMNS = {"call": "ended_at", "decision": "time", "change": "time"}
"""When each kind of record entered the ledger."""
BODY_COLUMNS = ("call", "arguments", "source_arguments", "result", "preview")

_EXPIRED_MESSAGE = re.compile(r"This message has expired\. Its digest was ([0-9a-f]{64})\.")


class Tampered(Problem):
    """`code` is `edited`, `deleted`, `inserted`, `reordered`, `truncated`, `bad_checkpoint` or `bad_signature`."""

    def __init__(self, code: str, record: str | None, message: str) -> None:
        super().__init__(code, message)
        self.record = record


def record_digest(kind: str, row: JsonObject) -> str:
    """A call's digest covers the digest of its message and not the text, so that the text can expire."""
    if kind == "call" and row["message"]:
        row = row | {"message": {"digest": _message_digest(row)}}
    return _digest_columns(row, COVERED_COLUMNS[kind])


def accepted_digests(kind: str, row: JsonObject) -> list[str]:
    """The digests that a genuine entry for this record may hold."""
    accepted = [record_digest(kind, row)]
    if kind == "call" and row["message"]:  # Entries from before migration 0006 cover the message's text.
        accepted.append(_digest_columns(row, COVERED_COLUMNS[kind]))
    return accepted


def covered_values(kind: str, row: JsonObject) -> JsonObject:
    """A record as plain JSON, which has the same digest."""
    return {name: _normalized(row[name]) for name in COVERED_COLUMNS[kind]}


def body_digest(body: JsonObject) -> str:
    return _digest_columns(body, BODY_COLUMNS)


def expired_message(call: JsonObject) -> str:
    """What replaces a call's message when it expires. The call's digest stays the same."""
    return f"This message has expired. Its digest was {_message_digest(call)}."


def has_expired(message: str | None) -> bool:
    return bool(_EXPIRED_MESSAGE.fullmatch(message or ""))


def entry_tag(keys: Keys, entry: JsonObject) -> str:
    """Shows that the gateway wrote the entry."""
    return keys.tag(["entry", *_content(entry)])


def position_tag(keys: Keys, entry: JsonObject) -> str:
    """Shows that the gateway sealed the entry at this position."""
    return keys.tag(["position", entry["position"], *_content(entry)])


def next_head(head: str, entry: JsonObject) -> str:
    """The head of the hash chain, once it holds this entry too."""
    return digest([head, entry["position"], *_content(entry)])


def _content(entry: JsonObject) -> list[str | None]:
    values = (entry["kind"], entry["record"], entry["digest"], entry["body_digest"])
    return [None if value is None else str(value) for value in values]


def _message_digest(call: JsonObject) -> str:
    expired = _EXPIRED_MESSAGE.fullmatch(str(call["message"]))
    if expired:
        return expired[1]
    return digest([call["id"], _normalized(call["message"])])


def _digest_columns(row: JsonObject, columns: tuple[str, ...]) -> str:
    return digest({name: _normalized(row[name]) for name in columns})


def _normalized(value: Any) -> Any:
    """Equal before a value is stored and after it is read back, from either database."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")  # PostgreSQL stores no NUL.
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(timespec="microseconds")
    return value
