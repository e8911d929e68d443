"""A model behind an HTTP server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import httpx2

from counterfoil.chat.events import ModelError, ModelRequest, error_message, incomplete_stream
from counterfoil.config.model import ModelApi, ModelConfig
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

MAX_EVENT_BYTES = 16 * 1024 * 1024
MAX_CONNECT_SECONDS = 10
DRAIN_SECONDS = 0.05
EVENTS_PER_TURN = 50
"""A burst of events is read without any waiting, so other callers are let in after this many."""
ANTHROPIC_VERSION = "2023-06-01"

_KEEP_ALIVE_EVENTS = ("ping", "keepalive")
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


class RemoteModel:
    """Implements `Backend`."""

    def __init__(self, api: ModelApi, config: ModelConfig) -> None:
        """This blocks, to load certificates."""
        self._config = config
        self._refused_fields: set[str] = set()
        self._http = httpx2.AsyncClient(
            headers=_own_headers(api, config),
            timeout=httpx2.Timeout(config.timeout_seconds, connect=min(config.timeout_seconds, MAX_CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=4),
        )

    async def stream(self, request: ModelRequest) -> AsyncGenerator[JsonObject]:
        with self._as_model_errors():
            response = await self._send(request, "text/event-stream")
            try:
                if "text/event-stream" not in response.headers.get("content-type", "").lower():
                    for each in request.as_chunks(await self._read_whole(response)):
                        yield each
                    return

                events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
                for number in count(1):
                    chunk = await self._next_chunk(events)
                    if chunk is None:
                        return
                    yield chunk
                    if number % EVENTS_PER_TURN == 0:
                        await asyncio.sleep(0)
            finally:
                await asyncio.shield(response.aclose())

    async def post(self, request: ModelRequest) -> JsonObject:
        with self._as_model_errors():
            response = await self._send(request, "application/json")
            try:
                return await self._read_whole(response)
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

    async def _next_chunk(self, events: AsyncIterator[httpx2.ServerSentEvent]) -> JsonObject | None:
        """None at the end. Comments and pings show only that the server is up, so they do not put off the timeout."""
        async with asyncio.timeout(self._config.timeout_seconds):
            async for event in events:
                data = event.data.strip()
                if data == "[DONE]":
                    await _drain(events)
                    return None
                if not data or event.event in _KEEP_ALIVE_EVENTS:
                    continue
                chunk = _parse(data)
                if event.event == "error" and "error" not in chunk:
                    return {"error": chunk}
                if chunk.get("type") not in _KEEP_ALIVE_EVENTS:
                    return chunk
        return None

    async def _read_whole(self, response: httpx2.Response) -> JsonObject:
        async with asyncio.timeout(self._config.timeout_seconds):  # A server may send spaces to keep the line open.
            return _parse(await response.aread())

    async def _send(self, request: ModelRequest, accept: str) -> httpx2.Response:
        body = {name: value for name, value in request.body.items() if name not in self._refused_fields}
        headers = {**request.headers, "Content-Type": "application/json", "Accept": accept}
        if "anthropic-beta" in headers and "anthropic-beta" in self._http.headers:  # It is a list, and both count.
            headers["anthropic-beta"] += f",{self._http.headers['anthropic-beta']}"
        url = self._url(request.path).copy_merge_params(request.query)
        http_request = self._http.build_request("POST", url, content=jsontext.dumps(body), headers=headers)
        response = await self._http.send(http_request, stream=True)
        if response.is_success:
            return response

        await response.aread()
        if response.status_code not in (400, 422):
            raise _error_of(response)
        refused = {name for name in request.optional_fields if name in body and name in response.text}
        if refused:
            self._refused_fields |= refused
            return await self._send(request, accept)
        other_body = request.other_body(body, response.text)
        if other_body:
            return await self._send(replace(request, body=other_body), accept)
        raise _error_of(response)

    def _url(self, path: str) -> httpx2.URL:
        base = httpx2.URL(self._config.base_url or "")
        return base.copy_with(path=f"{base.path.rstrip('/')}/{path}")

    @contextmanager
    def _as_model_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.TimeoutException, TimeoutError):
            message = f"The model was silent for {self._config.timeout_seconds:g} s ([model] timeout_seconds)."
            raise ModelError("provider_timeout", message, 504) from None
        except httpx2.ConnectError as error:
            message = f"The server at [model] base_url cannot be reached: {error}"
            raise ModelError("provider_unreachable", message) from None
        except httpx2.HTTPError:
            raise incomplete_stream() from None


def _own_headers(api: ModelApi, config: ModelConfig) -> httpx2.Headers:
    headers = httpx2.Headers({"Authorization": f"Bearer {config.api_key}"} if config.api_key else {})
    if api == "messages":
        headers["anthropic-version"] = ANTHROPIC_VERSION
    if api == "messages" and config.api_key:  # Servers differ in where they look for it.
        headers["x-api-key"] = config.api_key
    headers.update(config.headers)
    return headers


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
    headers = {name: response.headers[name] for name in _RETRY_HEADERS if name in response.headers}
    # A client that read the provider's own words on a refused key would doubt its token.
    passed_on = None if status in (401, 403) else jsontext.map_strings(body, logs.masked)
    return ModelError(code, message, status if 400 <= status < 600 else 502, headers, passed_on)
