"""A model behind any OpenAI-compatible server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress

import httpx2

from counterfoil.chat.assembly import incomplete, message_in
from counterfoil.chat.output import ModelError
from counterfoil.config.model import ModelConfig
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_LARGEST_EVENT = 16 * 1024 * 1024


class RemoteModel:
    def __init__(self, config: ModelConfig) -> None:
        """This blocks, to load certificates."""
        self._config = config
        self._asks_for_usage = True
        self._http = httpx2.AsyncClient(
            headers=({"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}) | config.headers,
            timeout=httpx2.Timeout(config.timeout_seconds, connect=min(config.timeout_seconds, 10)),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=4),
        )

    async def stream(self, request: JsonObject) -> AsyncGenerator[JsonObject]:
        with self._translating():
            response = await self._send(request)
            try:
                if "text/event-stream" not in response.headers.get("content-type", "").lower():
                    yield _as_chunk(_parsed(await response.aread()))
                    return
                events = aiter(httpx2.EventSource(response, _LARGEST_EVENT))
                async for event in events:
                    if event.data.strip() == "[DONE]":
                        await _read_out(events)
                    elif event.data.strip():
                        chunk = _parsed(event.data)
                        yield {"error": chunk} if event.event == "error" else chunk
            finally:
                await asyncio.shield(response.aclose())

    async def models(self) -> list[JsonObject]:
        with self._translating():
            response = await self._http.get(self._url("models"))
        if not response.is_success:
            raise _refused(response)
        listed = _parsed(response.content).get("data")
        return [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []

    async def close(self) -> None:
        await self._http.aclose()

    async def _send(self, request: JsonObject) -> httpx2.Response:
        body = {key: value for key, value in request.items() if key != "stream_options" or self._asks_for_usage}
        headers = {"Content-Type": "application/json", "Accept": "text/event-stream"}
        sent = self._http.build_request(
            "POST", self._url("chat/completions"), content=jsontext.dumps(body), headers=headers
        )
        response = await self._http.send(sent, stream=True)
        if response.is_success:
            return response
        await response.aread()
        if response.status_code in (400, 422) and "stream_options" in body and "stream_options" in response.text:
            self._asks_for_usage = False  # a server that refuses the option sends usage unasked, or never
            return await self._send(request)
        raise _refused(response)

    def _url(self, path: str) -> httpx2.URL:
        base = httpx2.URL(self._config.base_url or "")
        return base.copy_with(path=f"{base.path.rstrip('/')}/{path}")

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            message = f"The model was silent for {self._config.timeout_seconds:g} s ([model] timeout_seconds)."
            raise ModelError("provider_timeout", message, 504) from None
        except httpx2.ConnectError as error:
            raise ModelError(
                "provider_unreachable", f"The server at [model] base_url cannot be reached: {error}"
            ) from None
        except httpx2.HTTPError:
            raise incomplete() from None


async def _read_out(events: AsyncIterator[object]) -> None:
    """A body that is read to its end leaves its connection fit for the next request. That is not worth a wait."""
    with suppress(TimeoutError, httpx2.HTTPError):
        async with asyncio.timeout(0.05):
            async for _ in events:
                pass


def _parsed(data: str | bytes) -> JsonObject:
    with suppress(ValueError):
        data = data if isinstance(data, str) else data.decode()
        if isinstance(value := jsontext.loads(data), dict):
            return value
    raise ModelError("provider_error", "The model's server sent something other than JSON. Check [model] base_url.")


def _as_chunk(reply: JsonObject) -> JsonObject:
    """For a server that answers in one piece although it was asked to stream."""
    choices = []
    for choice in reply["choices"] if isinstance(reply.get("choices"), list) else ():
        if isinstance(choice, dict) and isinstance(delta := choice.pop("message", None), dict):
            for index, call in enumerate(delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else ()):
                if isinstance(call, dict):
                    call["index"] = index
            choices.append(choice | {"delta": delta})
    return reply | {"object": "chat.completion.chunk", "choices": choices}


def _refused(response: httpx2.Response) -> ModelError:
    status, body = response.status_code, jsontext.embedded(response.text)
    error = body.get("error") if isinstance(body, dict) else None
    # Clients act on a provider's code, such as context_length_exceeded.
    code = error["code"] if isinstance(error, dict) and isinstance(error.get("code"), str) else "provider_error"
    hint = " That is about [model] api_key, and not about your token." if status in (401, 403) else ""
    message = f"The model's server answered {status}: {message_in(body or response.text[:200])}{hint}"
    return ModelError(
        logs.masked(code)[:100], message, status if 400 <= status < 600 else 502, response.headers.get("retry-after")
    )
