"""The `Backend` interface, and the opening and closing of the configured model's backend."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import anyio

from counterfoil.chat.events import ModelRequest
from counterfoil.config.model import ModelApi, ModelConfig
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

    async def post(self, request: ModelRequest) -> JsonObject:
        """For a request whose reply is never streamed, such as a count of tokens. Raises ModelError."""

    async def models(self) -> list[JsonObject]: ...

    async def close(self) -> None: ...


@dataclass
class OpenModel:
    api: ModelApi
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
    async def use(self, api: ModelApi) -> AsyncIterator[OpenModel]:
        """The current model, which stays open until the block ends."""
        async with self._opening:
            model = await self._find_or_open(api)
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

    def _config_for(self, api: ModelApi) -> ModelConfig | None:
        config = self._current_config()
        return config.for_api(api) if config else None

    async def _find_or_open(self, api: ModelApi) -> OpenModel:
        if not self._current_config():
            raise Problem("no_model", _NO_MODEL)
        config = self._config_for(api)
        if not config:
            table = "[model]" if api == "chat_completions" else f"[model.{api}]"
            raise Problem("no_model", f"No server is configured for this API. Give one as base_url under {table}.")
        for model in self._models:
            if model.api == api and model.config == config:
                return model
        backend = await anyio.to_thread.run_sync(_open, api, config)
        model = OpenModel(api, config, backend)
        self._models.append(model)
        closer = asyncio.create_task(self._close_when_replaced(model))
        self._closers.add(closer)
        closer.add_done_callback(self._closers.discard)
        return model

    async def _close_when_replaced(self, model: OpenModel) -> None:
        while model.requests or model.config == self._config_for(model.api):  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_SECONDS)
        self._models.remove(model)
        await model.backend.close()


def _open(api: ModelApi, config: ModelConfig) -> Backend:
    # Imported here, so that a gateway with no model never loads them.
    if config.local:
        from counterfoil.chat.backends.local import LocalModel

        return LocalModel(config)
    from counterfoil.chat.backends.remote import RemoteModel

    return RemoteModel(api, config)
