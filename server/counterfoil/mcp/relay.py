"""Takes a round of `input_required` to the node where its call waits, through SQL, and brings the reply back."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.store.calls import mark_delivered
from counterfoil.cluster.leases import Membership
from counterfoil.errors import StorageError
from counterfoil.storage.database import Database
from counterfoil.storage.tables import rounds
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

Attend = Callable[[JsonObject], Coroutine[None, None, JsonObject]]

_POLL_SECONDS = 0.1
_TAKEN_WITHIN_SECONDS = 5
_KEPT_FOR = timedelta(hours=25)  # past any call's timeout
_LOCKS = ["rounds"]


class Relay:
    def __init__(
        self, database: Database, membership: Membership, attend: Attend, is_expecting: Callable[[], bool]
    ) -> None:
        """`attend` serves a round that has come from another node, and rounds are looked for while `is_expecting`."""
        self._database = database
        self._membership = membership
        self._attend = attend
        self._is_expecting = is_expecting
        self._attending: dict[str, asyncio.Task[None]] = {}
        self._listening: asyncio.Task[None] | None = None

    async def send(self, node: str, request: JsonObject) -> JsonObject | None:
        """The reply, or None if that node has certainly not had the request. Raises StorageError if it may have."""
        round_id = clock.new_id("round")
        this, deadline = rounds.c.id == round_id, time.monotonic() + _TAKEN_WITHIN_SECONDS
        row = {"id": round_id, "node": node, "expires_at": clock.now() + _KEPT_FOR}
        row["request"] = self._database.keys.encrypt([round_id, request])

        take_back = rounds.delete().where(this, rounds.c.request.is_not(None))

        def look(connection: sa.Connection) -> tuple[bool, bool, str | None]:
            if not (found := connection.execute(sa.select(rounds.c.request, rounds.c.reply).where(this)).first()):
                return False, True, None
            return self._membership.is_alive(connection, node), found.request is None, found.reply

        if not await self._database.read(lambda connection: self._membership.is_alive(connection, node)):
            return None
        try:
            await self._database.write(lambda connection: connection.execute(rounds.insert(), row), _LOCKS)
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                is_alive, is_taken, reply = await self._database.read(look)
                if reply:
                    return self._opened(round_id, reply)
                if is_taken and not is_alive:
                    raise StorageError("The node that had the call has stopped.")
                is_overdue = not is_taken and (not is_alive or time.monotonic() > deadline)
                if is_overdue and await self._database.write(lambda c: c.execute(take_back).rowcount > 0, _LOCKS):
                    return None
        finally:  # which also tells the other node if the caller has hung up
            self._database.write_behind(lambda connection: connection.execute(rounds.delete().where(this)), _LOCKS)

    def confirm(self, call_id: str) -> None:
        """Only the node that holds the caller's connection knows that an outcome has reached it."""
        self._database.write_behind(partial(mark_delivered, call_id=call_id))

    def listen(self) -> None:
        if not self._listening or self._listening.done():
            self._listening = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        database, ours = self._database, rounds.c.node == self._membership.node_id

        def take(connection: sa.Connection) -> list[tuple[str, str]]:
            new = (ours, rounds.c.request.is_not(None))
            taken = connection.execute(sa.select(rounds.c.id, rounds.c.request).where(*new)).tuples().all()
            connection.execute(rounds.update().where(*new), {"request": None})
            return list(taken)

        while self._is_expecting() or self._attending:
            with suppress(StorageError):
                standing = set(await database.read(lambda c: c.scalars(sa.select(rounds.c.id).where(ours)).all()))
                for abandoned in self._attending.keys() - standing:
                    self._attending.pop(abandoned).cancel()
                for round_id, request in (
                    await database.write(take, _LOCKS) if standing - self._attending.keys() else ()
                ):
                    self._attending[round_id] = asyncio.create_task(self._reply(round_id, request))
            await asyncio.sleep(_POLL_SECONDS)

    async def _reply(self, round_id: str, request: str) -> None:
        reply = self._database.keys.encrypt([round_id, await self._attend(self._opened(round_id, request))])
        answered = rounds.update().where(rounds.c.id == round_id).values(reply=reply)
        self._database.write_behind(lambda connection: connection.execute(answered), _LOCKS, size=len(reply))

    def _opened(self, round_id: str, encrypted: str) -> JsonObject:
        """Bound to its row, so that someone who can write to the database cannot play an old one again."""
        sealed_for, content = self._database.keys.decrypt(encrypted)
        if sealed_for != round_id:
            raise StorageError("A stored round has been altered.")
        return dict(content)
