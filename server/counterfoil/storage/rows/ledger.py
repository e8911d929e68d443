"""The ledger, the change log and the keys."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import Field

from counterfoil.storage.rows.base import BIG_INTEGER, Row, json_field


class LedgerRow(Row, table=True):
    __tablename__ = "ledger"
    __table_args__ = (sa.UniqueConstraint("kind", "record"),)

    id: int = Field(sa_column=sa.Column(BIG_INTEGER, primary_key=True))
    kind: str
    record: str
    digest: str
    body_digest: str | None
    tag: str
    """Shows that the gateway wrote this entry."""
    position: int | None = Field(sa_column=sa.Column(BIG_INTEGER, unique=True))
    """None until it is sealed."""
    position_tag: str | None


class CheckpointRow(Row, table=True):
    __tablename__ = "checkpoints"

    size: int = Field(sa_column=sa.Column(BIG_INTEGER, primary_key=True, autoincrement=False))
    signed: str


class ChangeRow(Row, table=True):
    __tablename__ = "changes"
    __table_args__ = (sa.Index(None, "target", "id"),)

    id: str = Field(primary_key=True)
    time: datetime
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None = json_field(nullable=True)
    after: dict[str, Any] | None = json_field(nullable=True)


class KeyringRow(Row, table=True):
    """There is only one."""

    __tablename__ = "keyring"

    id: int = Field(sa_column=sa.Column(sa.Integer(), primary_key=True, autoincrement=False))
    content: str
    """Encrypted: the signing key, and the public halves of those before it."""
