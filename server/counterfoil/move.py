"""Moves a SQLite home into an empty PostgreSQL database: all of it, or nothing."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from counterfoil.cluster.node_files import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home, sync_to_disk
from counterfoil.ledger.audit import Audited, audit
from counterfoil.ledger.entries import Tampered
from counterfoil.storage.backup import NOTHING_MOVED, copy_to_postgresql, open_exclusively
from counterfoil.storage.database import Database
from counterfoil.storage.engine import open_engine, transaction
from counterfoil.util import clock


@dataclass(frozen=True)
class Moved:
    rows: dict[str, int]
    ledger: Audited | None
    kept: Path
    """Where the SQLite file now is."""


def move(home: Home, report: Callable[[str], None], *, verify: bool) -> Moved:
    """From the home's file to the database that its URL names. `report` is told of each step as it begins."""
    old_home = replace(home, database_url=None)
    with open_engine(home) as engine:
        _check_can_move(old_home)
        with closing(Database.existing(old_home)) as database:  # Opening it migrates it to this release's tables.
            engine.update_execution_options(keys=database.keys)

        with open_exclusively(old_home) as source:
            with transaction(engine, writes=True, no_timeout=True) as target:
                rows = copy_to_postgresql(source, target, report)
                report("Checking the ledger")
                ledger = _audit(target) if verify else None
                home.create()  # This marks the home as using PostgreSQL, which counts only once the file has gone.
            # After the commit. The other way round, a crash would leave the home on an empty database.
            kept = old_home.database.rename(old_home.path / f"moved-{clock.now():%Y%m%d-%H%M%S}.db")
    sync_to_disk(old_home.path)
    return Moved(rows, ledger, kept)


def _check_can_move(home: Home) -> None:
    if not home.database.exists():
        raise Problem("invalid_home", f"There is no SQLite file in {home.path} to move. Check --home.")
    servers = running_servers(home)
    if servers:
        raise Problem("home_in_use", f"A server is running on {home.path}, at {min(servers)}. Stop it. {NOTHING_MOVED}")


def _audit(target: sa.Connection) -> Audited:
    try:
        return audit(target, None, lambda _: None)
    except Tampered as fault:
        advice = "`counterfoil audit verify` checks the SQLite file, and --no-verify moves it as it is."
        raise Problem("ledger_broken", f"The ledger is not intact: {fault.message} {NOTHING_MOVED} {advice}") from None
