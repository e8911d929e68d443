"""Takes a client's answers to the node where their call waits, through SQL, and brings that node's reply back."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.store.calls import mark_delivered
from counterfoil.cluster.leases import Membership
from counterfoil.errors import StorageError
from counterfoil.mcp import store
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

POLL_SECONDS = 0.1
TAKEN_WITHIN_SECONDS = 5


class Relay:
    def __init__(
        self,
        database: Database,
        membership: Membership,
        serve: Callable[[JsonObject], Coroutine[None, None, JsonObject]],
        is_expecting: Callable[[], bool],
    ) -> None:
        """`serve` answers a request from another node. The table is polled only while `is_expecting`."""
        self._database = database
        self._membership = membership
        self._serve = serve
        self._is_expecting = is_expecting
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._listening: asyncio.Task[None] | None = None

    async def send(self, node: str, request: JsonObject) -> JsonObject | None:
        """The reply, or None if that node has certainly not had the request. Raises StorageError if it may have."""
        if not await self._database.read(lambda connection: self._membership.is_alive(connection, node)):
            return None
        round_id = clock.new_id("round")
        insert = partial(store.insert_round, round_id=round_id, node=node, request=self._encrypt(round_id, request))
        try:
            await self._database.write(insert, store.LOCKS)
            return await self._wait_for_reply(round_id, node)
        finally:
            # If the caller has hung up, this is also how the other node learns of it.
            self._database.write_behind(partial(store.delete_round, round_id=round_id), store.LOCKS)

    def note_delivery(self, call_id: str) -> None:
        """Only the node that holds the caller's connection knows that a result has reached it."""
        self._database.write_behind(partial(mark_delivered, call_id=call_id))

    def listen(self) -> None:
        if not self._listening or self._listening.done():
            self._listening = asyncio.create_task(self._listen())

    async def _wait_for_reply(self, round_id: str, node: str) -> JsonObject | None:
        def read(connection: sa.Connection) -> tuple[store.RoundState | None, bool]:
            return store.find_round(connection, round_id), self._membership.is_alive(connection, node)

        withdraw = partial(store.withdraw_round, round_id=round_id)
        deadline = time.monotonic() + TAKEN_WITHIN_SECONDS
        while True:
            await asyncio.sleep(POLL_SECONDS)
            state, is_alive = await self._database.read(read)
            if state and state.reply:
                return self._decrypt(round_id, state.reply)
            if not state or (state.is_taken and not is_alive):
                raise StorageError("The node that had the call has stopped.")
            is_overdue = not is_alive or time.monotonic() > deadline
            if not state.is_taken and is_overdue and await self._database.write(withdraw, store.LOCKS):
                return None

    async def _listen(self) -> None:
        while self._is_expecting() or self._serving:
            with suppress(StorageError):
                await self._poll()
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self) -> None:
        node = self._membership.node_id
        stored = await self._database.read(partial(store.rounds_for, node=node))
        for abandoned in self._serving.keys() - stored:
            self._serving.pop(abandoned).cancel()
        if not stored - self._serving.keys():
            return
        taken = await self._database.write(partial(store.take_rounds, node=node), store.LOCKS)
        for round_id, request in taken.items():
            self._serving[round_id] = asyncio.create_task(self._reply(round_id, request))

    async def _reply(self, round_id: str, request: str) -> None:
        reply = await self._serve(self._decrypt(round_id, request))
        encrypted = self._encrypt(round_id, reply)
        job = partial(store.store_reply, round_id=round_id, reply=encrypted)
        self._database.write_behind(job, store.LOCKS, size=len(encrypted))

    def _encrypt(self, round_id: str, content: JsonObject) -> str:
        """With the round's id, so that someone who can write to the database cannot replay an old round."""
        return self._database.keys.encrypt([round_id, content])

    def _decrypt(self, round_id: str, encrypted: str) -> JsonObject:
        encrypted_for, content = self._database.keys.decrypt(encrypted)
        if encrypted_for != round_id:
            raise StorageError("A stored round has been altered.")
        return dict(content)
