"""Sends the queued notices, beside the calls and never in their way. Each reaches its receivers at least once."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial

import httpx2
import sqlalchemy as sa

from counterfoil.notices import store
from counterfoil.notices.messages import Message, write_message
from counterfoil.notices.receivers import Receiver
from counterfoil.notices.sending import NotDelivered, new_client, send
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

MAX_FIRST_TRIES = 50
MAX_RETRIES = 20
"""How many of each may be on their way at once."""
LONGEST_DELAY = timedelta(hours=1)


def next_try(time: datetime, attempts: int, now: datetime) -> datetime | None:
    """For an event at `time`. The delay doubles from a second. None once it is time to give up."""
    if now - time > store.TRIED_FOR:
        return None
    return now + min(timedelta(seconds=2 ** min(attempts - 1, 20)), LONGEST_DELAY)


class Notifier:
    def __init__(
        self, database: Database, issuer: str, node_id: str, is_alive: Callable[[sa.Connection, str], bool]
    ) -> None:
        self._database = database
        self._issuer = issuer
        self._node_id = node_id
        self._is_alive = lambda connection, node: node == node_id or is_alive(connection, node)
        self._receivers: Sequence[Receiver] = ()
        self._http: httpx2.AsyncClient | None = None
        self._first_tries: set[asyncio.Task[None]] = set()
        self._retries: set[asyncio.Task[None]] = set()
        self._down_sources: set[str] = set()
        self._faults: dict[str, str] = {}

    def configure(self, receivers: Sequence[Receiver]) -> None:
        self._receivers = receivers
        wanted = {event for receiver in receivers for event in receiver.on}
        # In this order, so that a write in another thread never misses an event that both configs ask for.
        self._database.notice_events.update(wanted)
        self._database.notice_events.intersection_update(wanted)

    async def note_down_sources(self, names: set[str]) -> None:
        if "source_down" not in self._database.notice_events:
            return
        for name in sorted(names - self._down_sources):
            await self._database.write(partial(store.queue_source_down, source=name), store.LOCKS)
        self._down_sources = names

    async def send_due(self) -> None:
        """Starts to send what is due, and does not wait for the receivers."""
        if not self._receivers:
            return
        new = MAX_FIRST_TRIES - len(self._first_tries)
        retries = MAX_RETRIES - len(self._retries)
        due = await self._database.read(partial(store.find_due, is_alive=self._is_alive, new=new, retries=retries))
        if not due:
            return
        self._http = self._http or await new_client()
        for notice in await self._database.write(partial(store.claim, due=due, node=self._node_id), store.LOCKS):
            tasks = self._first_tries if notice["attempts"] == 1 else self._retries
            task = asyncio.create_task(self._send_to_all(notice))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def close(self) -> None:
        """What was on its way is sent again by the next node to run."""
        for task in (*self._first_tries, *self._retries):
            task.cancel()
        if self._http:
            await self._http.aclose()

    async def _send_to_all(self, notice: JsonObject) -> None:
        """To the receivers that the config has now, so that correcting a URL delivers what has been waiting."""
        event = notice["event"]
        message = write_message(notice["id"], event, notice["about"], notice["data"], notice["time"], self._issuer)
        fingerprint = self._database.keys.fingerprint
        wanted = {fingerprint(["receiver", each.url]): each for each in self._receivers if event in each.on}
        waiting = {key: receiver for key, receiver in wanted.items() if key not in notice["done"]}
        results = await asyncio.gather(*(self._try_sending(receiver, message) for receiver in waiting.values()))

        done = notice["done"] + [key for key, is_done in zip(waiting, results, strict=True) if is_done]
        due_at = None if all(results) else next_try(notice["time"], notice["attempts"], clock.now())
        if not due_at and not all(results):
            log.error("Gave up sending %s, of %s for %s.", notice["id"], event, notice["about"])
        self._database.write_behind(partial(store.record_attempt, notice=notice, done=done, due_at=due_at), store.LOCKS)

    async def _try_sending(self, receiver: Receiver, message: Message) -> bool:
        """False if it must be tried again. A lasting fault is logged once."""
        assert self._http
        try:
            await send(receiver, message, self._http)
        except NotDelivered as fault:
            if self._faults.get(receiver.url) != str(fault):
                again = "It is not tried again" if fault.is_final else "It will be tried again"
                log.warning("A notice to %s was not delivered: %s. %s.", receiver.name, fault, again)
            self._faults[receiver.url] = str(fault)
            return fault.is_final
        self._faults.pop(receiver.url, None)
        return True
