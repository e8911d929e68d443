"""What the loop needs of a model."""

from collections.abc import AsyncGenerator
from typing import Protocol

from counterfoil.util.jsontext import JsonObject


class Backend(Protocol):
    def stream(self, request: JsonObject) -> AsyncGenerator[JsonObject]:
        """Takes a chat completion request and yields its chunks, both in OpenAI's format. Raises ModelError."""

    async def models(self) -> list[JsonObject]: ...

    async def close(self) -> None: ...
