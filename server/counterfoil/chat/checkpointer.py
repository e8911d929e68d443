"""Saves a turn as it goes, and resumes one that an earlier request left unfinished.

Nothing is written until something depends on it. The run is stored before the first call. The checkpoint is stored only
if the request has an idempotency key, or once an action is about to be sent. One request at a time holds a stored turn.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.call import locks_for_run
from counterfoil.calls.store.calls import find_call
from counterfoil.calls.store.runs import OpenRun, rejoin_run
from counterfoil.calls.store.seen_values import SeenRow, store_seen
from counterfoil.chat import store
from counterfoil.chat.state import Checkpoint, Memory, invalid_checkpoint, read_checkpoint
from counterfoil.chat.store import StoredMemory, StoredTurn
from counterfoil.cluster.leases import Membership
from counterfoil.errors import Problem
from counterfoil.notices.store import queue_notice
from counterfoil.runs import store as runs_store
from counterfoil.runs.store import Snapshot
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import RunTerms

MAX_WAIT_SECONDS = 600
"""How long a request waits for a copy of itself that holds the turn."""
FIRST_PAUSE_SECONDS = 0.02
MAX_PAUSE_SECONDS = 0.25
HANG_UP_SECONDS = 0.1


@dataclass(frozen=True)
class EarlierRequests:
    """What has happened in a turn before this request."""

    run: str | None
    calls: Mapping[str, JsonObject]
    """The arguments of each call that has a trace, by its id."""


class Checkpointer:
    def __init__(
        self,
        database: Database,
        membership: Membership,
        *,
        run: JsonObject,
        key: str | None,
        fingerprint: str,
        unanswered_key: str,
    ) -> None:
        """`run` is a new run's row. If `begin` carries on an earlier run, it replaces `run` and `checkpoint`."""
        self.run = run
        self.checkpoint = Checkpoint(run=run["id"])
        self.is_run_stored = False
        self.is_resumed = False
        self._database = database
        self._membership = membership
        self._key = key
        self._fingerprint = fingerprint
        self._unanswered_key = unanswered_key
        self._holder = f"{membership.node_id} {secrets.token_hex(8)}"
        self._held_turn: str | None = None  # The id of the stored turn that this request holds, or is about to.
        self._continued: str | None = None  # The id of the run that it has taken over from an earlier request.
        self._awaited: set[str] | None = None  # The ids of the identical turns that other nodes held when it came.
        self._saving = asyncio.Lock()

    async def begin(self, terms: RunTerms, earlier: EarlierRequests, *, may_act: bool) -> None:
        """Resumes an earlier copy of this request, once nobody is working on it, or else starts a new turn."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        pause = FIRST_PAUSE_SECONDS
        while not await self._try_to_begin(terms, earlier, may_act=may_act):
            if time.monotonic() > deadline:
                raise Problem("conflict", "An earlier copy of this request is still running. Try again later.")
            await asyncio.sleep(pause)
            pause = min(pause * 2, MAX_PAUSE_SECONDS)

    async def save(self) -> None:
        async with self._saving:
            if self.is_run_stored and not self._needs_checkpoint():
                return
            await self._database.write(self._prepare_save(), self._locks())
            self.is_run_stored = True

    async def finish(
        self, judged: Snapshot, columns: JsonObject, keys: Sequence[str], memory: Memory, seen: list[SeenRow]
    ) -> bool:
        """Stores the verdict's columns, and `memory` under `keys`. False if a call has changed since `judged`."""
        run = self.run
        turn_id = self.checkpoint.id
        is_run_stored = self.is_run_stored
        stays_open = self.checkpoint.rounds[-1].awaits_results or judged.has_unfinished_action
        has_withheld_more = len(columns["withheld"]) > len(self.checkpoint.withheld)
        checkpoint = self._encrypted_checkpoint() if self._held_turn else None
        encrypted_memory = None if memory == Memory() else self._database.keys.encrypt(memory.model_dump())

        def write(connection: sa.Connection) -> bool:
            if not is_run_stored:
                runs_store.insert_judged_run(connection, run, columns, stays_open=stays_open)
            elif not runs_store.save_verdict(connection, run, judged, columns, stays_open=stays_open):
                return False
            if checkpoint:
                store.update_checkpoint(connection, turn_id, self._holder, checkpoint)
                store.delete_memory(connection, self._unanswered_key, run["id"])
            if has_withheld_more:
                queue_notice(connection, "answer_withheld", run["id"], run=run["id"], client=run["client"])
            store_seen(connection, seen)
            store.save_memory(connection, keys, StoredMemory(run["id"], encrypted_memory))
            return True

        if is_run_stored or encrypted_memory or columns["withheld"]:
            is_saved = await self._database.write(write, self._locks())
            if is_saved:
                self._continued = None
            return is_saved
        # Nothing depends on this turn's record, so the reply does not wait for it.
        self._database.write_behind(write, self._locks())
        return True

    def release(self, *, delivered: bool, frees_key: bool = False) -> None:
        """Lets go of the turn. It is deleted if no later request can resume it, or if its key is to be used again."""
        if self._continued:
            self._database.write_behind(
                partial(runs_store.hand_back_run, run_id=self._continued), self._locks(self._continued)
            )
        if not self._held_turn:
            return
        if frees_key or (delivered and self._key is None):
            job = partial(store.delete_turn, turn_id=self._held_turn, holder=self._holder)
        else:
            job = partial(store.release_turn, turn_id=self._held_turn, holder=self._holder, delivered=delivered)
        self._database.write_behind(job, self._locks())

    def _locks(self, other_run: str | None = None) -> list[str]:
        return locks_for_run(self.run | {"id": other_run or self.run["id"]})

    async def _try_to_begin(self, terms: RunTerms, earlier: EarlierRequests, *, may_act: bool) -> bool:
        """False if a copy of this request holds the turn."""
        same_request = None
        if self._key is not None:
            same_request, is_held = await self._database.read(partial(self._find_by_key, key=self._key))
            if is_held:
                return False
        elif may_act:
            undelivered, same_request = await self._find_abandoned()
            if not same_request and self._may_yet_be_abandoned(undelivered):
                return False

        if same_request:
            return await self._resume(same_request)
        if earlier.run and not self._continued:
            await self._continue_run(earlier.run)
        return await self._start(terms, earlier.calls)

    async def _continue_run(self, run_id: str) -> None:
        """One turn is one run. If that has been closed or taken, this request starts another."""
        self._continued = run_id  # Set first, so that a caller who hangs up during the write still hands the run back.
        take = partial(runs_store.continue_run, run_id=run_id, terms=self.run["terms"])
        run = await self._database.write(take, self._locks(run_id))
        self._continued = run_id if run else None
        if run:
            self.run = run
            self.is_run_stored = True
            request = f"{run_id}+{secrets.token_hex(8)}"
            drafts = (run["chat"] or {}).get("drafts", [])
            self.checkpoint = Checkpoint(run=run_id, request=request, withheld=run["withheld"] or [], drafts=drafts)

    def _find_by_key(self, connection: sa.Connection, key: str) -> tuple[StoredTurn | None, bool]:
        """The turn with this key, and whether it is held."""
        turn = store.find_turn(connection, self.run["client"], self.run["subject"], key)
        if not turn:
            return None, False
        if turn.fingerprint != self._fingerprint:
            message = f"This Idempotency-Key belongs to another request, {turn.run}. Use a new key for a new one."
            raise Problem("idempotency_conflict", message)
        return turn, self._is_held(connection, turn)

    async def _find_abandoned(self) -> tuple[list[StoredTurn], StoredTurn | None]:
        """The identical requests with no key that have acted, and one of them that has lost its caller or its node."""

        def find(connection: sa.Connection) -> tuple[list[StoredTurn], list[StoredTurn]]:
            turns = store.find_undelivered_turns(connection, self._fingerprint)
            return turns, [turn for turn in turns if not self._is_held(connection, turn)]

        undelivered, abandoned = await self._database.read(find)
        if undelivered and not abandoned:
            # A retry can arrive before the first request has noticed that its caller hung up.
            await asyncio.sleep(HANG_UP_SECONDS)
            await self._database.catch_up()
            undelivered, abandoned = await self._database.read(find)
        return undelivered, abandoned[0] if abandoned else None

    def _may_yet_be_abandoned(self, held: list[StoredTurn]) -> bool:
        """A dead node looks alive until its lease lapses, and a new turn would then repeat its turn's actions."""
        own = f"{self._membership.node_id} "
        elsewhere = {turn.id for turn in held if turn.holder and not turn.holder.startswith(own)}
        self._awaited = elsewhere if self._awaited is None else self._awaited & elsewhere
        return bool(self._awaited)

    def _is_held(self, connection: sa.Connection, turn: StoredTurn) -> bool:
        if not turn.holder:
            return False
        node_id, _, _ = turn.holder.partition(" ")
        return self._membership.is_alive(connection, node_id)

    async def _start(self, terms: RunTerms, inherited: Mapping[str, JsonObject]) -> bool:
        if self._key is None and not inherited:
            return True
        save = self._prepare_save()
        run = OpenRun(self.run["id"], terms)

        def start(connection: sa.Connection) -> None:
            save(connection)
            # The calls of this turn's earlier requests count towards this run's contract and verdict.
            found = [(find_call(connection, call_id), arguments) for call_id, arguments in inherited.items()]
            rejoin_run(connection, run, [(call, arguments) for call, arguments in found if call])

        try:
            await self._database.write(start, self._locks())
        except sa.exc.IntegrityError:  # A copy of this request has just taken the key.
            self._held_turn = None
            return False
        self.is_run_stored = True
        return True

    async def _resume(self, turn: StoredTurn) -> bool:
        checkpoint = self._decrypt_checkpoint(turn)

        def take_over(connection: sa.Connection) -> JsonObject | None:
            if not store.take_over_turn(connection, turn, self._holder):
                return None
            return runs_store.renew_run(connection, turn.run)

        self._held_turn = turn.id  # Set first, so that a caller who hangs up during the write still releases the turn.
        run = await self._database.write(take_over, self._locks(turn.run))
        if not run:
            self._held_turn = None
            return False
        if run["closed_at"] and not checkpoint.reply:
            raise invalid_checkpoint(turn.run, "belongs to a run that someone has finished")
        self.run = run
        self.checkpoint = checkpoint
        self.is_run_stored = True
        self.is_resumed = True
        return True

    def _prepare_save(self) -> Callable[[sa.Connection], None]:
        """Returns a write of the turn as it is now. The write runs in another thread, while the turn may change."""
        run = self.run
        is_run_stored = self.is_run_stored
        turn_id = self.checkpoint.id
        is_turn_stored = self._held_turn is not None
        has_action = self._has_action()
        checkpoint = None
        if self._needs_checkpoint():
            checkpoint = self._encrypted_checkpoint()
            self._held_turn = turn_id

        def save(connection: sa.Connection) -> None:
            if not is_run_stored:
                runs_store.insert_run(connection, run)
            if has_action:  # The next turn must learn of the action even if this one is never answered.
                store.save_memory(connection, [self._unanswered_key], StoredMemory(run["id"], None))
            if checkpoint and is_turn_stored:
                store.update_checkpoint(connection, turn_id, self._holder, checkpoint)
            elif checkpoint:
                store.insert_turn(connection, turn_id, run, self._key, self._fingerprint, self._holder, checkpoint)

        return save

    def _has_action(self) -> bool:
        return any(step.action and step.owner == "gateway" for step in self.checkpoint.steps)

    def _needs_checkpoint(self) -> bool:
        return self._held_turn is not None or self._key is not None or self._has_action()

    def _encrypted_checkpoint(self) -> str:
        return self._database.keys.encrypt(self.checkpoint.model_dump())

    def _decrypt_checkpoint(self, turn: StoredTurn) -> Checkpoint:
        if turn.checkpoint is None:
            raise invalid_checkpoint(turn.run, "has expired")
        try:
            content = self._database.keys.decrypt(turn.checkpoint)
        except Problem:
            raise invalid_checkpoint(turn.run, "cannot be read") from None
        return read_checkpoint(turn.run, turn.format, content)
