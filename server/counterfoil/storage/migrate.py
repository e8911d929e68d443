"""Brings a database up to this version's tables."""

from pathlib import Path

import sqlalchemy as sa

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home
from counterfoil.storage.engine import open_engine, transaction

_IN_WHEEL = Path(__file__).parent / "migrations"
MIGRATIONS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "alembic"


def known_revisions() -> list[str]:
    """Oldest first: a migration's file name starts with its revision."""
    return sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def current_revision(connection: sa.Connection) -> str | None:
    """None for an empty database. Raises if a later release has migrated it."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    current: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    if current is not None and current not in known_revisions():
        raise StorageError(f"The database is in format {current}, from a newer Counterfoil. Upgrade this one.")
    return current


def stored_revision(home: Home) -> str | None:
    """None where there is no database yet. Nothing is created."""
    home.check_database_is_named()
    if not home.database_url and not home.database.exists():
        return None
    with open_engine(home) as engine, transaction(engine, writes=False) as connection:
        return current_revision(connection)


def require_database(home: Home) -> None:
    if stored_revision(home) is not None:
        return
    if home.database_url:
        raise Problem("invalid_home", "There is no database at COUNTERFOIL_DATABASE_URL. Check it.")
    raise Problem("invalid_home", f"There is no database in {home.path}. Give --home.")


def migrate(engine: sa.Engine) -> None:
    with transaction(engine, writes=False) as connection:
        if current_revision(connection) == known_revisions()[-1]:
            return
    with transaction(engine, writes=True, no_timeout=True) as connection:
        upgrade(connection)


def upgrade(connection: sa.Connection) -> None:
    """Runs the missing migrations, in the caller's transaction."""
    # Alembic takes 12 MB, which a gateway with an up-to-date database never needs.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
