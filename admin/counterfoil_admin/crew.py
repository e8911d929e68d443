"""What this process knows of the other workers of its server. Without --workers, there are none."""

from contextlib import suppress

from counterfoil_admin.link import Link

parent: Link | None = None
others_starting = False


async def refresh_others() -> None:
    """To its users a server is one node, on which a revocation or a policy holds at once."""
    await _have_others("refresh")


async def flush_others() -> None:
    """So that a reader sees the calls that it has had answers to, whichever worker gave them."""
    await _have_others("catch_up")


async def _have_others(topic: str) -> None:
    if parent:
        with suppress(ConnectionError):
            await parent.ask("others", topic)
