"""Checks an audit bundle with nothing but the public keys, a line at a time, and reports what it holds.

1. Each line must match its checksum, and be the next of this bundle. That names a fault in the file's lines.
2. Each record must match its entry, its receipt and the period, and the entries must lead to each checkpoint.
3. The last line must sign all the others. That also stops someone who has worked the checksums out again.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

from counterfoil.errors import Problem
from counterfoil.ledger import bundle, entries
from counterfoil.ledger.entries import Tampered
from counterfoil.receipts.verify import (
    BUNDLE_TYPE,
    CHECKPOINT_TYPE,
    RECEIPT_TYPE,
    KeyRevoked,
    ReceiptError,
    jwks_at,
    signature_id,
    signer_of,
    verified_claims,
)
from counterfoil.util.jsontext import JsonObject


@dataclass
class Report:
    since: str = ""
    until: str = ""
    signed_by: str | None = None
    start: JsonObject = field(default_factory=dict)
    """The chain's size and head before the first record. The period before this one ends there."""
    end: JsonObject = field(default_factory=dict)
    calls: Counter[tuple[str, str, str, str | None, str | None]] = field(default_factory=Counter)
    """By tool, client, status, settled outcome and approver."""
    decisions: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By kind and actor."""
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By operation and actor."""
    open_calls: int = 0
    expired_arguments: int = 0
    revoked_receipts: int = 0
    """Signed with a revoked key, and not under its checkpoint."""
    receipt_position: int | None = None
    """Of the receipt that was asked for, if the bundle has it."""


def check_bundle(
    texts: Iterable[str], jwks: JsonObject, *, checkpoint: str | None = None, receipt: str | None = None
) -> Report:
    """Raises Tampered for the first fault. `checkpoint` is one that the auditor kept, and `receipt` one to look for."""
    checker = _Checker(jwks, checkpoint, receipt)
    for number, line in _in_order(_parsed(texts)):
        try:
            checker.take(number, line)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise Tampered("edited", None, f"Line {number} was edited: a field is missing or wrong.") from None
    return checker.finish()


def is_bundle_line(text: str) -> bool:
    """Even one that is damaged or cut short."""
    line = _parse(text)
    if line is None:
        return text.lstrip().startswith('{"type":"header","bundle"')
    return line.get("format") == bundle.FORMAT or {"bundle", "line", "sha256"} <= line.keys()


# Step 1: the lines


@dataclass(frozen=True)
class _Line:
    number: int
    """In the file, which may have blank lines."""
    value: JsonObject | None

    @property
    def is_whole(self) -> bool:
        if self.value is None or type(self.value.get("line")) is not int:
            return False
        try:
            return bool(self.value.get("sha256") == bundle.checksum(self.value))
        except RecursionError:
            return False

    def get(self, name: str) -> Any:
        return (self.value or {}).get(name)


def _parsed(texts: Iterable[str]) -> Iterator[_Line]:
    for number, text in enumerate(texts, start=1):
        if text.strip():
            yield _Line(number, _parse(text))


