"""The `Backend` interface, and the opening and closing of the configured model's backend."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import anyio

from counterfoil.chat.events import ModelRequest
from counterfoil.config.model import ModelConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject

_CHECK_SECONDS = 0.5
_NO_MODEL = (
    "No model is configured. Add this to counterfoil.toml, then run `counterfoil sources reload`: "
    '[model] base_url = "http://127.0.0.1:11434/v1" (any OpenAI-compatible server), with api_key if it needs one.'
)


class Backend(Protocol):
    def stream(self, request: ModelRequest) -> AsyncGenerator[JsonObject]:
        """Yields the reply's chunks, in the request's dialect. Raises ModelError."""

    async def models(self) -> list[JsonObject]: ...

    async def close(self) -> None: ...


@dataclass
class OpenModel:
    config: ModelConfig
    backend: Backend
    requests: int = 0
    """How many are using it now."""


class Backends:
    """A reload can replace the model. The old one stays open until its last request has finished."""

    def __init__(self, current_config: Callable[[], ModelConfig | None]) -> None:
        self._current_config = current_config
        self._models: list[OpenModel] = []
        self._opening = asyncio.Lock()
        self._closers: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[OpenModel]:
        """The current model, which stays open until the block ends."""
        async with self._opening:
            model = await self._find_or_open()
            model.requests += 1
        try:
            yield model
        finally:
            model.requests -= 1

    async def close(self) -> None:
        for closer in self._closers:
            closer.cancel()
        while self._models:
            await self._models.pop().backend.close()

    async def _find_or_open(self) -> OpenModel:
        config = self._current_config()
        if not config:
            raise Problem("no_model", _NO_MODEL)
        for model in self._models:
            if model.config == config:
                return model
        backend = await anyio.to_thread.run_sync(_open, config)
        model = OpenModel(config, backend)
        self._models.append(model)
        closer = asyncio.create_task(self._close_when_replaced(model))
        self._closers.add(closer)
        closer.add_done_callback(self._closers.discard)
        return model

    async def _close_when_replaced(self, model: OpenModel) -> None:
        while model.requests or model.config == self._current_config():  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_SECONDS)
        self._models.remove(model)
        await model.backend.close()


def _open(config: ModelConfig) -> Backend:
    # Imported here, so that a gateway with no model never loads them.
    if config.local:
        from counterfoil.chat.backends.local import LocalModel

        return LocalModel(config)
    from counterfoil.chat.backends.remote import RemoteModel

    return RemoteModel(config)
