"""Approving, denying, expiring and settling. A call gets one decision at each stage, however many race."""

from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from counterfoil.auth.operators import clients_behind, find_operator
from counterfoil.auth.principal import OWNER, Principal, split_actor
from counterfoil.calls import answers, dispatch, settlements
from counterfoil.calls.actions import Actions
from counterfoil.calls.admission import why_ungrounded
from counterfoil.calls.call import Call, CallRequest, Passage
from counterfoil.calls.copies import drop_copy, find_copy
from counterfoil.calls.masking import column_text
from counterfoil.calls.observer import Observer
from counterfoil.calls.parts import Parts
from counterfoil.calls.repeats import APPROVAL_LASTS
from counterfoil.calls.store import calls as store
from counterfoil.calls.store import runs as runs
from counterfoil.catalog.tool import Tool
from counterfoil.errors import CommitInDoubt, Problem, Refusal
from counterfoil.grounding import values
from counterfoil.outcomes.states import Event, Status
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls, clients
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_WAITING = calls.c.status == Status.AWAITING_APPROVAL


class Decisions:
    def __init__(self, parts: Parts, actions: Actions, observer: Observer) -> None:
        self._parts = parts
        self._actions = actions
        self._observer = observer

    async def approve(self, call_id: str, decider: Principal, note: str | None) -> None:
        """Returns once the call has ended."""
        await self.expire()
        parts = self._parts
        call = await parts.database.read(lambda c: _to_decide(c, call_id, decider, Status.AWAITING_APPROVAL))
        try:
            if self._actions.draining:
                raise answers.unavailable(call, "the gateway is shutting down")
            if tool := parts.catalog.get(call.tool):
                await dispatch.await_source(parts, call, tool)
                tool.check_revision()
        except Refusal as refusal:
            raise Problem(refusal.code, f"{refusal.message} The call is still waiting.") from None
        await self._actions.detached(self._dispatch(call_id, decider, note))

    async def deny(self, call_id: str, decider: Principal, note: str | None) -> None:
        def deny(connection: sa.Connection) -> Call:
            call = _to_decide(connection, call_id, decider, Status.AWAITING_APPROVAL)
            _decide(
                connection,
                call,
                "deny",
                decider.client,
                note,
                Event.DENY,
                answers.denied(call, note and column_text(note)),
            )
            return call

        self._observer.ended(await self._parts.database.write(deny))

    async def settle(self, call_id: str, decider: Principal, outcome: Status, note: str) -> None:
        parts = self._parts

        def settle(connection: sa.Connection) -> None:
            call = _to_decide(connection, call_id, decider, Status.UNKNOWN)
            if not settlements.settle(connection, parts.issuer, call, decider.client, outcome, note):
                raise Problem("already_decided", f"Call {call_id} is already settled.")

        await parts.database.write(settle)

    async def expire(self) -> None:
        def expire(connection: sa.Connection) -> list[Call]:
            for call in (overdue := _overdue(connection)):
                _decide(connection, call, "expire", settlements.GATEWAY, None, Event.DENY, answers.expired(call))
            return overdue

        if await self._parts.database.read(_overdue):
            for call in await self._parts.database.write(expire):
                self._observer.ended(call)

    async def _dispatch(self, call_id: str, decider: Principal, note: str | None) -> None:
        database = self._parts.database
        try:
            claimed = await database.write(partial(self._claim, call_id=call_id, decider=decider, note=note))
        except CommitInDoubt as doubt:
            if isinstance(doubt.value, Passage):
                database.write_behind(partial(store.withdraw, call=doubt.value.call, refusal=answers.cannot_record()))
            raise
        if not isinstance(claimed, Passage):
            call, refusal = claimed
            if call.status is Status.REFUSED:
                self._observer.ended(call)
            raise refusal
        # It grounds nothing: the result reaches the client only if it asks again.
        await self._observer.watch(
            claimed.request, lambda request: self._actions.carry_out(replace(claimed, request=request), grounds=False)
        )

    def _claim(
        self, connection: sa.Connection, call_id: str, decider: Principal, note: str | None
    ) -> Passage | tuple[Call, Refusal]:
        """Moves the call to running, or to refused if it no longer passes its policy."""
        call = _to_decide(connection, call_id, decider, Status.AWAITING_APPROVAL)
        if any(overdue.id == call_id for overdue in _overdue(connection)):
            return call, answers.expired(call)
        try:
            copy, tool = _as_shown(connection, call), self._tool_for(call)
            tool.check_source_arguments(copy["arguments"])
            runs.check_not_closed(connection, call.run)
            # What was grounded when it was held stays so, although an approval may take longer than a sighting lasts.
            needed = [
                each for each in values.needed(tool.applied, copy["arguments"]) if each[0] not in copy["grounded"]
            ]
            if ungrounded := why_ungrounded(
                connection, call, runs.run_if_open(connection, call, call.run), tool, needed
            ):
                raise ungrounded
        except Refusal as refusal:
            masked = self._masked(connection, call, refusal)
            _decide(connection, call, "approve", decider.client, note, Event.REFUSE, masked)
            return call, masked
        call.node, call.policy, call.effect = self._parts.node, tool.record.revision, tool.effect
        _decide(connection, call, "approve", decider.client, note, Event.DISPATCH, None)
        request = CallRequest(Principal(call.client, frozenset()), call.tool, copy["sent"], meta=copy["meta"])
        masker = self._parts.masker(tool)
        return Passage(
            call, request, tool, copy["arguments"], masker, masker.arguments(copy["sent"], copy["arguments"])
        )

    def _masked(self, connection: sa.Connection, call: Call, refusal: Refusal) -> Refusal:
        """A refusal may quote an argument, and this one goes to the trace and the approver."""
        tool = self._parts.catalog.get(call.tool)
        masker = self._parts.masker(tool)
        masker.learn(tool, (find_copy(connection, call.id) or {}).get("sent", {}))
        return Refusal(refusal.code, masker.text(refusal.message) or "")

    def _tool_for(self, call: Call) -> Tool:
        tool = self._parts.catalog.get(call.tool)
        if not tool or tool.source != call.source:
            raise Refusal("definition_changed", f"{call.tool} is no longer served. Nothing was sent.")
        tool.check_callable()
        return tool