def _parse(text: str) -> JsonObject | None:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeated_keys, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _finite(text: str) -> float:
    """NaN and infinity have the digest of null, so they could replace one unnoticed."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    """With a key twice, a person could read one value while the other is checked."""
    value = dict(pairs)
    if len(value) != len(pairs):
        raise ValueError("a key is repeated")
    return value


def _in_order(lines: Iterator[_Line]) -> Iterator[tuple[int, JsonObject]]:
    """Each line's number in the file, and its value, for as long as they are the bundle's own, up to its end."""
    bundle_id = None
    expected = 1
    for line in lines:
        if line.value is None or not line.is_whole:
            _name_damaged(line, expected, next(lines, None))
        bundle_id = bundle_id or line.get("bundle")
        if line.get("bundle") != bundle_id:
            _name_foreign(line, expected, next(lines, None))
        if line.get("line") != expected:
            _name_misplaced(line, expected, lines)
        yield line.number, line.value
        if line.get("type") == "end":
            for extra in islice(lines, 1):
                raise Tampered("inserted", None, f"Line {extra.number} was added after the end of the bundle.")
            return
        expected += 1
    raise Tampered("truncated", None, f"The bundle is cut off after {expected - 1} lines: its signature is missing.")


def _name_damaged(line: _Line, expected: int, following: _Line | None) -> NoReturn:
    if following and following.is_whole and following.get("line") == expected:
        raise Tampered("inserted", None, f"Line {line.number} was added: it is not one of the bundle's.")
    if line.get("type") == "error" and following is None:
        message = "The bundle is cut off: its export failed, and was never signed. Its last line gives a reason."
        raise Tampered("truncated", None, message)
    if line.value is None and following is None:
        raise Tampered("truncated", None, f"The bundle is cut off in line {line.number}, or that line was edited.")
    if line.value is None and expected == 1:
        raise Tampered("truncated", None, "The start of the bundle is cut off, or its first line was edited.")
    if line.get("type") == "header":
        raise Tampered("edited", None, f"Line {line.number}, the header that names the period, was edited.")
    record_id = _record_id(line)
    about = f", which holds {record_id}," if record_id else ""
    raise Tampered("edited", record_id, f"Line {line.number}{about} was edited.")


def _name_foreign(line: _Line, expected: int, following: _Line | None) -> NoReturn:
    is_first_line_foreign = expected == 2 and following is not None and following.get("bundle") == line.get("bundle")
    if is_first_line_foreign:
        raise Tampered("inserted", None, "The header was added from another bundle than the lines that follow it.")
    raise Tampered("inserted", _record_id(line), f"Line {line.number} was added from another bundle.")


def _name_misplaced(line: _Line, expected: int, rest: Iterator[_Line]) -> NoReturn:
    found = line.get("line")
    if found < expected:
        raise Tampered("inserted", _record_id(line), f"Line {line.number} was added: it repeats line {found}.")
    bundle_id = line.get("bundle")
    has_expected = False
    for later in rest:
        if later.get("bundle") != bundle_id:
            if expected == 1:
                raise Tampered("inserted", _record_id(line), f"Line {line.number} was added from another bundle.")
            continue
        if later.get("line") == found:
            raise Tampered(
                "inserted", _record_id(line), f"Line {line.number} was added: it repeats line {later.number}."
            )
        has_expected = has_expected or later.get("line") == expected
    if has_expected:
        message = f"The lines were reordered: line {line.number} was written as line {found}."
        raise Tampered("reordered", _record_id(line), message)
    missing = f"Line {expected} was" if found == expected + 1 else f"Lines {expected} to {found - 1} were"
    if expected == 1:
        raise Tampered("truncated", None, f"The start of the bundle is cut off. {missing} dropped.")
    raise Tampered("deleted", None, f"{missing} dropped.")


def _record_id(line: _Line) -> str | None:
    entry = line.get("entry")
    record_id = entry.get("record") if isinstance(entry, dict) else None
    return record_id[:60] if isinstance(record_id, str) else None


# Steps 2 and 3: what the lines say


class _Checker:
    def __init__(self, jwks: JsonObject, checkpoint: str | None, receipt: str | None) -> None:
        self._jwks = jwks
        self._wanted_receipt = signature_id(receipt) if receipt else None
        self._report = Report()
        self._size = 0
        self._head = entries.EMPTY_HEAD
        self._lines_digest = bundle.NO_LINES
        self._known_heads = [(each["size"], each["head"], "a revoked key's") for each in jwks.get("revoked", ())]
        self._kept_size = None
        if checkpoint is not None:
            self._kept_size, head = _read_kept(checkpoint, jwks)
            self._known_heads.append((self._kept_size, head, "your"))

    def take(self, number: int, line: JsonObject) -> None:
        line_type = line["type"]
        if (line_type == "header") != (line["line"] == 1):
            raise Tampered("edited", None, f"Line {number} was edited: a bundle has one header, as its first line.")
        if line_type == "header":
            self._take_header(line)
        elif line_type == "checkpoint":
            self._take_checkpoint(number, line["signed"])
        elif line_type == "open":
            self._report.open_calls += 1
        elif line_type == "end":
            self._take_end(number, line)
        else:
            self._take_entry(number, line)
        self._lines_digest = bundle.with_line(self._lines_digest, line)

    def finish(self) -> Report:
        first = self._report.start["size"]
        if self._kept_size is not None and not first <= self._kept_size <= self._size:
            sizes = f"It is at record {self._kept_size}, and the bundle runs from {first} to {self._size}."
            raise Problem("invalid_option", f"The bundle is intact, but your checkpoint lies outside it. {sizes}")
        return self._report

    def _take_header(self, line: JsonObject) -> None:
        if line["version"] != bundle.VERSION:
            raise Problem(
                "wrong_file", f"This bundle is not in format {bundle.VERSION}. Check it with a newer release."
            )
        self._report.since = line["since"]
        self._report.until = line["until"]
        self._report.start = line["start"]
        self._since = datetime.fromisoformat(line["since"])
        self._until = datetime.fromisoformat(line["until"])
        self._move_to(line["start"]["size"], line["start"]["head"])

    def _move_to(self, size: int, head: str) -> None:
        self._size = size
        self._head = head
        for known_size, known_head, whose in self._known_heads:
            if known_size == size and known_head != head:
                raise Tampered(
                    "edited", None, f"The first {size} records are not those that {whose} checkpoint signed."
                )

    def _take_entry(self, number: int, line: JsonObject) -> None:
        entry = line["entry"]
        if entry["position"] <= self._size:
            raise Tampered("inserted", None, f"Line {number} was added: the chain already has its record.")
        if entry["position"] != self._size + 1:
            raise Tampered("deleted", None, f"Record {self._size + 1} was dropped or moved, before line {number}.")
        self._move_to(entry["position"], entries.next_head(self._head, entry))
        if line["type"] == "link":
            return

        kind = entry["kind"]
        record = line["record"]
        is_same_record = line["type"] == kind and record["id"] == entry["record"]
        if not is_same_record or entry["digest"] not in entries.accepted_digests(kind, record):
            raise Tampered("edited", entry["record"], f"Line {number} was edited: its record differs from its digest.")
        if not self._since <= datetime.fromisoformat(record[entries.TIME_COLUMNS[kind]]) < self._until:
            raise Tampered("edited", record["id"], f"The header's period was edited: line {number} lies outside it.")

        if kind == "call":
            self._take_call(number, line)
        elif kind == "decision":
            self._check_receipt(number, record, jti=record["call"], outcome=record["outcome"])
            self._report.decisions[record["kind"], record["actor"]] += 1
        else:
            self._report.changes[record["operation"], record["actor"]] += 1

    def _take_call(self, number: int, line: JsonObject) -> None:
        call = line["record"]
        approver = line["approved_by"]
        self._check_receipt(
            number, call, jti=call["id"], tool=call["tool"], outcome=call["status"], approved_by=approver
        )
        self._report.calls[call["tool"], call["client"], call["status"], line["settled"], approver] += 1
        if line["arguments"] is None:
            self._report.expired_arguments += 1

    def _check_receipt(self, number: int, record: JsonObject, **expected: Any) -> None:
        receipt = record["receipt"]
        if not receipt:
            return
        if signature_id(receipt) == self._wanted_receipt:
            self._report.receipt_position = self._size
        try:
            claims = verified_claims(receipt, jwks_at(self._jwks, self._size), RECEIPT_TYPE)
        except KeyRevoked:
            self._report.revoked_receipts += 1
            return
        except ReceiptError as error:
            message = f"The receipt in line {number} does not verify. {error}"
            raise Tampered("bad_signature", record["id"], message) from None
        for name, value in expected.items():
            if claims.get(name, value) != value:  # Receipts from version 0.1.0 do not name the approver.
                raise Tampered("edited", record["id"], f"Line {number} was edited: its receipt has another {name}.")

    def _take_checkpoint(self, number: int, signed: str) -> None:
        """One by a revoked key adds nothing, but does no harm: the last line signs the same chain."""
        try:
            claims = verified_claims(signed, jwks_at(self._jwks, 0), CHECKPOINT_TYPE)
        except ReceiptError as error:
            raise Tampered("bad_signature", None, f"The checkpoint in line {number} does not verify. {error}") from None
        if (claims["size"], claims["head"]) != (self._size, self._head):
            raise Tampered(
                "edited", None, f"The records before line {number} were edited: its checkpoint signs others."
            )

    def _take_end(self, number: int, line: JsonObject) -> None:
        report = self._report
        try:
            claims = verified_claims(line["signed"], self._jwks, BUNDLE_TYPE)
        except KeyRevoked as error:
            raise Tampered("bad_signature", None, f"The bundle no longer verifies. {error} Export it again.") from None
        except ReceiptError as error:
            raise Tampered("bad_signature", None, f"The bundle's signature does not verify. {error}") from None
        if line.keys() != {"type", "bundle", "line", "signed", "sha256"}:
            raise Tampered("edited", None, f"Line {number} was edited: it has a field that is not signed.")
        if claims["jti"] != line["bundle"]:
            raise Tampered("inserted", None, f"Line {number} was added: it signs another bundle.")
        if (claims["since"], claims["until"]) != (report.since, report.until):
            period = f"{claims['since']} to {claims['until']}"
            raise Tampered("edited", None, f"The header's period was edited: the bundle was signed for {period}.")
        lines = line["line"] - 1
        if lines != claims["lines"]:
            code, verb = ("deleted", "dropped") if lines < claims["lines"] else ("inserted", "added")
            raise Tampered(code, None, f"Lines were {verb}: {claims['lines']} were signed, and there are {lines}.")
        if (claims["lines_sha256"], claims["size"], claims["head"]) != (self._lines_digest, self._size, self._head):
            raise Tampered("edited", None, "A line was edited or moved: these are not the lines that were signed.")
        report.signed_by = signer_of(line["signed"])
        report.end = {"size": self._size, "head": self._head}


def _read_kept(checkpoint: str, jwks: JsonObject) -> tuple[int, str]:
    try:
        claims = verified_claims(checkpoint, jwks_at(jwks, 0), CHECKPOINT_TYPE)
        verified_claims(checkpoint, jwks_at(jwks, claims["size"]), CHECKPOINT_TYPE)
    except ReceiptError as error:
        raise Tampered("bad_checkpoint", None, f"The checkpoint that you gave does not verify. {error}") from None
    return claims["size"], claims["head"]
