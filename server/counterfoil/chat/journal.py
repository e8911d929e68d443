"""A turn's run and checkpoint in SQL. Nothing is written until something depends on it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.store import calls as calls_store
from counterfoil.calls.store import runs as runs_store
from counterfoil.chat import store
from counterfoil.chat.checkpoint import Checkpoint, Step, read_checkpoint, unusable
from counterfoil.cluster.leases import Membership
from counterfoil.errors import Problem
from counterfoil.runs.store import Standing, close_run, closed
from counterfoil.storage.database import Database
from counterfoil.storage.tables import calls, runs
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.terms import RunTerms

_WAIT_SECONDS = 600


class Journal:
    def __init__(
        self,
        database: Database,
        membership: Membership,
        run: JsonObject,
        key: str | None,
        fingerprint: str,
        unanswered_key: str,
    ) -> None:
        """`run` is a draft, which gives way to the run of an earlier request if that is resumed."""
        self.run = run
        self.checkpoint = Checkpoint(run=run["id"])
        self.is_stored = False
        self.is_resumed = False
        self._database = database
        self._membership = membership
        self._key = key
        self._fingerprint = fingerprint
        self._holder = f"{membership.node_id} {secrets.token_hex(8)}"
        self._unanswered_key = unanswered_key
        self._has_turn = False
        self._saving = asyncio.Lock()

    async def find_earlier(self) -> JsonObject | None:
        database = self._database
        if self._key is not None:
            return await database.read(self._with_key)
        if (found := await database.read(self._undelivered)) and all(turn["is_held"] for turn in found):
            await asyncio.sleep(0.1)  # a retry can overtake the hang-up before it
            await database.catch_up()
            found = await database.read(self._undelivered)
        return next((turn for turn in found if not turn["is_held"]), None)

    def _undelivered(self, connection: sa.Connection) -> list[JsonObject]:
        return [self._with_holding(connection, turn) for turn in store.undelivered_turns(connection, self._fingerprint)]

    def _with_key(self, connection: sa.Connection) -> JsonObject | None:
        assert self._key is not None
        turn = store.turn_with_key(connection, self.run["client"], self.run["subject"], self._key)
        if turn and turn["fingerprint"] != self._fingerprint:
            message = f"This Idempotency-Key belongs to another request, {turn['run']}. Use a new key for a new one."
            raise Problem("idempotency_conflict", message)
        return turn and self._with_holding(connection, turn)

    async def begin(self, earlier: JsonObject | None, terms: RunTerms, inherited: Sequence[Step]) -> None:
        """Resumes the earlier request, once whoever is working on it has stopped, or else starts afresh."""
        deadline, pause = time.monotonic() + _WAIT_SECONDS, 0.01
        while not await (self._resume(earlier) if earlier else self._start(terms, inherited)):
            if time.monotonic() > deadline:
                raise Problem("conflict", "A request with this Idempotency-Key is still running. Try again later.")
            await asyncio.sleep(pause := min(pause * 2, 0.25))
            earlier = await self.find_earlier()

    async def save(self) -> None:
        """Stores the run. The checkpoint goes with it if there is a key, or once an action is about to be sent."""
        async with self._saving:
            job = self._saver()
            if job:
                await self._database.write(job)
                self.is_stored = True

    async def conclude(
        self,
        judged: Standing,
        ending: JsonObject,
        remember: Callable[[sa.Connection], None],
        *,
        waits: bool,
        matters: bool,
    ) -> bool:
        """False, with nothing stored, if a call has moved since the turn was judged.

        A turn with no calls is written behind its answer, like a look-up's trace, unless it `matters`.
        """
        run, is_stored, database = self.run, self.is_stored, self._database
        checkpoint = self._encrypted() if self._has_turn else None

        def write(connection: sa.Connection) -> bool:
            if not is_stored:
                connection.execute(runs.insert(), closed(run | ending))
            elif not close_run(connection, run, judged, ending, waits=waits):
                return False
            if checkpoint:
                store.save_checkpoint(connection, run["id"], self._holder, checkpoint)
                store.forget(connection, self._unanswered_key, run["id"])
            remember(connection)
            return True

        if is_stored or matters:
            return await database.write(write)
        database.write_behind(write)
        return True

    def release(self, *, delivered: bool, forget: bool) -> None:
        if self._has_turn:
            forget = forget or (delivered and self._key is None)
            job = partial(store.release, run=self.run["id"], holder=self._holder, delivered=delivered, forget=forget)
            self._database.write_behind(job)

    async def _start(self, terms: RunTerms, inherited: Sequence[Step]) -> bool:
        if self._key is None and not inherited:
            return True
        save, run = self._saver(), runs_store.OpenRun(self.run["id"], terms)
        assert save

        def start(connection: sa.Connection) -> None:
            save(connection)
            for step in inherited:  # they count towards this run's contract and verdict
                for call in calls_store.find_calls(connection, calls.c.id == step.call):
                    runs_store.add_to_run(connection, run, call, step.arguments)

        try:
            await self._database.write(start)
        except sa.exc.IntegrityError:  # a copy of this request has just taken the key
            self._has_turn = False
            return False
        self.is_stored = True
        return True

    async def _resume(self, turn: JsonObject) -> bool:
        if turn["is_held"]:
            return False
        if turn["checkpoint"] is None:
            raise unusable(turn["run"], "has expired")
        try:
            content = self._database.keys.decrypt(turn["checkpoint"])
        except Problem:
            raise unusable(turn["run"], "cannot be read") from None
        checkpoint = read_checkpoint(turn["run"], turn["format"], content)
        # Set first, so that a caller who hangs up during the write still lets go of the turn.
        draft, self.run, self._has_turn = self.run, self.run | {"id": turn["run"]}, True
        if not (run := await self._database.write(partial(store.take_over, turn=turn, holder=self._holder))):
            self.run, self._has_turn = draft, False
            return False
        if run["closed_at"] and not checkpoint.reply:
            raise unusable(run["id"], "belongs to a run that someone has finished")
        self.run, self.checkpoint, self.is_stored, self.is_resumed = run, checkpoint, True, True
        return True

    def _saver(self) -> Callable[[sa.Connection], None] | None:
        acts = any(step.action and step.owner == "gateway" for step in self.checkpoint.steps)
        run, is_stored, had_turn = self.run, self.is_stored, self._has_turn
        self._has_turn = had_turn or acts or self._key is not None
        if is_stored and not self._has_turn:
            return None
        checkpoint = self._encrypted() if self._has_turn else None
        turn = {"run": run["id"], "client": run["client"], "subject": run["subject"], "key": self._key}

        def save(connection: sa.Connection) -> None:
            if not is_stored:
                connection.execute(runs.insert(), run)
            if acts:
                store.remember(connection, [self._unanswered_key], run["id"], None)
            if checkpoint and had_turn:
                store.save_checkpoint(connection, run["id"], self._holder, checkpoint)
            elif checkpoint:
                store.insert_turn(
                    connection, turn | {"fingerprint": self._fingerprint, "holder": self._holder}, checkpoint
                )

        return save

    def _encrypted(self) -> str:
        return self._database.keys.encrypt(self.checkpoint.model_dump())

    def _with_holding(self, connection: sa.Connection, turn: JsonObject) -> JsonObject:
        node = (turn["holder"] or "").partition(" ")[0]
        return turn | {"is_held": bool(node) and self._membership.is_alive(connection, node)}
