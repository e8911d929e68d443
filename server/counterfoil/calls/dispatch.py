"""Sends one call to its source."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

import anyio

from counterfoil.calls import answers
from counterfoil.calls.call import TRACE_CONTEXT, Call, Passage, locks_for
from counterfoil.calls.confirmation import Fetched
from counterfoil.calls.masking import Masker
from counterfoil.calls.parts import Parts
from counterfoil.calls.store import calls as store
from counterfoil.calls.store.originals import original_row
from counterfoil.calls.store.seen_values import sighting_rows
from counterfoil.catalog.policy.reshape import as_advertised
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal, StorageError
from counterfoil.grounding import targets
from counterfoil.grounding import values as grounding
from counterfoil.outcomes.states import UNDER_WAY, Event, Status, advance
from counterfoil.sources.base import Caller, Dispatch, NoAnswer, NotSent, Unanswered, through_rounds
from counterfoil.storage.tables import calls
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_SOURCE_WAIT_SECONDS = 5
_SURELY_OURS_FOR = timedelta(seconds=1)  # well inside the shortest lease


async def await_source(parts: Parts, call: Call, tool: Tool) -> None:
    """Rides out a source's quick restart. Raises `source_unavailable`."""
    try:
        await parts.sources.require(tool.source).wait_until_up(_SOURCE_WAIT_SECONDS)
    except NotSent as fault:
        raise answers.unavailable(call, str(fault)) from None


async def send(
    parts: Parts, call: Call, tool: Tool, dispatch: Dispatch, objects_only: bool = False
) -> JsonObject | None:
    """The source's result, which it is the caller's to judge. If there is none, the call is ended here."""

    dispatch = replace(dispatch, party=(call.client, call.subject))
    is_first = True

    async def send_round(params: JsonObject) -> JsonObject:
        """Once a call has reached its source, nothing may pass it off as unsent."""
        nonlocal is_first
        this = dispatch if is_first else replace(dispatch, round=params, last_check=None)
        is_first = False
        return await parts.sources.require(tool.source).call(this, tool.policy.timeout_seconds)

    try:
        result = await through_rounds(send_round, dispatch.caller, dispatch.round.get("inputResponses"))
        return answers.as_delivered(result, objects_only)
    except Unanswered as reason:
        call.delivered = True  # there is nothing in this for a repeat to be told
        return answers.unanswered(call, str(reason))
    except NotSent as fault:
        call.advance(Event.REFUSE, answers.unavailable(call, str(fault)))
    except NoAnswer as fault:
        call.advance(Event.LOSE, answers.unknown(call, str(fault)))
    except Exception:
        log.exception("Call %s to %s failed unexpectedly.", call.id, call.tool)
        call.advance(Event.LOSE, answers.unknown(call, "the gateway could not read the source's answer"))
    return None


async def send_passage(parts: Parts, passage: Passage) -> JsonObject | None:
    request = passage.request
    caller = request.caller and replace(request.caller, ask=partial(_ask, parts, passage.call, request.caller))
    name, first = passage.tool.record.source_name, {"inputResponses": request.responses} if request.responses else {}
    check = partial(_check_is_ours, parts, passage.call, passage.call.moved_at) if passage.call.action else None
    dispatch = Dispatch(name, passage.arguments, request.meta, request.on_progress, caller, first, check)
    return await send(parts, passage.call, passage.tool, dispatch, request.objects_only)


async def _check_is_ours(parts: Parts, call: Call, stored_at: datetime) -> None:
    """A node that has stood still may have been taken for dead, and its call settled and sent by another."""
    if clock.now() - stored_at < _SURELY_OURS_FOR:
        return
    try:
        [stored] = await parts.database.read(lambda connection: store.find_calls(connection, calls.c.id == call.id))
    except StorageError:
        raise NotSent("the call was held up, and the gateway cannot check that it is still wanted") from None
    if stored.status not in UNDER_WAY:
        raise NotSent("the call was held up, and another node has given it up")


