"""Tools and their names."""

from typing import Any

import sqlalchemy as sa
from sqlmodel import Field

from counterfoil.storage.rows.base import Row, json_field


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
    definition: dict[str, Any] = json_field()
    accepted: dict[str, Any] = json_field()
    hints: list[str] = json_field()
    declared: dict[str, Any] = json_field()
    overrides: dict[str, Any] = json_field()
    listed: bool
    revision: int
    fingerprint: str
    """Of all that a revision stands for, so that an edit to the config file makes a new one."""
    policy: dict[str, Any] = json_field()
    """The policy in force, masked: the `before` of the next change."""
