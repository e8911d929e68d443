"""Clients, operators and their credentials."""

from datetime import datetime
from typing import Any

from sqlmodel import Field

from counterfoil.storage.rows.base import Row, json_field


class ClientRow(Row, table=True):
    __tablename__ = "clients"

    id: str = Field(primary_key=True)
    secret_sha256: str | None
    """None for a client that only holds tokens."""
    scope: str
    tools: list[str] | None = json_field(nullable=True)
    creators: list[str] = json_field()
    """The client that made this one, the one that made that, and so on."""
    created_at: datetime
    revoked_at: datetime | None
    registration: dict[str, Any] | None = json_field(nullable=True)
    """What a client that registered itself says about itself. None for one that an admin made."""
    expires_at: datetime | None = Field(index=True)
    """Set until an operator first consents to such a client."""
    operator: str | None
    """The first to consent, who acts under the bare id. None for a metadata document, which is nobody's own."""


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
    grant_id: str | None = Field(index=True)


class OperatorRow(Row, table=True):
    """A person who signs in. No client has the same name."""

    __tablename__ = "operators"

    id: str = Field(primary_key=True)
    password_hash: str | None
    scope: str
    tools: list[str] | None = json_field(nullable=True)
    creators: list[str] = json_field()
    created_at: datetime
    revoked_at: datetime | None


class LinkRow(Row, table=True):
    """A sign-in link that has not been used."""

    __tablename__ = "links"

    sha256: str = Field(primary_key=True)
    operator: str
    """Here and below, not a foreign key: the home's owner has no row."""
    expires_at: datetime = Field(index=True)


class SessionRow(Row, table=True):
    __tablename__ = "sessions"

    sha256: str = Field(primary_key=True)
    operator: str
    expires_at: datetime = Field(index=True)


class GrantRow(Row, table=True):
    """An operator's consent to a client, and the authorization code that it began with."""

    __tablename__ = "grants"

    id: str = Field(primary_key=True)
    client: str = Field(foreign_key="clients.id")
    operator: str = Field(index=True)
    scope: str
    audience: str
    code_sha256: str = Field(unique=True)
    code_challenge: str
    redirect_uri: str | None
    redeemed_at: datetime | None
    expires_at: datetime = Field(index=True)
    """The code's, and then that of the newest refresh token."""
    revoked_at: datetime | None


class RefreshTokenRow(Row, table=True):
    __tablename__ = "refresh_tokens"

    sha256: str = Field(primary_key=True)
    grant_id: str = Field(foreign_key="grants.id", ondelete="CASCADE", index=True)
    expires_at: datetime = Field(index=True)
    rotated_at: datetime | None
    """When it, or a sibling, was first used. The row stays, so that a later use is noticed."""


class ThrottleRow(Row, table=True):
    __tablename__ = "throttles"

    key: str = Field(primary_key=True)
    attempts: int
    expires_at: datetime = Field(index=True)
