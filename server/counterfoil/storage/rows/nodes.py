"""What running nodes tell each other."""

from datetime import datetime

import sqlalchemy as sa
from sqlmodel import Field

from counterfoil.storage.rows.base import Row


class LeaseRow(Row, table=True):
    """A node that is running. Only PostgreSQL has any: on SQLite, a lock on a file says so."""

    __tablename__ = "leases"

    node: str = Field(primary_key=True)
    place: str
    renewals: int = Field(sa_column=sa.Column(sa.BigInteger(), nullable=False))


class RoundRow(Row, table=True):
    """A caller's answer to a source's question, on its way to the node where the call waits, and the reply."""

    __tablename__ = "rounds"

    id: str = Field(primary_key=True)
    node: str = Field(index=True)
    request: str | None
    """Encrypted, as the reply is. None once that node has taken it."""
    reply: str | None
    expires_at: datetime = Field(index=True)


class CancelRow(Row, table=True):
    """A request that its caller has given up on."""

    __tablename__ = "cancels"

    key: str = Field(primary_key=True)
    time: datetime
    expires_at: datetime = Field(index=True)
