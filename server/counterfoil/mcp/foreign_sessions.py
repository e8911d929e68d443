"""Old-protocol clients whose session is on another node. With no sticky routing, they get all that needs no session."""

from collections.abc import AsyncIterator

from mcp.shared.subscriptions import event_to_notification
from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from counterfoil.mcp import requests
from counterfoil.mcp.sessions import Sessions
from counterfoil.sources.base import wire_form
from counterfoil.util import jsontext

_REMEMBERED = 20_000


class Guests:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._is_deleted: dict[str, bool] = {}
        """Our own sessions, even after they have ended: for those, the protocol wants a 404."""

    def noting_session(self, send: Send) -> Send:
        async def send_noted(message: Message) -> None:
            if session := dict(message.get("headers", ())).get(requests.SESSION_ID.encode()):
                self._is_deleted.setdefault(session.decode(), False)
                if len(self._is_deleted) > _REMEMBERED:
                    del self._is_deleted[next(iter(self._is_deleted))]
            await send(message)

        return send_noted

    async def admit(self, scope: Scope) -> bool:
        """Whether this is a guest's request. If so, it no longer names a session."""
        headers = requests.headers_of(scope)
        if (session := headers.get(requests.SESSION_ID)) is None:
            return False
        if session in self._is_deleted or session in self._sessions.open:
            self._is_deleted[session] = self._is_deleted.get(session) or scope["method"] == "DELETE"
            # Notices begin with `initialized`, and that may have gone to another node.
            if scope["method"] != "GET" or self._is_deleted[session] or await self._sessions.is_held(session):
                return False
        scope["headers"] = [header for header in scope["headers"] if header[0] != requests.SESSION_ID.encode()]
        del headers[requests.SESSION_ID]
        return True


async def send_notices(sessions: Sessions, scope: Scope, receive: Receive, send: Send) -> None:
    """The stream of an old-protocol client that has no session here."""

    async def events() -> AsyncIterator[dict[str, str]]:
        while True:
            notice = wire_form(event_to_notification(await notices.next(), {}))
            yield {"event": "message", "data": jsontext.dumps({"jsonrpc": "2.0", **notice})}

    with sessions.hearing(scope["auth"]) as notices:
        await EventSourceResponse(events())(scope, receive, send)
