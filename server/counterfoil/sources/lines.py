"""Cuts a byte stream into lines, in bounded memory."""

from collections.abc import AsyncIterable, AsyncIterator

_KEPT = 256


async def lines(chunks: AsyncIterable[bytes], longest: int) -> AsyncIterator[tuple[bytes, bool]]:
    """Yields each line and whether it is whole. Of a longer line, only its two ends are kept."""
    pending = bytearray()
    whole = True
    async for chunk in chunks:
        pieces = chunk.split(b"\n")
        for index, piece in enumerate(pieces, start=1):
            pending += piece
            if len(pending) > longest:
                del pending[_KEPT:-_KEPT]
                whole = False
            if index < len(pieces):
                yield bytes(pending), whole
                pending, whole = bytearray(), True
    if pending:
        yield bytes(pending), whole
