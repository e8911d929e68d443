"""Writes a period of the ledger as a bundle, a page at a time.

The whole ledger is audited on the way, and not only the period: an edited time could have moved a record out of it.
The signature comes last, so a ledger that is not intact never gets one.
"""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger import audit, bundle, entries, store
from counterfoil.ledger.entries import EMPTY_HEAD, Tampered
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import BUNDLE_TYPE
from counterfoil.storage import keyring
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

OPEN_CALLS_AT_ONCE = 500
STORED_WITHIN_SECONDS = 1.0
"""A call is stored a moment after it ends, so a period that has only just ended is not complete yet."""


class Export:
    """Wait `seconds_to_wait`, seal the ledger, and call `next_text` until `is_done`, each time in any transaction."""

    def __init__(
        self, keys: Keys, since: datetime, until: datetime | None, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        """A period that reaches into the future ends now, since nothing can be said of the rest."""
        now = clock.now()
        if since >= min(until or now, now):
            end = "`until`" if until and until < now else "the present"
            raise Problem("invalid_request", f"The period is empty: `since` must be before {end}.")
        self.is_done = False
        self._since = _in_utc(since)
        self._until = _in_utc(min(until or now, now))
        self.seconds_to_wait = max(0.0, STORED_WITHIN_SECONDS - (now - self._until).total_seconds())
        self._keys = keys
        self._advance = advance
        self._id = clock.new_id("bundle")
        self._walk = audit.ChainWalk(keys)
        self._step: Callable[[sa.Connection], None] = self._find_period
        self._start = 0
        """The bundle has the entries after this position, up to and including `_end`."""
        self._end = 0
        self._end_head = EMPTY_HEAD
        self._last_open_call = ""
        self._line_count = 0
        self._lines_digest = bundle.NO_LINES
        self._unsent: list[str] = []

    def next_text(self, connection: sa.Connection) -> str:
        """Whole lines. It is empty for a page of the ledger that lies outside the period."""
        try:
            self._check_is_not_pruned(connection)
            self._step(connection)
        except Tampered as fault:
            message = f"The ledger is not intact, so no bundle was signed: {fault.message}"
            raise Problem("ledger_broken", message) from None
        text = "".join(self._unsent)
        self._unsent.clear()
        return text

    def _check_is_not_pruned(self, connection: sa.Connection) -> None:
        keyring.refresh(connection)
        until = audit.read_cut(connection).until
        if until and self._since <= until:
            earliest = _in_utc(until + timedelta(microseconds=1)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            message = "Part of that period was pruned ([traces] keep_actions), so its bundle would not be complete."
            raise Problem("invalid_request", f"{message} The earliest `since` is {earliest}.")

    def _find_period(self, connection: sa.Connection) -> None:
        positions = store.positions_between(connection, self._since, self._until)
        if positions:
            self._start = min(positions) - 1
            self._end = max(positions)
        else:
            earlier = store.positions_between(connection, None, self._since)
            self._start = max([audit.read_cut(connection).size, *earlier])
            self._end = self._start
        self._step = self._walk_on
        self._walk_on(connection)

    def _walk_on(self, connection: sa.Connection) -> None:
        self._walk.skip_to_cut(connection)
        if not self._line_count and self._walk.size == self._start:
            self._add_header(self._walk.head)
        page = self._walk.next_page(connection)
        self._add_page(connection, page)
        self._advance(len(page))
        if len(page) == audit.PAGE_SIZE:
            return
        self._walk.finish(connection, self._advance)
        self._check_is_complete(connection)
        self._step = self._add_open_calls

    def _check_is_complete(self, connection: sa.Connection) -> None:
        """Another node may have stored a record of the period after its positions were looked up."""
        positions = store.positions_between(connection, self._since, self._until)
        has_missed = any(not self._start < position <= self._end for position in positions)
        if (
            has_missed
            or not self._line_count
            or self._walk.size < self._end
            or store.has_unsealed_between(connection, self._since, self._until)
        ):
            message = "A record of the period was stored during the export, so no bundle was signed. Export it again."
            raise Problem("conflict", message)

    def _add_page(self, connection: sa.Connection, page: list[JsonObject]) -> None:
        wanted = [entry for entry in page if self._start < entry["position"] <= self._end]
        records = self._read_records(connection, wanted)
        for entry in page:
            if entry["position"] == self._start:
                self._add_header(entry["head"])
            if not self._start < entry["position"] <= self._end:
                continue
            fields = {name: entry[name] for name in bundle.ENTRY_FIELDS}
            if entry["record"] in records:
                self._add(entry["kind"], **records[entry["record"]], entry=fields)
            else:
                self._add("link", entry=fields)
            if entry["checkpoint"]:
                self._add("checkpoint", signed=entry["checkpoint"])
            self._end_head = entry["head"]

    def _read_records(self, connection: sa.Connection, page: list[JsonObject]) -> dict[str, JsonObject]:
        """What the line of each record in the period holds, by the record's id."""
        records: dict[str, JsonObject] = {}
        call_ids = []
        for kind, time_column in entries.TIME_COLUMNS.items():
            record_ids = [entry["record"] for entry in page if entry["kind"] == kind]
            for row in store.covered_rows(connection, kind, record_ids):
                if not self._since <= row[time_column] < self._until:
                    continue
                records[row["id"]] = {"record": entries.covered_values(kind, row)}
                if kind == "call":
                    call_ids.append(row["id"])

        bodies = store.arguments_of(connection, call_ids)
        decided = store.decided_among(connection, call_ids)
        for call_id in call_ids:
            records[call_id] |= _parsed_arguments(bodies.get(call_id, {}))
            records[call_id] |= _who_decided(_checked_decisions(connection, call_id) if call_id in decided else [])
        return records

    def _add_open_calls(self, connection: sa.Connection) -> None:
        open_calls = store.actions_open_at(connection, self._until, self._last_open_call, OPEN_CALLS_AT_ONCE)
        for call in open_calls:
            self._add(
                "open", call=call["id"], tool=call["tool"], client=call["client"], status_at_export=call["status"]
            )
            self._last_open_call = call["id"]
        if len(open_calls) < OPEN_CALLS_AT_ONCE:
            keyring.refresh(connection)
            self._add_end()

    def _add_header(self, head: str) -> None:
        start = {"size": self._start, "head": head}
        self._add("header", format=bundle.FORMAT, version=bundle.VERSION, **self._period(), start=start)
        self._end_head = head

    def _add_end(self) -> None:
        claims = {
            "jti": self._id,
            "iat": int(clock.now().timestamp()),
            **self._period(),
            "size": self._end,
            "head": self._end_head,
            "lines": self._line_count,
            "lines_sha256": self._lines_digest,
        }
        self._add("end", signed=self._keys.sign(BUNDLE_TYPE, claims))
        self.is_done = True

    def _period(self) -> JsonObject:
        return {"since": self._since.isoformat(), "until": self._until.isoformat()}

    def _add(self, line_type: str, **content: object) -> None:
        self._line_count += 1
        line: JsonObject = {"type": line_type, "bundle": self._id, "line": self._line_count, **content}
        line["sha256"] = bundle.checksum(line)
        self._lines_digest = bundle.with_line(self._lines_digest, line)
        self._unsent.append(bundle.as_text(line))


def _in_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise Problem("invalid_request", f"{time.isoformat()} is out of range.") from None


def _parsed_arguments(body: JsonObject) -> JsonObject:
    """Null once the body has expired. So is a number that JSON cannot hold, as it is in a digest."""
    names = ("arguments", "source_arguments")
    return {name: json.loads(body.get(name) or "null", parse_constant=lambda _: None) for name in names}


def _checked_decisions(connection: sa.Connection, call_id: str) -> list[JsonObject]:
    """They may lie on another page of the ledger, which is read at another time."""
    audit.check_call(connection, call_id)
    return store.decisions_on(connection, call_id)


def _who_decided(decisions: list[JsonObject]) -> JsonObject:
    """An approval may be from before the period, and a settlement from after it."""
    found: JsonObject = {"approved_by": None, "settled": None, "settled_by": None}
    for decision in decisions:
        if decision["kind"] == "approve":
            found["approved_by"] = decision["actor"]
        if decision["kind"] == "settle":
            found["settled"] = decision["outcome"]
            found["settled_by"] = decision["actor"]
    return found
