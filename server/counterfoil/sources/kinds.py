"""The kinds of source. Nothing outside a kind's own module branches on it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from counterfoil.config.model import SourceConfig
from counterfoil.sources.supervisor import Connect, Source


@dataclass(frozen=True)
class SourceKind:
    connect: Connect
    why_unstartable: Callable[[SourceConfig], str | None] = lambda _: None
    """Finds a fault without starting the source, so that a reload or `config check` can report it."""
    supervisor: type[Source] = Source
    per_user_supervisor: type[Source] = Source


def _stdio() -> SourceKind:
    from counterfoil.sources.mcp import connection, process, protocols

    return SourceKind(connection.connect_mcp, process.why_unstartable, protocols.McpSource)


def _url() -> SourceKind:
    from counterfoil.sources.mcp import connection, per_user, protocols

    return SourceKind(
        connection.connect_mcp, supervisor=protocols.McpSource, per_user_supervisor=per_user.PerUserSource
    )


def _python() -> SourceKind:
    from counterfoil.sources import python

    return SourceKind(python.connect_python, python.why_unstartable)


def _openapi() -> SourceKind:
    from counterfoil.sources.openapi import connection

    return SourceKind(connection.connect_openapi, _why_no_document)


def _why_no_document(config: SourceConfig) -> str | None:
    if config.has_openapi_url or Path(str(config.openapi)).is_file():
        return None
    return f"the file {config.openapi} does not exist. Correct `openapi`"


# By `SourceConfig.kind`. Each is a function, so that a kind's libraries are loaded only if a config has that kind.
KINDS: dict[str, Callable[[], SourceKind]] = {
    "stdio": _stdio,
    "http": _url,
    "sse": _url,
    "python": _python,
    "openapi": _openapi,
}


def why_unstartable(config: SourceConfig) -> str | None:
    return config.assistant.why_stopped or KINDS[config.kind]().why_unstartable(config)
