"""Examines a set-up without changing it."""

import asyncio
import logging
import stat
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import sqlalchemy as sa

from counterfoil import logs
from counterfoil.catalog.advice import suggested_policies
from counterfoil.config.loading import EXAMPLE, LoadedConfig, find_config, load_config
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.jsontext import JsonObject
from counterfoil.ledger.entries import entry_tag
from counterfoil.node import Node
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.migrate import current_revision, known_revisions
from counterfoil.storage.tables import ledger, tool_names, tools

_Rows = dict[sa.Table, list[JsonObject]]


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "failed"]
    about: str
    message: str


def diagnose(home: Home, config: Path | None) -> tuple[list[Finding], str]:
    """The findings, and suggested policies as TOML."""
    stored: _Rows = {}
    findings = list(_home(home, stored))
    try:
        loaded = load_config(find_config(config))
    except Problem as problem:
        return [Finding("failed", "config", problem.message), *findings], ""
    which = "There is none, so the example tracker is served" if loaded.path == EXAMPLE else f"{loaded.path} is valid"
    logging.disable()  # what the sources' owners would log is reported here
    with tempfile.TemporaryDirectory() as scratch:
        served, suggested = asyncio.run(_served(Home(Path(scratch)), loaded, stored))
    every = [Finding("ok", "config", f"{which}."), *findings, *served]
    return [Finding(each.level, each.about, logs.masked(each.message)) for each in every], logs.masked(suggested)


def _home(home: Home, stored: _Rows) -> Iterator[Finding]:
    """Fills `stored` with the tools' names and overrides."""
    if not home.database.exists():
        yield Finding(
            "ok", "database", f"There is none in {home.path} yet. It is made, with its keys, at the first start."
        )
        return
    try:
        entries = yield from _database(home, stored)
    except Problem as problem:
        yield Finding("failed", "database", problem.message)
        entries = []
    try:
        if not home.keys.exists():
            raise Problem("invalid_home", f"{home.keys} is missing. Restore it from a backup.")
        keys = Keys(home)
        if any(entry_tag(keys, entry) != entry["tag"] for entry in entries):
            raise Problem("invalid_home", f"{home.keys} is not the file that this database was written with.")
        yield Finding("ok", "keys", f"Receipts are signed with {keys.describe()[0]['kid']}.")
    except Problem as problem:
        yield Finding("failed", "keys", problem.message)
    for path in (home.database, home.keys):
        if path.exists() and path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            yield Finding(
                "failed" if path == home.keys else "warning",
                "permissions",
                f"Others can read {path}. Run chmod 600 on it.",
            )


def _database(home: Home, stored: _Rows) -> Generator[Finding, None, list[JsonObject]]:
    """Returns the ledger's latest entry, by which the keys are known."""
    engine, known = create_engine(home), known_revisions()
    try:
        with transaction(engine, writes=False) as connection:
            if (damage := connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()) != "ok":
                raise Problem("invalid_home", f"{home.database} is damaged ({damage}). Restore it from a backup.")
            if (revision := current_revision(connection)) != known[-1]:
                yield Finding(
                    "ok", "database", f"{home.database} is in format {revision}, and is migrated at the next start."
                )
                return []
            stored |= {table: paging.rows(connection, table.select()) for table in (tool_names, tools)}
            yield Finding("ok", "database", f"{home.database} is sound. `counterfoil audit verify` checks its ledger.")
            return paging.rows(connection, ledger.select().order_by(ledger.c.id.desc()).limit(1))
    finally:
        engine.dispose()


async def _served(scratch: Home, loaded: LoadedConfig, stored: _Rows) -> tuple[list[Finding], str]:
    node = Node(scratch, loaded, "http://127.0.0.1")
    await node.database.write(lambda c: [c.execute(table.insert(), rows) for table, rows in stored.items() if rows])
    async with node.running():
        await node.sources.settle()
        served, findings = node.catalog.all(), []
        for source in node.sources.all():
            count = sum(tool.source == source.name for tool in served)
            if source.state == "up":
                findings.append(Finding("ok", f"source {source.name}", f"It is up, with {count} tools."))
            else:
                findings.append(Finding("failed", f"source {source.name}", f"It is down: {source.last_error}."))
        for tool in served:
            findings += [
                Finding("failed" if tool.blocked else "warning", f"tool {tool.name}", p) for p in tool.problems
            ]
        findings += [Finding("warning", "policies", warning) for warning in node.catalog.warnings()]
        findings += await _model(node)
    return findings, suggested_policies(served, loaded.config.guard.vocabulary.tool_effects)


async def _model(node: Node) -> list[Finding]:
    if not (config := node.loaded.config.model):
        return []
    if config.local:  # loading it could mean a large download
        if find_spec("transformers"):
            return [Finding("ok", "model", "The extra `local` is installed. The model was not loaded.")]
        return [Finding("failed", "model", '[model] local needs the extra: pip install ".[local]".')]
    try:
        return [Finding("ok", "model", f"Its server lists {len(await node.chat.models(ask=True))} models.")]
    except Problem as problem:
        return [Finding("failed", "model", problem.message)]
