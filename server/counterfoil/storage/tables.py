"""The tables. Only portable types are used; every change needs a migration under alembic/versions."""

from datetime import datetime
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


def _json(*, nullable: bool = False) -> Any:
    return Field(sa_column=sa.Column(sa.JSON(none_as_null=True), nullable=nullable))


class ToolNameRow(Row, table=True):
    """A name, once given, stays with its tool."""

    __tablename__ = "tool_names"
    __table_args__ = (sa.UniqueConstraint("source", "prefix", "source_name"),)

    name: str = Field(primary_key=True)
    source: str
    prefix: str
    source_name: str


class ToolRow(Row, table=True):
    __tablename__ = "tools"

    source: str = Field(primary_key=True)
    source_name: str = Field(primary_key=True)
    name: str = Field(foreign_key="tool_names.name", unique=True)
    definition: dict[str, Any] = _json()
    accepted: dict[str, Any] = _json()
    hints: list[str] = _json()
    declared: dict[str, Any] = _json()
    overrides: dict[str, Any] = _json()
    listed: bool
    revision: int
    fingerprint: str
    """Of all that a revision stands for, so that an edit to the config file makes a new one."""
    policy: dict[str, Any] = _json()
    """The policy in force, masked: the `before` of the next change."""


class CallRow(Row, table=True):
    """A call and its trace. Ids sort by start time."""

    __tablename__ = "calls"
    __table_args__ = (
        sa.Index(None, "tool", "id"),
        sa.Index(None, "status", "id"),
        sa.Index(None, "client", "id"),
        sa.Index(None, "run", "id"),
    )

    id: str = Field(primary_key=True)
    node: str
    client: str
    subject: str
    run: str | None
    tool: str
    source: str | None
    action: bool
    policy: int | None
    status: str
    code: str | None
    message: str | None
    arguments_sha256: str | None
    receipt: str | None
    steps: list[dict[str, Any]] = _json()
    started_at: datetime
    duration_ms: float | None


class BodyRow(Row, table=True):
    """A call's bulky parts as masked JSON text. They stand apart so that they can expire."""

    __tablename__ = "bodies"

    call: str = Field(primary_key=True, foreign_key="calls.id")
    arguments: str
    source_arguments: str | None
    result: str | None


class ChangeRow(Row, table=True):
    __tablename__ = "changes"
    __table_args__ = (sa.Index(None, "target", "id"),)

    id: str = Field(primary_key=True)
    time: datetime
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None = _json(nullable=True)
    after: dict[str, Any] | None = _json(nullable=True)


class ClientRow(Row, table=True):
    __tablename__ = "clients"

    id: str = Field(primary_key=True)
    secret_sha256: str | None
    """None for a client that only holds tokens."""
    scope: str
    tools: list[str] | None = _json(nullable=True)
    creators: list[str] = _json()
    """The client that made this one, the one that made that, and so on."""
    created_at: datetime
    revoked_at: datetime | None


class TokenRow(Row, table=True):
    __tablename__ = "tokens"

    id: str = Field(primary_key=True)
    sha256: str = Field(unique=True)
    client: str = Field(foreign_key="clients.id", index=True)
    scope: str
    audience: str
    """The path of the resource that it was asked for; empty for all."""
    created_at: datetime
    expires_at: datetime = Field(index=True)
    revoked_at: datetime | None


tool_names = Row.metadata.tables["tool_names"]
tools = Row.metadata.tables["tools"]
calls = Row.metadata.tables["calls"]
bodies = Row.metadata.tables["bodies"]
changes = Row.metadata.tables["changes"]
clients = Row.metadata.tables["clients"]
tokens = Row.metadata.tables["tokens"]