def _to_decide(connection: sa.Connection, call_id: str, decider: Principal, status: Status) -> Call:
    if not (found := store.find_calls(connection, calls.c.id == call_id, calls.c.action)):
        raise Problem("not_found", "There is no action with that id. `counterfoil calls list` shows those that wait.")
    [call] = found
    # By client id alone: one program may hold the tokens of all the operators who share it.
    caller, own = _client_id(call.client), _client_id(decider.client)
    creators = connection.scalar(sa.select(clients.c.creators).where(clients.c.id == caller)) or []
    lineage = {caller, *map(_client_id, creators)}
    if decider != OWNER and (own in lineage or caller in map(_client_id, decider.creators)):
        message = f"{decider.client} cannot decide a call of its own, of a client that it created, or of its creator."
        raise Problem("forbidden", message)
    if behind := [name for name in clients_behind(connection, decider) if _client_id(name) in lineage]:
        message = f"{decider.operator} cannot decide this call: {behind[0]} is behind both the operator and the caller."
        raise Problem("forbidden", f"{message} Ask an operator made with `counterfoil operator create`.")
    if call.status is not status:
        code = call.code if call.code == "approval_expired" else "already_decided"
        raise Problem(code, f"Call {call_id} is {call.status}{f' ({call.code})' if call.code else ''}, not {status}.")
    return call


def _client_id(actor: str) -> str:
    return split_actor(actor)[0]


def _as_shown(connection: sa.Connection, call: Call) -> JsonObject:
    """The stored call, provided that the approver was shown the same."""
    copy, shown = (
        find_copy(connection, call.id),
        paging.row(connection, bodies.select().where(bodies.c.call == call.id)),
    )
    if not copy or not shown or any(shown[name] != copy["shown"][name] for name in ("arguments", "source_arguments")):
        raise Refusal("invalid_arguments", "The stored arguments have been altered or lost. Nothing was sent.")
    return copy


def _overdue(connection: sa.Connection) -> list[Call]:
    callers = connection.scalars(sa.select(calls.c.client).where(_WAITING).distinct()).all()
    revoked = calls.c.client.in_([caller for caller in callers if _is_revoked(connection, caller)])
    is_overdue = revoked | (calls.c.started_at < clock.now() - APPROVAL_LASTS)
    overdue: list[Call] = []
    for call_id in connection.scalars(sa.select(calls.c.id).where(_WAITING, is_overdue)).all():
        # One at a time, so that a damaged row holds up no other decision.
        overdue += paging.unless_damaged(partial(store.find_calls, connection, calls.c.id == call_id)) or []
    return overdue


def _is_revoked(connection: sa.Connection, actor: str) -> bool:
    """Its client is, or the operator by whose consent it acts."""
    client_id, operator = split_actor(actor)
    if not (client := paging.row(connection, clients.select().where(clients.c.id == client_id))):
        return False
    operator = operator or client["operator"]
    return bool(client["revoked_at"] or (operator and not find_operator(connection, operator)))


def _decide(
    connection: sa.Connection, call: Call, kind: str, actor: str, note: str | None, event: Event, why: Problem | None
) -> None:
    store.record_decision(connection, call, "approval", kind, actor, note)
    call.advance(event, why)
    if not store.move_call(connection, call, Status.AWAITING_APPROVAL):
        raise Problem("already_decided", f"Call {call.id} has just been decided by someone else.")
    drop_copy(connection, call.id)
