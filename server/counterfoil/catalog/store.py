"""Tools in SQL. Whatever changes how a tool behaves gives it a new revision and an entry in the change log."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace

import sqlalchemy as sa

from counterfoil.catalog import mismatch, rivals
from counterfoil.catalog.mismatch import Listing
from counterfoil.catalog.names import choose_names, kept_name
from counterfoil.catalog.policy.model import merge_layers
from counterfoil.catalog.rivals import Lineup
from counterfoil.catalog.tool import Offer, Policies, Tool, ToolRecord, build_tool, loosening_hints, offered
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.tables import changes, tool_names, tools
from counterfoil.util.jsontext import JsonObject

_LAYERS = ("declared", "overrides")
_ENCRYPTED = {"fixed", "defaults"}  # often credentials
_RELOAD = "config.reload"


@dataclass
class Added:
    """What became of the tools that sources offer for the first time. One that must wait for its name is in neither."""

    stored: list[Tool] = field(default_factory=list)
    held: list[Tool] = field(default_factory=list)
    """Not stored, so that each can still get another name."""


class ToolStore:
    """One transaction's view of the tools."""

    def __init__(
        self, connection: sa.Connection, keys: Keys, policies: Policies, listings: Mapping[str, Listing]
    ) -> None:
        self._connection = connection
        self._keys = keys
        self._policies = policies
        self._listings = listings

    def record_reload(self, actor: str, before: Collection[str], after: Collection[str]) -> None:
        record_change(self._connection, actor, _RELOAD, "config", {"sources": list(before)}, {"sources": list(after)})

    def revisions(self) -> dict[str, int]:
        return {row.name: row.revision for row in self._connection.execute(sa.select(tools.c.name, tools.c.revision))}

    def records(self, condition: sa.ColumnElement[bool]) -> list[ToolRecord]:
        return [self._record(row) for row in paging.rows(self._connection, tools.select().where(condition))]

    def load(self, record: ToolRecord) -> Tool:
        """A stored tool, marked if this node cannot enforce its revision."""
        return self.checked_against_source(self._load_policy(record))

    def _load_policy(self, record: ToolRecord) -> Tool:
        tool = build_tool(record, self._policies)
        named = sa.select(tools.c.fingerprint, tools.c.policy).where(tools.c.name == record.name)
        stored = self._connection.execute(named).one()
        if stored.fingerprint != self._fingerprint(tool):
            return mismatch.with_other_config(tool, stored.policy["redact"])
        return tool

    def checked_against_source(self, tool: Tool) -> Tool:
        if not tool.mismatch and mismatch.listing_conflicts(tool, self._listing_of(tool.source), self._policies):
            return replace(tool, mismatch=mismatch.OTHER_SOURCE)
        return tool

    def load_all(self, sources: Collection[str]) -> list[Tool]:
        return [self.load(record) for record in self.records(tools.c.source.in_(sources))]

    def apply_config(self, sources: Collection[str]) -> list[Tool]:
        """Makes this node's policies and definitions the stored ones."""
        records = self.records(tools.c.source.in_(sources))
        return [self.save(self._as_listed_here(record), "config", "tool.configure") for record in records]

    def adopt(self, source: str, prefix: str, listing: Listing) -> list[Tool]:
        """Updates a source's known tools. A tool that is gone keeps its name and settings, in case it returns.

        Only what differs from this node's last listing is stored. A source that merely reconnects must not undo what
        another node's source has changed since.
        """
        last = self._listing_of(source)
        known = {record.source_name: record for record in self.records(tools.c.source == source)}
        offers = {source_name: offer for source_name, offer in listing.offers.items() if source_name in known}
        names = self._names(source, prefix, offers)
        gone = [record for name, record in known.items() if listing.lacks(name) and not last.lacks(name)]
        adopted = [self._redefine(record, replace(record, listed=False)) for record in gone]
        for source_name, offer in offers.items():
            stored = known[source_name]
            adopted.append(self._redefine(stored, self._relisted(replace(stored, name=names[source_name]), offer)))
        return adopted

    def add(self, source: str, prefix: str, offers: Mapping[str, Offer], lineup: Lineup) -> Added:
        """Names and stores a source's new tools, unless a policy could then miss its tool or reach another."""
        if not offers:
            return Added()
        namesakes = self.records(tools.c.source_name.in_(offers) | tools.c.name.in_([prefix + own for own in offers]))
        known = {record.source_name: record for record in namesakes if record.source == source}  # by another node
        added = Added(stored=[self.load(record) for own, record in known.items() if own in offers])
        others = [record for record in namesakes if record.source != source]
        given = paging.rows(self._connection, tool_names.select())
        taken = {row["name"] for row in given}
        has_listed = {row["source"] for row in given}
        if not has_listed.issuperset(lineup.before(source)):
            taken |= rivals.conceded_names(source, prefix, offers, self._policies)
        names = choose_names(source, prefix, [own for own in offers if own not in known], taken)
        for source_name, name in names.items():
            if rivals.must_wait(source, prefix, source_name, lineup, self._policies):
                continue
            offer = offers[source_name]
            hints = loosening_hints(offer.definition)
            record = ToolRecord(source, source_name, name, offer.definition, offer.definition, hints, offer.declared)
            if tool := rivals.held(record, prefix, others, lineup, self._policies):
                added.held.append(tool)
                continue
            self._give_name(name, source, prefix, source_name)
            added.stored.append(self.save(record, f"source:{source}", "tool.redefine"))
        return added

    def rename_source(self, old: str, new: str) -> None:
        """Hands one source's tools to another, with their names, overrides and accepted definitions."""
        moved = self.records(tools.c.source == old)
        if not moved:
            return
        # The source may have been served under its new name already.
        replaced = {record.source_name: record for record in self.records(tools.c.source == new)}
        source_names = [record.source_name for record in moved]
        self._connection.execute(
            tools.delete().where(tools.c.source.in_([old, new]), tools.c.source_name.in_(source_names))
        )
        changed_names = self._move_names(old, new)
        for record in moved:
            record = replace(record, source=new, name=changed_names.get(record.name, record.name))
            if later := replaced.get(record.source_name):
                overrides = merge_layers([record.overrides, later.overrides])
                record = replace(record, overrides=overrides, revision=max(record.revision, later.revision))
            self.save(record, "config", "tool.configure")
        after = {"source": new, "tools": source_names}
        record_change(self._connection, "config", "source.rename", old, {"source": old}, after)

    def _move_names(self, old: str, new: str) -> dict[str, str]:
        """A tool that has a name under both sources keeps one. Returns each dropped name, and the one that is kept."""
        rows = paging.rows(self._connection, tool_names.select().where(tool_names.c.source.in_([old, new])))
        new_names = {(row["prefix"], row["source_name"]): row["name"] for row in rows if row["source"] == new}
        changed = {}
        for row in rows:
            new_name = new_names.get((row["prefix"], row["source_name"]))
            if row["source"] == old and new_name:
                kept = kept_name(row["name"], new_name, row["prefix"] + row["source_name"], self._policies)
                changed[row["name"] if kept == new_name else new_name] = kept
        self._connection.execute(tool_names.delete().where(tool_names.c.name.in_(changed)))
        self._connection.execute(tool_names.update().where(tool_names.c.source == old), {"source": new})
        return changed

    def _relisted(self, record: ToolRecord, offer: Offer) -> ToolRecord:
        if offer == self._own_offer(record) and not mismatch.is_as_offered(record, offer):
            return record
        return offered(record, offer, self._policies)

    def _redefine(self, stored: ToolRecord, record: ToolRecord) -> Tool:
        """Saving would also store this node's policy, so a node with another config saves nothing."""
        tool = self._load_policy(stored)
        if record == stored or tool.mismatch:
            return tool
        return self.save(record, f"source:{record.source}", "tool.redefine")

    def _as_listed_here(self, record: ToolRecord) -> ToolRecord:
        offer = self._own_offer(record)
        if offer and not mismatch.is_as_offered(record, offer):
            return offered(record, offer, self._policies)
        return record

    def _own_offer(self, record: ToolRecord) -> Offer | None:
        return self._listing_of(record.source).offers.get(record.source_name)

    def _listing_of(self, source: str) -> Listing:
        return self._listings.get(source, mismatch.NOT_LISTED_YET)

    def forget(self, source: str) -> list[str]:
        """Frees a source's names and drops its overrides."""
        names = list(self._connection.scalars(sa.select(tool_names.c.name).where(tool_names.c.source == source)))
        self._connection.execute(tools.delete().where(tools.c.source == source))
        self._connection.execute(tool_names.delete().where(tool_names.c.source == source))
        return names

    def save(self, record: ToolRecord, actor: str, operation: str) -> Tool:
        tool = build_tool(record, self._policies)
        fingerprint = self._fingerprint(tool)
        this = sa.and_(tools.c.source == record.source, tools.c.source_name == record.source_name)
        before = paging.row(self._connection, tools.select().where(this))
        if before and before["fingerprint"] == fingerprint:
            return tool

        record = replace(record, revision=record.revision + 1)
        after: JsonObject = asdict(record) | {"fingerprint": fingerprint, "policy": tool.shown_policy()}
        for layer in _LAYERS:
            after[layer] |= {key: self._keys.encrypt(after[layer][key]) for key in after[layer].keys() & _ENCRYPTED}
        if not before:
            self._connection.execute(tools.insert(), after)
        elif self._connection.execute(
            tools.update().where(this, tools.c.revision == record.revision - 1), after
        ).rowcount:
            record_change(
                self._connection, actor, operation, record.name, _logged(before, after), _logged(after, before)
            )
        else:
            raise Problem("precondition_failed", f"{record.name} was changed by someone else just now. Try again.")
        return replace(tool, record=record)

    def _fingerprint(self, tool: Tool) -> str:
        record = asdict(replace(tool.record, revision=0))
        return self._keys.fingerprint([record, tool.policy.model_dump(), tool.grounds_by_default])

    def _record(self, row: JsonObject) -> ToolRecord:
        for layer in _LAYERS:
            row[layer] |= {key: self._keys.decrypt(row[layer][key]) for key in row[layer].keys() & _ENCRYPTED}
        return ToolRecord(**{column.name: row[column.name] for column in fields(ToolRecord)})

    def _names(self, source: str, prefix: str, source_names: Collection[str]) -> dict[str, str]:
        given = paging.rows(self._connection, tool_names.select())
        taken = {row["name"] for row in given}
        names = {row["source_name"]: row["name"] for row in given if (row["source"], row["prefix"]) == (source, prefix)}
        new = [source_name for source_name in source_names if source_name not in names]
        for source_name, name in choose_names(source, prefix, new, taken).items():
            self._give_name(name, source, prefix, source_name)
            names[source_name] = name
        return names

    def _give_name(self, name: str, source: str, prefix: str, source_name: str) -> None:
        row = {"name": name, "source": source, "prefix": prefix, "source_name": source_name}
        self._connection.execute(tool_names.insert(), row)


def count_reloads(connection: sa.Connection) -> int:
    logged = (changes.c.target == "config", changes.c.operation == _RELOAD)
    return connection.scalar(sa.select(sa.func.count()).where(*logged)) or 0


def _logged(row: JsonObject, other: JsonObject) -> JsonObject:
    """One side of a change: the whole policy, and whatever else differs."""
    differing = {
        key: row[key] for key in ("name", "listed", "hints", "definition", "accepted") if row[key] != other[key]
    }
    return {"revision": row["revision"], **row["policy"], **differing}