async def _ask(parts: Parts, call: Call, caller: Caller, questions: JsonObject) -> JsonObject:
    """Only the stored status follows the question: the source may end the call without waiting for its answer."""

    def mark(status: Status, event: Event) -> None:
        call.note(event.value)
        if call.action:
            job = partial(store.mark_waiting, call_id=call.id, status=advance(status, event))
            parts.database.write_behind(job, locks_for(call))

    mark(Status.RUNNING, Event.ASK)
    try:
        given = await caller.ask(questions)
    finally:
        mark(Status.AWAITING_INPUT, Event.ANSWER)
    if not (tool := parts.catalog.get(call.tool)) or not tool.policy.enabled or tool.blocked:
        raise Unanswered("the tool was switched off meanwhile")
    return given


def take_its_word(call: Call, result: JsonObject | None) -> None:
    if result is not None:
        call.advance(Event.FAIL if result["isError"] else Event.SUCCEED)


async def fetch(parts: Parts, passage: Passage, name: str, arguments: JsonObject) -> Fetched:
    """A look-up for `confirm` or `preview`. It is traced as a child, grounds nothing, and the caller never sees it."""
    parent, started, tool = passage.call, clock.now(), parts.catalog.get(name)
    call = Call(
        clock.new_id("call", started), parts.node, parent.client, parent.subject, name, started, parent=parent.id
    )
    masker, result, dispatched = passage.masker.for_tool(tool), None, None
    try:
        if not tool or tool.policy.require_receipt:
            raise Refusal("definition_changed", f"{name} is not a look-up that the gateway serves.")
        call.source, call.policy = tool.source, tool.record.revision
        tool.check_callable()
        arguments = as_advertised(arguments, tool.edit)
        dispatched = tool.to_source(arguments)
        await await_source(parts, call, tool)
        call.advance(Event.DISPATCH)
        meta = {name: value for name, value in passage.request.meta.items() if name in TRACE_CONTEXT}
        dispatch = Dispatch(tool.record.source_name, dispatched, meta, caller=_mute(passage))
        result = await send(parts, call, tool, dispatch)
        take_its_word(call, result)
    except Refusal as refusal:
        call.advance(Event.REFUSE, refusal)
    body = masker.arguments(arguments, dispatched) | {"result": await stored_result(masker, result)}
    traced = replace(call, message=masker.text(call.message))
    parts.database.write_behind(
        partial(store.insert_call, call=traced, body=body), (), size=store.size_of(*body.values())
    )
    return Fetched(call.id, result, traced.message)


def _mute(passage: Passage) -> Caller | None:
    """A read-back goes by its action's connection, and nothing of it reaches the caller."""

    async def refuse(_: JsonObject) -> JsonObject:
        raise Unanswered("this look-up is the gateway's own")

    caller = passage.request.caller
    return caller and replace(caller, ask=refuse, notify=lambda *_: None, fail=lambda _: None)


async def work_on(result: JsonObject | None, work: Callable[[], _T]) -> _T:
    """Off the event loop, if the result is large."""
    return await anyio.to_thread.run_sync(work) if result and answers.is_large(result) else work()


async def stored_result(masker: Masker, result: JsonObject | None) -> str | None:
    return await work_on(result, partial(masker.result, result))


async def original_of(
    parts: Parts, passage: Passage, stored: str | None, result: JsonObject | None
) -> JsonObject | None:
    if not passage.call.run:
        return None
    body, sent = passage.body | {"result": stored}, passage.request.arguments
    return await work_on(result, partial(original_row, parts.keys, passage.call, passage.masker, body, sent, result))


async def sightings_in(
    parts: Parts, call: Call, result: JsonObject | None, arguments: list[JsonObject]
) -> list[dict[str, object]]:
    """The rows that record what a result grounds; none while no policy would ask."""
    tool = parts.catalog.get(call.tool)
    if not (result and tool and parts.catalog.grounding_since) or result["isError"] or call.code:
        return []

    def rows() -> list[dict[str, object]]:
        created = targets.created_ids(call.tool, arguments[-1]) if call.has_effect else []
        values = grounding.vouched(result, arguments, tool.policy.grounds).union(created)
        return sighting_rows(parts.keys, call, values, clock.now())

    return await work_on(result, rows)
