"""Reaches the other workers of `serve --workers`, through their supervisor. With one process, this does nothing."""

from contextlib import suppress
from typing import Any, Protocol


class Supervisor(Protocol):
    async def ask(self, topic: str, *arguments: Any) -> Any: ...


# A worker sets both of these as it starts.
supervisor: Supervisor | None = None
others_starting = False


async def refresh() -> None:
    """Has the others reread tokens, policies and keys, so that a change holds on every worker at once."""
    await _broadcast("refresh")


async def flush_writes() -> None:
    """Has the others write their pending traces, so that a reader sees every call that has been answered."""
    await _broadcast("flush_writes")


async def reload_config() -> None:
    """Has the others read the config again. Raises a Problem if one of them cannot."""
    if supervisor:
        await supervisor.ask("reload_others")


async def _broadcast(topic: str) -> None:
    if supervisor:
        with suppress(ConnectionError):
            await supervisor.ask("broadcast", topic)
