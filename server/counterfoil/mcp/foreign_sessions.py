"""Serves legacy clients whose session was opened on another node.

Without sticky routing, their requests reach any node. Here they are served as if they had no session.
"""

from collections.abc import AsyncIterator

from mcp.shared.subscriptions import event_to_notification
from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from counterfoil.mcp import requests
from counterfoil.mcp.sessions import Sessions
from counterfoil.sources.base import wire_form
from counterfoil.util import jsontext

MAX_REMEMBERED = 20_000
_SESSION_HEADER = requests.SESSION_ID.encode()


class ForeignSessions:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._is_deleted: dict[str, bool] = {}
        """This node's own sessions, even after they have ended: for those, the protocol wants a 404."""

    def noting_new_session(self, send: Send) -> Send:
        """Wraps `send` to remember each session id that the SDK hands out."""

        async def send_and_note(message: Message) -> None:
            session_id = dict(message.get("headers", ())).get(_SESSION_HEADER)
            if session_id:
                self._is_deleted.setdefault(session_id.decode(), False)
            if len(self._is_deleted) > MAX_REMEMBERED:
                oldest = next(iter(self._is_deleted))
                del self._is_deleted[oldest]
            await send(message)

        return send_and_note

    async def strip_if_foreign(self, scope: Scope) -> bool:
        """If the request names a session that this node cannot serve, removes that header and returns True."""
        headers = requests.headers_of(scope)
        session_id = headers.get(requests.SESSION_ID)
        if session_id is None or await self._serves(session_id, scope["method"]):
            return False
        scope["headers"] = [header for header in scope["headers"] if header[0] != _SESSION_HEADER]
        del headers[requests.SESSION_ID]
        return True

    async def _serves(self, session_id: str, method: str) -> bool:
        if session_id not in self._is_deleted and session_id not in self._sessions.open:
            return False
        is_deleted = self._is_deleted.get(session_id) or method == "DELETE"
        self._is_deleted[session_id] = is_deleted
        if method != "GET" or is_deleted:
            return True
        # A session's notifications start with its `initialized`, and that may have gone to another node.
        return await self._sessions.wait_for_session(session_id) is not None


async def stream_notifications(sessions: Sessions, scope: Scope, receive: Receive, send: Send) -> None:
    """Answers the GET of a legacy client that has no session here."""

    async def events() -> AsyncIterator[dict[str, str]]:
        while True:
            notification = wire_form(event_to_notification(await queue.next(), {}))
            yield {"event": "message", "data": jsontext.dumps({"jsonrpc": "2.0", **notification})}

    with sessions.events_for(scope["auth"]) as queue:
        await EventSourceResponse(events())(scope, receive, send)
