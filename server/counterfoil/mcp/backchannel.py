"""Sends a caller the progress, log messages and questions that come from a source during its call.

Messages go in order, through a queue, so that a slow caller never holds up a source.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, get_args

from mcp import MCPError, types
from mcp.shared.message import ServerMessageMetadata
from pydantic import BaseModel, ValidationError

from counterfoil.mcp import requests
from counterfoil.mcp.requests import Context
from counterfoil.sources.base import Unanswered
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import mask_echoes

_LOG_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
MAX_QUEUED = 1000


class _AnyResult(BaseModel, extra="allow"):
    pass


class Backchannel:
    def __init__(self, context: Context, log_level: Callable[[Context], str | None]) -> None:
        """`log_level` returns the lowest level that the caller wants to hear of, or None for nothing."""
        self.context = context
        """The request that is open now. Each answer to a question arrives in a new one."""
        self.is_open = True
        self.is_relayed = False
        """The open request is on another node, which gets its reply and nothing else."""
        self._log_level = log_level
        self._queue: deque[Callable[[], Awaitable[None]]] = deque(maxlen=MAX_QUEUED)
        self._sending: asyncio.Task[None] | None = None

    def has_gone(self) -> bool:
        if not self.is_open:
            return True
        return not self.is_relayed and requests.has_hung_up(self.context)

    def once_answered(self, then: Callable[[], None]) -> None:
        if not self.is_relayed:
            requests.once_answered(self.context, then)

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if self.is_open and math.isfinite(progress):  # NaN would be written as null, which no client takes.
            self._enqueue(lambda: self.context.session.report_progress(progress, total, message))

    def notify(self, method: str, params: JsonObject) -> None:
        if method == "notifications/message" and not self._wants_log(params["level"]):
            return
        if not self.is_open and not requests.is_legacy(self.context):  # Only a session has a stream of its own.
            return
        masked = mask_echoes(params, logs.lasting_secrets())
        notification: Any = types.Notification[JsonObject, str](method=method, params=masked)
        related_id = self.context.request_id if self.is_open else None
        self._enqueue(lambda: self.context.session.send_notification(notification, related_id))

    async def ask(self, questions: JsonObject) -> JsonObject:
        """Puts questions to a legacy client, as requests on the call's own stream."""
        await self.flush()
        related = ServerMessageMetadata(related_request_id=self.context.request_id)
        answers = {}
        for key, question in questions.items():
            if self.has_gone():
                raise Unanswered("the client has gone")
            params = question.get("params")
            request: Any = types.Request[JsonObject | None, str](method=question["method"], params=params)
            try:
                result = await self.context.session.send_request(request, _AnyResult, metadata=related)
            except MCPError as error:
                raise Unanswered(f"the client refused: {error.message}") from None
            except ValidationError:
                raise Unanswered("the client refused: its answer is not valid") from None
            answers[key] = result.model_dump()
        return answers

    async def flush(self) -> None:
        """Waits for the queue, so that a result does not overtake the messages before it."""
        if self._sending and not self._sending.done():
            await asyncio.wait([self._sending])

    def _wants_log(self, level: str) -> bool:
        lowest = self._log_level(self.context)
        return lowest is not None and _LOG_LEVELS.index(level) >= _LOG_LEVELS.index(lowest)

    def _enqueue(self, send: Callable[[], Awaitable[None]]) -> None:
        if self.is_relayed:
            return
        self._queue.append(send)
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_queued())

    async def _send_queued(self) -> None:
        while self._queue:
            send = self._queue.popleft()
            with suppress(Exception):  # The caller has gone.
                await send()
