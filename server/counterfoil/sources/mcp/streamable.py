"""The SDK's Streamable HTTP transport, with a fast path: a tool call is posted in its own task, without the session.

The fast path reads only an answer that arrives whole and holds nothing but the reply. The SDK's code is handed any
other, so it is that code which reads an error, passes on a question, follows a redirect or resumes a stream.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

import anyio
import httpx2
import pydantic_core
from httpx2._sse import _SSEParser
from mcp import types
from mcp.client.streamable_http import RequestContext, StreamableHTTPTransport, StreamWriter, _InFlightPost
from mcp.shared._context_streams import create_context_streams
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.jsonrpc_dispatcher import cancelled_request_id_from_params
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from counterfoil.sources.base import LARGEST_MESSAGE
from counterfoil.sources.http_pool import HttpResponse
from counterfoil.sources.mcp.fast_path import FastPath, cancellation_of, encoded_call
from counterfoil.sources.mcp.http import SourceClient, already_sent
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_LOOP_TURNS_PER_NOTIFICATION = 3
_MEDIA_TYPES = ("application/json", "text/event-stream")
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)


class _Incoming:
    """Takes the source's messages in place of the session's stream. That gets all but a call's reply and progress."""

    def __init__(self, fast_path: FastPath, to_session: StreamWriter) -> None:
        self._fast_path = fast_path
        self._to_session = to_session

    async def send(self, item: SessionMessage | Exception) -> None:
        if isinstance(item, SessionMessage) and self._fast_path.takes(item.message, item.metadata):
            return
        with suppress(*_CLOSED):
            await self._to_session.send(item)
        # The SDK handles a notification in a task. It must get to run before the reply overtakes it.
        for _ in range(_LOOP_TURNS_PER_NOTIFICATION):
            await asyncio.sleep(0)

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        await self._to_session.aclose()


class StreamableHttp(FastPath, StreamableHTTPTransport):
    def __init__(self, url: str) -> None:
        FastPath.__init__(self)
        StreamableHTTPTransport.__init__(self, url, max_sse_event_size=LARGEST_MESSAGE, keep_open_on_network_error=True)

    @asynccontextmanager
    async def streams(self, opening: AbstractAsyncContextManager[SourceClient]) -> AsyncIterator[Any]:
        """What `streamable_http_client` does, which takes no subclass of the transport."""
        to_session, from_source = create_context_streams[SessionMessage | Exception](0)
        to_source, from_session = create_context_streams[SessionMessage](0)
        self._incoming = cast(StreamWriter, _Incoming(self, to_session))
        self._to_source = to_source

        def listen() -> None:
            group.start_soon(self.handle_get_stream, client, self._incoming)

        async with (
            opening as client,
            to_session,
            from_source,
            to_source,
            from_session,
            anyio.create_task_group() as group,
        ):
            self._client = client
            self._group = group
            group.start_soon(self.post_writer, client, from_session, self._incoming, to_source, listen, group)
            try:
                yield from_source, to_source
            finally:
                self.close()
                await self.terminate_session(client)
                group.cancel_scope.cancel()

    async def _send_request(self, number: int, params: JsonObject, headers: dict[str, str]) -> None:
        if not self._client.has_fixed_headers:
            await self._post_through_sdk(number, params, headers)
            return
        try:
            response = await self._client.post_directly(self._prepare_headers() | headers, encoded_call(number, params))
            reply = await _lone_reply(response, number)
        except httpx2.TransportError as error:
            with already_sent(error):
                await self._post_through_sdk(number, params, headers)
            return
        if reply:
            response.finish()
            self.takes(reply)
            return
        with already_sent(response):
            await self._post_through_sdk(number, params, headers)

    async def _post_through_sdk(self, number: int, params: JsonObject, headers: dict[str, str]) -> None:
        request = types.JSONRPCRequest(jsonrpc="2.0", id=number, method="tools/call", params=params)
        metadata = ClientMessageMetadata(headers=headers)
        context = RequestContext(self._client, self.session_id, SessionMessage(request), metadata, self._incoming)
        post = _InFlightPost(anyio.CancelScope(), modern=self._protocol_version_header in MODERN_PROTOCOL_VERSIONS)
        self._in_flight_posts[number] = post
        try:
            await self._run_request_post(partial(self._handle_post_request, context), post, number)
        except (httpx2.RequestError, PerRequestError) as error:
            await self._report_send_error(context, error)
        self._fail_if_waiting(number, "its answer is for another request")

    def _abandon(self, number: int) -> None:
        async def notify() -> None:
            notice = types.JSONRPCNotification.model_validate(cancellation_of(number))
            with suppress(*_CLOSED):
                await self._to_source.send(SessionMessage(notice))

        if not self._is_closed:
            self._group.start_soon(notify)

    def _consume_modern_cancellation(self, session_message: SessionMessage) -> bool:
        """On the old protocol, the SDK cancels a request but would leave its connection open."""
        message = session_message.message
        if isinstance(message, types.JSONRPCNotification) and message.method == "notifications/cancelled":
            number = cancelled_request_id_from_params(message.params)
            if number in self._in_flight_posts:
                self._in_flight_posts[number].scope.cancel()
        return super()._consume_modern_cancellation(session_message)


async def _lone_reply(response: HttpResponse, number: int) -> types.JSONRPCResponse | None:
    """The result of call `number`, if the first chunk holds that and nothing else. The body is left unread."""
    media_type = response.media_type
    if response.status != 200 or media_type not in _MEDIA_TYPES or "Set-Cookie" in response.headers:
        return None
    chunk = await response.read_chunk()
    response.put_back(chunk)
    text = jsontext.scrub_wire(chunk).decode()
    if media_type == "text/event-stream":
        events = list(_SSEParser().decode(text))
        if len(events) != 1 or events[0].event != "message":
            return None
        text = events[0].data
    elif response.is_compressed or not response.content.at_eof():
        return None
    try:
        reply = types.jsonrpc_message_adapter.validate_python(pydantic_core.from_json(text), by_name=False)
    except ValueError:
        return None
    return reply if isinstance(reply, types.JSONRPCResponse) and reply.id == number else None
