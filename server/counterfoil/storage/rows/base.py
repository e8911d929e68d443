"""What the models share."""

from typing import Any

import sqlalchemy as sa
from sqlmodel import Field, SQLModel


class Row(SQLModel):
    # Our own metadata: a Python source may use SQLModel too, in this process.
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        }
    )


BIG_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # there, only INTEGER keys count up by themselves


def json_field(*, nullable: bool = False) -> Any:
    return Field(sa_column=sa.Column(sa.JSON(none_as_null=True), nullable=nullable))


def partial_index(name: str, condition: str, *columns: str) -> sa.Index:
    """A query uses it only if it spells the condition out alike, with no parameter.

    Only the migration names `postgresql_where`: here, that would load the dialect into every gateway.
    """
    return sa.Index(f"ix_{name}", *columns, sqlite_where=sa.text(condition))
