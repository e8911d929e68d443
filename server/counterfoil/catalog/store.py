"""Tools in SQL. Whatever changes how a tool behaves gives it a new revision and an entry in the change log."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace

import sqlalchemy as sa

from counterfoil.catalog.names import choose_name
from counterfoil.catalog.tool import Offer, Policies, Tool, ToolRecord, build_tool, loosening_hints, offered
from counterfoil.errors import Problem
from counterfoil.jsontext import JsonObject
from counterfoil.ledger.changes import record_change
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.tables import tool_names, tools

_LAYERS = ("declared", "overrides")
_ENCRYPTED = {"fixed", "defaults"}  # often credentials


class ToolStore:
    """One transaction's view of the tools."""

    def __init__(self, connection: sa.Connection, keys: Keys, policies: Policies) -> None:
        self._connection = connection
        self._keys = keys
        self._policies = policies

    def revisions(self) -> dict[str, int]:
        return {row.name: row.revision for row in self._connection.execute(sa.select(tools.c.name, tools.c.revision))}

    def records(self, condition: sa.ColumnElement[bool]) -> list[ToolRecord]:
        return [self._record(row) for row in paging.rows(self._connection, tools.select().where(condition))]

    def apply_config(self, sources: Collection[str]) -> list[Tool]:
        return [self.save(record, "config", "tool.configure") for record in self.records(tools.c.source.in_(sources))]

    def adopt(self, source: str, prefix: str, offers: Sequence[Offer], whole: bool) -> list[Tool]:
        """Stores a source's listing. A tool that is gone keeps its name and settings, in case it returns."""
        known = {record.source_name: record for record in self.records(tools.c.source == source)}
        listing = {offer.definition["name"]: offer for offer in offers}
        names = self._names(source, prefix, listing)
        records = [replace(record, listed=False) for name, record in known.items() if whole and name not in listing]
        for source_name, offer in listing.items():
            definition, name = offer.definition, names[source_name]
            new = ToolRecord(source, source_name, name, definition, definition, loosening_hints(definition), {})
            records.append(offered(replace(known.get(source_name, new), name=name), offer, self._policies))
        return [self.save(record, f"source:{source}", "tool.redefine") for record in records]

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

    def at_odds(self, built: Sequence[Tool]) -> list[str]:
        """The names of those whose revision was stored under another config than ours."""
        named = sa.select(tools.c.name, tools.c.fingerprint).where(tools.c.name.in_([tool.name for tool in built]))
        stored = dict(self._connection.execute(named).tuples().all())
        return [tool.name for tool in built if stored[tool.name] != self._fingerprint(tool)]

    def _fingerprint(self, tool: Tool) -> str:
        return self._keys.fingerprint([asdict(replace(tool.record, revision=0)), tool.policy.model_dump()])

    def _record(self, row: JsonObject) -> ToolRecord:
        for layer in _LAYERS:
            row[layer] |= {key: self._keys.decrypt(row[layer][key]) for key in row[layer].keys() & _ENCRYPTED}
        return ToolRecord(**{field.name: row[field.name] for field in fields(ToolRecord)})

    def _names(self, source: str, prefix: str, source_names: Collection[str]) -> dict[str, str]:
        given = paging.rows(self._connection, tool_names.select())
        taken = {row["name"] for row in given}
        names = {row["source_name"]: row["name"] for row in given if (row["source"], row["prefix"]) == (source, prefix)}
        new = [source_name for source_name in source_names if source_name not in names]
        # Those that can keep their own name go first, so that no made name takes it.
        for source_name in sorted(new, key=lambda own: choose_name(source, prefix, own, taken) != prefix + own):
            names[source_name] = name = choose_name(source, prefix, source_name, taken)
            taken.add(name)
            row = {"name": name, "source": source, "prefix": prefix, "source_name": source_name}
            self._connection.execute(tool_names.insert(), row)
        return names


def _logged(row: JsonObject, other: JsonObject) -> JsonObject:
    """One side of a change: the whole policy, and whatever else differs."""
    differing = {
        key: row[key] for key in ("name", "listed", "hints", "definition", "accepted") if row[key] != other[key]
    }
    return {"revision": row["revision"], **row["policy"], **differing}
