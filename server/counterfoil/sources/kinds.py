"""The kinds of source. Nothing outside a kind's own module branches on it."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from counterfoil.config.model import SourceConfig
from counterfoil.sources import python
from counterfoil.sources.base import Connection
from counterfoil.sources.mcp import process
from counterfoil.sources.mcp.connection import connect_mcp
from counterfoil.sources.mcp.per_user import PerUserSource
from counterfoil.sources.mcp.protocols import McpSource
from counterfoil.sources.supervisor import Connect, Source


@dataclass(frozen=True)
class SourceKind:
    connect: Connect
    why_unstartable: Callable[[SourceConfig], str | None] = lambda _: None
    """Finds a fault without starting the source, so that a reload or `config check` can report it."""
    supervisor: type[Source] = Source
    per_user_supervisor: type[Source] = Source


def _connect_openapi(name: str, config: SourceConfig, *_callbacks: object) -> AbstractAsyncContextManager[Connection]:
    from counterfoil.sources.openapi.connection import connect_openapi  # Most configs need no YAML parser.

    return connect_openapi(name, config)


def _why_no_document(config: SourceConfig) -> str | None:
    if config.has_openapi_url or Path(str(config.openapi)).is_file():
        return None
    return f"the file {config.openapi} does not exist. Correct `openapi`"


# By `SourceConfig.kind`.
KINDS = {
    "stdio": SourceKind(connect_mcp, process.why_unstartable, McpSource),
    "http": SourceKind(connect_mcp, supervisor=McpSource, per_user_supervisor=PerUserSource),
    "sse": SourceKind(connect_mcp, supervisor=McpSource, per_user_supervisor=PerUserSource),
    "python": SourceKind(python.connect_python, python.why_unstartable),
    "openapi": SourceKind(_connect_openapi, _why_no_document),
}


def why_unstartable(config: SourceConfig) -> str | None:
    return config.assistant.why_stopped or KINDS[config.kind].why_unstartable(config)
