"""Runs and chat turns."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import Field

from counterfoil.storage.rows.base import Row, json_field, partial_index


class RunRow(Row, table=True):
    __tablename__ = "runs"
    __table_args__ = (
        sa.Index(None, "client", "id"),
        partial_index("unclosed", "closed_at IS NULL", "client", "active_at"),
        sa.UniqueConstraint("client", "capturing"),
    )

    id: str = Field(primary_key=True)
    client: str
    subject: str
    captures: bool
    capturing: str | None
    """The subject, for as long as the run captures its calls."""
    terms: str | None
    """Encrypted, and dropped when the run closes."""
    shown: dict[str, Any] | None = json_field(nullable=True)
    """The terms, masked."""
    task_class: str
    task_reason: str
    answer: str | None
    withheld: list[str] | None = json_field(nullable=True)
    verdict: dict[str, Any] | None = json_field(nullable=True)
    created_at: datetime
    active_at: datetime
    closed_at: datetime | None = Field(index=True)


class RunCallRow(Row, table=True):
    """A call that a run's verdict rests on: one made in it, or an earlier one that it repeated."""

    __tablename__ = "run_calls"

    run: str = Field(primary_key=True, foreign_key="runs.id")
    call: str = Field(primary_key=True, foreign_key="calls.id")
    fits: list[int] = json_field()
    entry: int | None
    """The entry of the contract whose `max` it counts towards."""


class TurnRow(Row, table=True):
    """A chat request that can be resumed."""

    __tablename__ = "turns"
    __table_args__ = (sa.UniqueConstraint("client", "subject", "key"),)

    run: str = Field(primary_key=True, foreign_key="runs.id")
    client: str
    subject: str
    key: str | None
    fingerprint: str = Field(index=True)
    holder: str | None
    """The node and request that are working on it."""
    delivered: bool
    """Its caller got a reply or an error."""
    format: int
    checkpoint: str | None
    """Encrypted. Once it has expired, the row remains to keep its key from being run again."""
    saved_at: datetime
    expires_at: datetime | None = Field(index=True)


class StepRow(Row, table=True):
    """The call that answered one step of a chat turn, or a repeat that came with a key of its own."""

    __tablename__ = "steps"

    key: str = Field(primary_key=True)
    call: str = Field(foreign_key="calls.id")
    expires_at: datetime = Field(index=True)


class MemoryRow(Row, table=True):
    """Leads from an exchange in a client's chat history to the run that produced it."""

    __tablename__ = "memories"

    key: str = Field(primary_key=True)
    run: str = Field(foreign_key="runs.id")
    memo: str | None
    """Encrypted: what the history will not hold."""
    expires_at: datetime = Field(index=True)
