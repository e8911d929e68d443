"""The `tools` and `tool_names` tables.

Whatever changes how a tool behaves gives it a new revision and an entry in the change log.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import sqlalchemy as sa

from counterfoil.catalog import mismatch, naming
from counterfoil.catalog.mismatch import Listing
from counterfoil.catalog.naming import SourceOrder
from counterfoil.catalog.policy import Policies, merge_layers, with_later_edits
from counterfoil.catalog.tool import Offer, Tool, ToolRecord, build_tool, loosening_hints, offered
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.notices.store import queue_notice
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import applied_policies, changes, tool_names, tools
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_POLICY_COLUMNS = ("declared", "overrides")
_ENCRYPTED_FIELDS = {"fixed", "defaults"}  # They often hold credentials.
_RELOAD = "config.reload"
# Every node asks these each second.
_REVISIONS = sa.select(tools.c.name, tools.c.revision)
_APPLIED_ID = sa.select(applied_policies.c.id)
_RELOADS = sa.select(sa.func.count()).where(changes.c.target == "config", changes.c.operation == _RELOAD)


@dataclass
class Added:
    """What became of the tools that sources offer for the first time. One that must wait for its name is in neither."""

    stored: list[Tool] = field(default_factory=list)
    held: list[Tool] = field(default_factory=list)
    """Not stored, so that each can still get another name."""


@dataclass(frozen=True)
class Applied:
    """What `config apply` has put in place of the config file's policies."""

    id: str
    policies: Policies
    file_policies: Policies
    """The file's own at that time, by which a later edit to it is told."""


def policies_in_force(applied: Applied | None, file_policies: Policies) -> Policies:
    if not applied:
        return file_policies
    return with_later_edits(applied.policies, applied.file_policies, file_policies)


