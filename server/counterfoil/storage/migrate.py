"""Brings a database up to this version's tables."""

from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.storage.engine import transaction

if TYPE_CHECKING:
    from alembic.config import Config

_IN_WHEEL = Path(__file__).parent / "migrations"
MIGRATIONS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "alembic"


def known_revisions() -> list[str]:
    """Oldest first: a migration's file name starts with its revision."""
    return sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def migrate(engine: sa.Engine) -> None:
    known = known_revisions()
    with transaction(engine, writes=False) as connection:
        current = None
        if sa.inspect(connection).has_table("alembic_version"):
            current = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    if current == known[-1]:
        return
    if current is not None and current not in known:
        raise StorageError(f"The database is in format {current}, from a newer Counterfoil. Upgrade this one.")

    from alembic import command  # 12 MB that an up-to-date database never needs

    with transaction(engine, writes=True) as connection:
        command.upgrade(alembic_config(connection), "head")


def alembic_config(connection: sa.Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config
