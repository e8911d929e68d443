"""A model behind an HTTP server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress

import httpx2

from counterfoil.chat.events import ModelError, ModelRequest, error_message, incomplete_stream
from counterfoil.config.model import ModelConfig
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

MAX_EVENT_BYTES = 16 * 1024 * 1024
MAX_CONNECT_SECONDS = 10
DRAIN_SECONDS = 0.05


class RemoteModel:
    """Implements `Backend`."""

    def __init__(self, config: ModelConfig) -> None:
        """This blocks, to load certificates."""
        self._config = config
        self._refused_fields: set[str] = set()
        authorization = {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
        self._http = httpx2.AsyncClient(
            headers=authorization | config.headers,
            timeout=httpx2.Timeout(config.timeout_seconds, connect=min(config.timeout_seconds, MAX_CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=4),
        )

    async def stream(self, request: ModelRequest) -> AsyncGenerator[JsonObject]:
        with self._as_model_errors():
            response = await self._send(request)
            try:
                if "text/event-stream" not in response.headers.get("content-type", "").lower():
                    for chunk in request.as_chunks(_parse(await response.aread())):
                        yield chunk
                    return

                events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
                async for event in events:
                    data = event.data.strip()
                    if data == "[DONE]":
                        await _drain(events)
                    elif data and event.event == "error":
                        yield {"error": _parse(data)}
                    elif data:
                        yield _parse(data)
            finally:
                await asyncio.shield(response.aclose())

    async def models(self) -> list[JsonObject]:
        with self._as_model_errors():
            response = await self._http.get(self._url("models"))
        if not response.is_success:
            raise _error_of(response)
        listed = _parse(response.content).get("data")
        if not isinstance(listed, list):
            return []
        return [model for model in listed if isinstance(model, dict)]

    async def close(self) -> None:
        await self._http.aclose()

    async def _send(self, request: ModelRequest) -> httpx2.Response:
        body = {name: value for name, value in request.body.items() if name not in self._refused_fields}
        headers = {"Content-Type": "application/json", "Accept": "text/event-stream"}
        url = self._url(request.path)
        http_request = self._http.build_request("POST", url, content=jsontext.dumps(body), headers=headers)
        response = await self._http.send(http_request, stream=True)
        if response.is_success:
            return response

        await response.aread()
        refused = {name for name in request.optional_fields if name in body and name in response.text}
        if refused and response.status_code in (400, 422):
            self._refused_fields |= refused
            return await self._send(request)
        raise _error_of(response)

    def _url(self, path: str) -> httpx2.URL:
        base = httpx2.URL(self._config.base_url or "")
        return base.copy_with(path=f"{base.path.rstrip('/')}/{path}")

    @contextmanager
    def _as_model_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            message = f"The model was silent for {self._config.timeout_seconds:g} s ([model] timeout_seconds)."
            raise ModelError("provider_timeout", message, 504) from None
        except httpx2.ConnectError as error:
            message = f"The server at [model] base_url cannot be reached: {error}"
            raise ModelError("provider_unreachable", message) from None
        except httpx2.HTTPError:
            raise incomplete_stream() from None


async def _drain(events: AsyncIterator[object]) -> None:
    """A connection can be used again only if its response was read to the end. That is worth a moment, but no more."""
    with suppress(TimeoutError, httpx2.HTTPError):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in events:
                pass


def _parse(data: str | bytes) -> JsonObject:
    with suppress(ValueError):
        text = data if isinstance(data, str) else data.decode()
        value = jsontext.loads(text)
        if isinstance(value, dict):
            return value
    raise ModelError("provider_error", "The model's server sent something other than JSON. Check [model] base_url.")


def _error_of(response: httpx2.Response) -> ModelError:
    status = response.status_code
    body = jsontext.embedded(response.text)
    message = f"The model's server answered {status}: {error_message(body or response.text[:200])}"
    if status in (401, 403):
        message += " That is about [model] api_key, and not about your token."

    # The provider's code is kept, because clients act on codes such as context_length_exceeded.
    code = "provider_error"
    error = body.get("error") if isinstance(body, dict) else None
    if isinstance(error, dict) and isinstance(error.get("code"), str):
        code = logs.masked(error["code"])[:100]
    if not 400 <= status < 600:
        status = 502
    return ModelError(code, message, status, response.headers.get("retry-after"))