class ToolStore:
    """The stored tools within one transaction, as seen with this node's policies and its sources' listings."""

    def __init__(
        self, connection: sa.Connection, keys: Keys, policies: Policies, listings: Mapping[str, Listing]
    ) -> None:
        self._connection = connection
        self._keys = keys
        self._policies = policies
        self._listings = listings

    def record_reload(self, actor: str, before: Collection[str], after: Collection[str]) -> None:
        record_change(self._connection, actor, _RELOAD, "config", {"sources": list(before)}, {"sources": list(after)})

    def find(self, name: str, source: str) -> Tool | None:
        records = self._records((tools.c.name == name) & (tools.c.source == source))
        return self.load(records[0]) if records else None

    def load_changed(self, sources: Collection[str], known_revisions: Mapping[str, int]) -> list[Tool]:
        stored = self._connection.execute(_REVISIONS)
        names = [name for name, revision in stored if known_revisions.get(name) != revision]
        if not names:
            return []
        records = self._records(tools.c.name.in_(names) & tools.c.source.in_(sources))
        return [self.load(record) for record in records]

    def _records(self, condition: sa.ColumnElement[bool]) -> list[ToolRecord]:
        records = []
        for row in paging.rows(self._connection, tools.select().where(condition)):
            _convert_secret_fields(row, self._keys.decrypt)
            records.append(ToolRecord(**{column.name: row[column.name] for column in fields(ToolRecord)}))
        return records

    def load(self, record: ToolRecord) -> Tool:
        """A stored tool, marked if this node cannot enforce its revision."""
        return self.checked_against_source(self._load_policy(record))

    def _load_policy(self, record: ToolRecord) -> Tool:
        tool = build_tool(record, self._policies)
        named = sa.select(tools.c.fingerprint, tools.c.policy).where(tools.c.name == record.name)
        stored = self._connection.execute(named).one()
        if stored.fingerprint != self._fingerprint(tool):
            return replace(tool.also_masking(stored.policy["redact"]), mismatch=mismatch.OTHER_CONFIG)
        return tool

    def checked_against_source(self, tool: Tool) -> Tool:
        if not tool.mismatch and mismatch.listing_conflicts(tool, self._listing_of(tool.source), self._policies):
            return replace(tool, mismatch=mismatch.OTHER_SOURCE)
        return tool

    def load_all(self, sources: Collection[str]) -> list[Tool]:
        return [self.load(record) for record in self._records(tools.c.source.in_(sources))]

    def apply_config(self, sources: Collection[str]) -> list[Tool]:
        """Makes this node's policies and definitions the stored ones."""
        records = self._records(tools.c.source.in_(sources))
        return [self.save(self._as_listed_here(record), "config", "tool.configure") for record in records]

    def drop_overrides(self, sources: Collection[str], actor: str) -> list[Tool]:
        """As `apply_config`, and leaves no tool with an override."""
        records = [replace(record, overrides={}) for record in self._records(tools.c.source.in_(sources))]
        return [self.save(record, actor, "tool.configure") for record in records]

    def update_known(self, source: str, prefix: str, listing: Listing) -> list[Tool]:
        """Updates the stored tools of a source. One that is gone keeps its name and settings, in case it returns.

        Only what differs from this node's last listing is stored. A source that merely reconnects must not undo what
        another node's source has changed since.
        """
        last_listing = self._listing_of(source)
        known = {record.source_name: record for record in self._records(tools.c.source == source)}
        offers = {source_name: offer for source_name, offer in listing.offers.items() if source_name in known}
        names = self._ensure_names(source, prefix, offers)

        updated = []
        for source_name, stored in known.items():
            if listing.lacks(source_name) and not last_listing.lacks(source_name):
                updated.append(self._redefine(stored, replace(stored, listed=False)))
        for source_name, offer in offers.items():
            stored = known[source_name]
            named = replace(stored, name=names[source_name])
            updated.append(self._redefine(stored, self._relisted(named, offer)))
        changed = [tool.name for tool in updated if tool.record.definition != known[tool.record.source_name].definition]
        if changed:
            queue_notice(self._connection, "definition_changed", source, source=source, tools=changed)
        return updated

    def add(self, source: str, prefix: str, offers: Mapping[str, Offer], sources: SourceOrder) -> Added:
        """Names and stores a source's new tools, unless a policy could then miss its tool or reach another."""
        added = Added()
        if not offers:
            return added
        own_names = [prefix + source_name for source_name in offers]
        same_named = self._records(tools.c.source_name.in_(offers) | tools.c.name.in_(own_names))
        of_other_sources = [record for record in same_named if record.source != source]

        # Another node may have stored some of them first.
        known = {record.source_name: record for record in same_named if record.source == source}
        added.stored += [self.load(record) for source_name, record in known.items() if source_name in offers]
        new = [source_name for source_name in offers if source_name not in known]

        taken = self._taken_names(source, prefix, offers, sources)
        for source_name, name in naming.choose_names(source, prefix, new, taken).items():
            if naming.must_wait(source, prefix, source_name, sources, self._policies):
                continue
            offer = offers[source_name]
            hints = loosening_hints(offer.definition)
            record = ToolRecord(source, source_name, name, offer.definition, offer.definition, hints, offer.declared)
            held = naming.hold_if_unguarded(record, prefix, of_other_sources, sources, self._policies)
            if held:
                added.held.append(held)
                continue
            self._give_name(name, source, prefix, source_name)
            added.stored.append(self.save(record, f"source:{source}", "tool.redefine"))
        return added

    def _taken_names(self, source: str, prefix: str, source_names: Collection[str], sources: SourceOrder) -> set[str]:
        given = paging.rows(self._connection, tool_names.select())
        taken = {row["name"] for row in given}
        sources_with_names = {row["source"] for row in given}
        if not sources_with_names.issuperset(sources.before(source)):  # An earlier source has never listed its tools.
            taken |= naming.names_left_for_others(source, prefix, source_names, self._policies)
        return taken

    def rename_source(self, old: str, new: str) -> None:
        """Hands one source's tools to another, with their names, overrides and accepted definitions."""
        moved = self._records(tools.c.source == old)
        if not moved:
            return
        # The source may have been served under its new name already.
        replaced = {record.source_name: record for record in self._records(tools.c.source == new)}
        source_names = [record.source_name for record in moved]
        self._connection.execute(
            tools.delete().where(tools.c.source.in_([old, new]), tools.c.source_name.in_(source_names))
        )
        changed_names = self._move_names(old, new)
        for record in moved:
            record = replace(record, source=new, name=changed_names.get(record.name, record.name))
            later = replaced.get(record.source_name)
            if later:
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
                kept = naming.kept_name(row["name"], new_name, row["prefix"] + row["source_name"], self._policies)
                dropped = row["name"] if kept == new_name else new_name
                changed[dropped] = kept
        self._connection.execute(tool_names.delete().where(tool_names.c.name.in_(changed)))
        self._connection.execute(tool_names.update().where(tool_names.c.source == old), {"source": new})
        return changed

    def _relisted(self, record: ToolRecord, offer: Offer) -> ToolRecord:
        if offer == self._own_offer(record) and not mismatch.is_as_offered(record, offer):
            return record  # Our source has not changed it, so the difference is another node's newer definition.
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

    def forget(self, source: str, actor: str) -> list[str]:
        """Frees a source's names and drops its overrides. Returns the names."""
        names = list(self._connection.scalars(sa.select(tool_names.c.name).where(tool_names.c.source == source)))
        self._connection.execute(tools.delete().where(tools.c.source == source))
        self._connection.execute(tool_names.delete().where(tool_names.c.source == source))
        if names:
            record_change(self._connection, actor, "source.forget", source, before={"tools": names})
        return names

    def save(self, record: ToolRecord, actor: str, operation: str) -> Tool:
        """Stores a new revision, unless nothing has changed."""
        tool = build_tool(record, self._policies)
        fingerprint = self._fingerprint(tool)
        is_this_tool = sa.and_(tools.c.source == record.source, tools.c.source_name == record.source_name)
        before = paging.row(self._connection, tools.select().where(is_this_tool))
        if before and before["fingerprint"] == fingerprint:
            return tool

        revised = replace(record, revision=record.revision + 1)
        after: JsonObject = asdict(revised) | {"fingerprint": fingerprint, "policy": tool.shown_policy()}
        _convert_secret_fields(after, self._keys.encrypt)
        if not before:
            self._connection.execute(tools.insert(), after)
            return replace(tool, record=revised)

        update = tools.update().where(is_this_tool, tools.c.revision == record.revision)
        if not self._connection.execute(update, after).rowcount:
            raise Problem("precondition_failed", f"{record.name} was changed by someone else just now. Try again.")
        logged_before = _for_change_log(before, after)
        logged_after = _for_change_log(after, before)
        record_change(self._connection, actor, operation, record.name, logged_before, logged_after)
        return replace(tool, record=revised)

    def _fingerprint(self, tool: Tool) -> str:
        record = asdict(replace(tool.record, revision=0))
        policy = tool.policy.model_dump()
        policy["rules"] = [[placed.layer, placed.rule.model_dump()] for placed in tool.rules]
        for name in ("watch", "rules"):
            if not policy[name]:
                del policy[name]  # Stored fingerprints may predate the field, and their tools have not changed.
        return self._keys.fingerprint([record, policy, tool.grounds_by_default])

    def _ensure_names(self, source: str, prefix: str, source_names: Collection[str]) -> dict[str, str]:
        """The tools' names under this prefix. If the prefix has changed, they get new ones."""
        given = paging.rows(self._connection, tool_names.select())
        taken = {row["name"] for row in given}
        names = {row["source_name"]: row["name"] for row in given if (row["source"], row["prefix"]) == (source, prefix)}
        new = [source_name for source_name in source_names if source_name not in names]
        for source_name, name in naming.choose_names(source, prefix, new, taken).items():
            self._give_name(name, source, prefix, source_name)
            names[source_name] = name
        return names

    def _give_name(self, name: str, source: str, prefix: str, source_name: str) -> None:
        row = {"name": name, "source": source, "prefix": prefix, "source_name": source_name}
        self._connection.execute(tool_names.insert(), row)


