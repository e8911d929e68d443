"""Says what a file is, from its start, when it is not the kind of evidence that a command asked for."""

import json
import re

from counterfoil.receipts.verify import CHECKPOINT_TYPE, RECEIPT_TYPE, TYPE_NAMES, VERDICT_TYPE, type_of

START_BYTES = 256 * 1024

_BY_FIRST_BYTES = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PK\x03\x04": "a ZIP archive. Unpack it first",
    b"SQLite format 3": "a database. `counterfoil audit verify --home` checks the ledger in a home",
    b"\xff\xfe": "saved as UTF-16. Save it as UTF-8",
    b"\xfe\xff": "saved as UTF-16. Save it as UTF-8",
}
_CHECKPOINT_ADVICE = "Check it with `counterfoil audit verify --checkpoint`"
_ADVICE_BY_TYPE = {
    RECEIPT_TYPE: "Check it with `counterfoil verify`",
    VERDICT_TYPE: "Check it with `counterfoil.verify_verdict` in Python",
    CHECKPOINT_TYPE: _CHECKPOINT_ADVICE,
}
# The first row whose names all appear as keys is taken.
_BY_KEYS = [
    ({"bundle", "line", "sha256"}, "an audit bundle. Check it with `counterfoil audit verify --bundle`"),
    ({"storage", "signing"}, "a gateway's private keys. Keep it secret: a check needs only the public keys"),
    ({"keys", "kty"}, "a set of public keys. Give it as --jwks"),
    ({"checkpoint", "head"}, f"a checkpoint of the ledger. {_CHECKPOINT_ADVICE}"),
    ({"counterfoil/receipt"}, "a tool's result. Its receipt is the value of `counterfoil/receipt`"),
    ({"messages"}, "a conversation, or an export of runs. Check it with `counterfoil check`"),
    ({"answer", "calls"}, "an export of runs. Check it with `counterfoil check`"),
    (
        {"id", "started_at", "tool"},
        "a trace, or an export of traces, which is not signed as a whole. Each action in it has its own `receipt`, "
        "and `counterfoil audit export` writes a file that can be verified",
    ),
]
_QUOTED_NAME = re.compile(r'"([\w/]+)"\s*:')


def describe(start: bytes) -> str | None:
    """The words that follow "It is", if the file is of a known kind. The start may end in the middle of a value."""
    for first_bytes, description in _BY_FIRST_BYTES.items():
        if start.startswith(first_bytes):
            return description
    text = start.decode("utf-8-sig", "replace").strip()
    if not text:
        return "empty"

    token_type = type_of(text.strip('"'))
    if token_type in _ADVICE_BY_TYPE:
        return f"{TYPE_NAMES[token_type]}. {_ADVICE_BY_TYPE[token_type]}"

    names = _names_in(text)
    for needed, description in _BY_KEYS:
        if needed <= names:
            return description
    return None


def _names_in(text: str) -> set[str]:
    """The keys of the first JSON value, or the headings of a CSV file."""
    if not text.startswith(("{", "[")):
        return {heading.strip('"\r') for heading in text.partition("\n")[0].split(",")}
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return set(_QUOTED_NAME.findall(text))
    if isinstance(first, dict) and "started_at" in first:  # A trace's arguments may have any names at all.
        return set(first)
    return set(_QUOTED_NAME.findall(text[:end]))
