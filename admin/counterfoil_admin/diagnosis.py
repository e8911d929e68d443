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

from counterfoil.catalog.policy.advice import suggested_policies
from counterfoil.config.loading import EXAMPLE, LoadedConfig, find_config, load_config
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.node import Node
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.keyring import missing_keys
from counterfoil.storage.migrate import known_revisions, stored_revision
from counterfoil.storage.tables import keyring, tool_names, tools
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject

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
        served, suggested = asyncio.run(_served(_scratch(home, Path(scratch), stored, findings), loaded, stored))
    findings += [Finding("warning", "config", warning) for warning in loaded.warnings]
    every = [Finding("ok", "config", f"{which}."), *findings, *served]
    return [Finding(each.level, each.about, logs.masked(each.message)) for each in every], logs.masked(suggested)


def _home(home: Home, stored: _Rows) -> Iterator[Finding]:
    """Fills `stored` with the tools' names and overrides."""
    signing = None
    try:
        if (revision := stored_revision(home)) is None:
            where = "at COUNTERFOIL_DATABASE_URL" if home.database_url else f"in {home.path}"
            yield Finding(
                "ok", "database", f"There is none {where} yet. It is made, with its keys, at the first start."
            )
            return
        signing = yield from _database(home, revision, stored)
    except Problem as problem:
        yield Finding("failed", "database", str(problem))
        if home.database_url and not home.has_keys:
            return  # there is no telling whether it needs any
    try:
        if not home.has_keys:
            raise missing_keys(home)
        keys = Keys(home)
        kid = keys.joined_with(keys.decrypt(signing) if signing else [])[0]["jwk"]["kid"]
        yield Finding("ok", "keys", f"Receipts are signed with {kid}.")
    except Problem as problem:
        yield Finding("failed", "keys", problem.message)
    for path in (home.database, home.keys):
        if path.exists() and path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            yield Finding(
                "failed" if path.parent == home.path and path == home.keys else "warning",
                "permissions",
                f"Others can read {path}. Run chmod 600 on it.",
            )


def _database(home: Home, revision: str, stored: _Rows) -> Generator[Finding, None, str | None]:
    """Returns the signing keys, encrypted."""
    engine, name = create_engine(home), "PostgreSQL" if home.database_url else home.database
    try:
        with transaction(engine, writes=False) as connection:
            if not home.database_url and (damage := connection.scalar(sa.text("PRAGMA quick_check(1)"))) != "ok":
                raise Problem("invalid_home", f"{name} is damaged ({damage}). Restore it from a backup.")
            if revision != known_revisions()[-1]:
                yield Finding("ok", "database", f"{name} is in format {revision}, and is migrated at the next start.")
                return None
            stored |= {table: paging.rows(connection, table.select()) for table in (tool_names, tools)}
            state = "answers" if home.database_url else "is sound"
            yield Finding("ok", "database", f"{name} {state}. `counterfoil audit verify` checks its ledger.")
            signing: str | None = connection.scalar(sa.select(keyring.c.content))
            return signing
    finally:
        engine.dispose()


def _scratch(home: Home, path: Path, stored: _Rows, findings: list[Finding]) -> Home:
    """An empty home with the same keys, which the stored overrides need."""
    if any(finding.about == "keys" and finding.level == "ok" for finding in findings):
        return Home(path, keys_file=home.keys, keys_text=home.keys_text)
    stored.clear()
    return Home(path)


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