def applied_id(connection: sa.Connection) -> str | None:
    found: str | None = connection.scalar(_APPLIED_ID)
    return found


def find_applied(connection: sa.Connection) -> Applied | None:
    encrypted = connection.scalar(sa.select(applied_policies.c.content))
    return Applied(**keys_of(connection).decrypt(encrypted)) if encrypted else None


def save_applied(connection: sa.Connection, policies: Policies, file_policies: Policies) -> Applied | None:
    """Nothing is kept of policies that are just the file's."""
    connection.execute(applied_policies.delete())
    if list(policies.items()) == list(file_policies.items()):
        return None
    applied = Applied(clock.new_id("applied"), policies, file_policies)
    connection.execute(
        applied_policies.insert(), {"id": applied.id, "content": keys_of(connection).encrypt(vars(applied))}
    )
    return applied


def count_reloads(connection: sa.Connection) -> int:
    """How often any node has been told to reload the config. Other nodes notice a reload by this number."""
    return connection.scalar(_RELOADS) or 0


def _convert_secret_fields(row: JsonObject, convert: Callable[[Any], Any]) -> None:
    """Encrypts or decrypts them in place."""
    for column in _POLICY_COLUMNS:
        layer = row[column]
        for name in layer.keys() & _ENCRYPTED_FIELDS:
            layer[name] = convert(layer[name])


def _for_change_log(row: JsonObject, other: JsonObject) -> JsonObject:
    """One side of a change: the whole policy, and whatever else differs from the other side."""
    logged = {"revision": row["revision"], **row["policy"]}
    for column in ("name", "listed", "hints", "definition", "accepted"):
        if row[column] != other[column]:
            logged[column] = row[column]
    return logged
