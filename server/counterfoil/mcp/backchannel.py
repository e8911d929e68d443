"""The way back to a caller. Messages go in order, and a slow caller never holds up a source."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, get_args

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from pydantic import BaseModel, ValidationError

from counterfoil.mcp import requests
from counterfoil.sources.base import Unanswered
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import mask_echoes

Context = ServerRequestContext[Any, Any]

_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
_BACKLOG = 1000


class Line:
    def __init__(self, context: Context, log_level: Callable[[Context], str | None]) -> None:
        """`log_level` gives the least that the caller wants to hear of, or None for nothing."""
        self.context = context
        """The request that is open now. Each round of an exchange brings another."""
        self.is_open = True
        self.is_relayed = False
        """The open request is on another node, which gets its reply and nothing else."""
        self._log_level = log_level
        self._backlog: deque[Callable[[], Awaitable[None]]] = deque(maxlen=_BACKLOG)
        self._sending: asyncio.Task[None] | None = None

    def has_gone(self) -> bool:
        return not self.is_open or (not self.is_relayed and requests.has_hung_up(self.context))

    def once_answered(self, then: Callable[[], None]) -> None:
        if not self.is_relayed:
            requests.once_answered(self.context, then)

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        if self.is_open and math.isfinite(progress):  # as JSON it would be null, which no client takes
            self._queue(lambda: self.context.session.report_progress(progress, total, message))

    def notify(self, method: str, params: JsonObject) -> None:
        least = self._log_level(self.context)
        if method == "notifications/message" and (not least or _LEVELS.index(params["level"]) < _LEVELS.index(least)):
            return
        if self.is_open or requests.is_legacy(self.context):  # a session has a stream of its own
            notice: Any = types.Notification[JsonObject, str](
                method=method, params=mask_echoes(params, logs.lasting_secrets())
            )
            related = self.context.request_id if self.is_open else None
            self._queue(lambda: self.context.session.send_notification(notice, related))

    async def ask(self, questions: JsonObject) -> JsonObject:
        """On the old protocol, as requests on the call's own stream."""
        answers, related = {}, ServerMessageMetadata(related_request_id=self.context.request_id)
        await self.flush()
        for key, question in questions.items():
            if self.has_gone():
                raise Unanswered("the client has gone")
            request: Any = types.Request[JsonObject | None, str](
                method=question["method"], params=question.get("params")
            )
            try:
                result = await self.context.session.send_request(request, _Answer, metadata=related)
            except (MCPError, ValidationError) as error:
                raise Unanswered(
                    f"the client refused: {getattr(error, 'message', 'its answer is not valid')}"
                ) from None
            answers[key] = result.model_dump()
        return answers

    async def flush(self) -> None:
        """So that a result does not overtake what came before it."""
        if self._sending and not self._sending.done():
            await asyncio.wait([self._sending])

    def _queue(self, send: Callable[[], Awaitable[None]]) -> None:
        if self.is_relayed:
            return
        self._backlog.append(send)
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._backlog:
            with suppress(Exception):  # the caller has gone
                await self._backlog.popleft()()


class _Answer(BaseModel, extra="allow"):
    pass
