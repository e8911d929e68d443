"""Steps 5 and 6 of the call path: sends a call to its source, and works out what came of it."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

import anyio

from counterfoil.auth.principal import Principal
from counterfoil.calls import confirmation
from counterfoil.calls.call import TRACE_CONTEXT, Call, CallRequest, PreparedCall, locks_for
from counterfoil.calls.result import (
    HTTP_STATUS,
    CallResult,
    as_delivered,
    http_status_of,
    outcome_unknown,
    source_unavailable,
)
from counterfoil.calls.store.calls import find_call, set_status
from counterfoil.catalog.arguments import as_advertised, invalid_arguments
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.policy import Confirm, Preview
from counterfoil.catalog.tool import Tool
from counterfoil.config.model import Config
from counterfoil.errors import Refusal, StorageError
from counterfoil.outcomes.reader import read_outcome, status_of_http
from counterfoil.outcomes.states import UNDER_WAY, Event, Status, advance
from counterfoil.per_user.accounts import Accounts
from counterfoil.sources.base import (
    Account,
    AccountRefused,
    Caller,
    Dispatch,
    HttpResult,
    NoAnswer,
    NotSent,
    Unanswered,
    UnsendableArguments,
    through_rounds,
)
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result

log = logging.getLogger(__name__)

_T = TypeVar("_T")
SOURCE_WAIT_SECONDS = 5
LARGE_OUTPUT_BYTES = 32_768
RECHECK_AFTER = timedelta(seconds=1)  # Well inside the shortest lease, so no other node can have taken the call sooner.


@dataclass(slots=True)
class SourceReply:
    output: JsonObject
    is_unanswered: bool = False
    """The source asked a question that nobody answered. `output` then says so, in the gateway's own words."""


@dataclass(slots=True)
class Ending:
    """What step 7 needs to know, beside the call's new status."""

    output: JsonObject | None = None
    """For the trace and the receipt. None if the source gave none."""
    is_shown: bool = True
    """False where the confirmation contradicts the output, so that the caller gets only the gateway's error."""
    may_have_acted: bool = False
    """It succeeded, or only its body says that it failed. Sending it again could then have a second effect."""

    @property
    def shown(self) -> JsonObject | None:
        return self.output if self.is_shown else None


class Executor:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        sources: Sources,
        accounts: Accounts,
        config: Callable[[], Config],
        make_call: Callable[[CallRequest], Awaitable[CallResult]],
    ) -> None:
        """`make_call` is the start of the call path, where a read-back enters like any other call."""
        self._database = database
        self._catalog = catalog
        self._sources = sources
        self._accounts = accounts
        self._config = config
        self._make_call = make_call

    async def wait_for_source(self, call: Call, tool: Tool) -> None:
        """Rides out a source's quick restart. Raises `source_unavailable`."""
        try:
            await self._sources.wait_until_up(tool.source, SOURCE_WAIT_SECONDS)
        except NotSent as fault:
            raise source_unavailable(call, str(fault)) from None

    async def find_account(self, call: Call, tool: Tool, person: str | None) -> Account | None:
        try:
            source = self._sources.require(tool.source)
            return await self._accounts.for_call(source, person) if source.config.per_user else None
        except NotSent as fault:
            raise source_unavailable(call, str(fault)) from None

    async def send(self, prepared: PreparedCall) -> SourceReply | None:
        """Step 5. If no reply comes, the call ends here: as refused if it certainly never left, else as unknown."""
        call = prepared.call
        try:
            output = await self._send_rounds(prepared)
            delivered = as_delivered(output, prepared.request.objects_only)
            if isinstance(output, HttpResult):
                call.add_step("http", status=str(output.status))
                delivered["_meta"] = {HTTP_STATUS: output.status}
            return SourceReply(delivered)
        except Unanswered as reason:
            call.delivered = True  # A retry should be sent afresh, and not be given this error as a replay.
            output = error_result(f"{call.tool} did not finish: it asked for input, but {reason}.")
            return SourceReply(output, is_unanswered=True)
        except UnsendableArguments as fault:
            call.advance(Event.REFUSE, invalid_arguments(str(fault)))
        except AccountRefused:
            call.advance(Event.REFUSE, await self._account_refused(prepared))
        except NotSent as fault:
            call.advance(Event.REFUSE, source_unavailable(call, str(fault)))
        except NoAnswer as fault:
            call.advance(Event.LOSE, outcome_unknown(call, str(fault)))
        except Exception:
            log.exception("Call %s to %s failed unexpectedly.", call.id, call.tool)
            call.advance(Event.LOSE, outcome_unknown(call, "the gateway could not read the source's answer"))
        return None

    async def conclude(self, prepared: PreparedCall, reply: SourceReply | None) -> Ending:
        """Step 6. Ends the call as succeeded, failed or unknown."""
        if reply is None:
            return Ending()
        call = prepared.call
        output = reply.output
        was_flagged = output["isError"]
        reported = await self._read_outcome(prepared, reply)
        output["isError"] = reported is not Status.SUCCEEDED
        if reported is Status.UNKNOWN:
            status = http_status_of(output)
            error = f"its source's HTTP {status}" if was_flagged and status else "its source's error"
            call.advance(Event.LOSE, outcome_unknown(call, f"{error} may have come after the effect"))
            return Ending(output)

        rule = prepared.tool.policy.confirm
        if rule and call.action:
            await self._confirm(prepared, rule, output)
        else:
            call.advance(Event.SUCCEED if reported is Status.SUCCEEDED else Event.FAIL)
        if call.status is Status.UNKNOWN:
            return Ending(output, is_shown=False)
        return Ending(output, may_have_acted=not was_flagged)

    async def fetch_preview(self, prepared: PreparedCall, rule: Preview) -> JsonObject:
        """Fetches the real record for an approver, so that they need not take the agent's word for it."""
        arguments = confirmation.read_back_arguments(rule, prepared.arguments)
        result = await self._read_back(prepared, rule.tool, arguments)
        tool = self._catalog.get(rule.tool)
        masker = prepared.masker.for_tool(tool)
        masker.learn(tool, arguments)
        masker.hide_fixed_values()
        return confirmation.preview_of(rule, result, masker)

    async def _account_refused(self, prepared: PreparedCall) -> Refusal:
        assert prepared.account
        fault = await self._accounts.after_refusal(prepared.tool.source, prepared.account)
        return fault if isinstance(fault, Refusal) else source_unavailable(prepared.call, str(fault))

    async def _send_rounds(self, prepared: PreparedCall) -> JsonObject:
        """A source may ask the caller questions before it answers. Each reply to it is another round of one call."""
        call = prepared.call
        request = prepared.request
        tool = prepared.tool
        caller = request.caller
        if caller and caller.capabilities:  # A caller with none is never asked a question.
            caller = replace(caller, ask=partial(self._ask, call, caller))
        first = Dispatch(
            name=tool.record.source_name,
            arguments=prepared.arguments,
            meta=request.meta,
            on_progress=request.on_progress,
            caller=caller,
            round={"inputResponses": request.responses} if request.responses else {},
            last_check=partial(self._check_still_ours, call, call.last_step_at) if call.action else None,
            party=(call.client, call.subject),
            call_id=call.id,
            key=call.idempotency_key,
            account=prepared.account,
        )
        is_first = True

        async def send_round(params: JsonObject) -> JsonObject:
            nonlocal is_first
            # `last_check` can declare the call unsent, which is no longer true after the first round.
            dispatch = first if is_first else replace(first, round=params, last_check=None)
            is_first = False
            # A reload may have begun to replace the source while the intent was being stored.
            source = await self._sources.wait_until_up(tool.source, SOURCE_WAIT_SECONDS)
            return await source.call(dispatch, tool.policy.timeout_seconds)

        return await through_rounds(send_round, caller, request.responses or None)

    async def _check_still_ours(self, call: Call, stored_at: datetime) -> None:
        """If this process was frozen, other nodes may have taken it for dead, and the call may have been redone."""
        if clock.now() - stored_at < RECHECK_AFTER:
            return
        try:
            stored = await self._database.read(partial(find_call, call_id=call.id))
        except StorageError:
            raise NotSent("the call was held up, and the gateway cannot check that it is still wanted") from None
        if not stored or stored.status not in UNDER_WAY:
            raise NotSent("the call was held up, and another node has given it up")

    async def _ask(self, call: Call, caller: Caller, questions: JsonObject) -> JsonObject:
        """Puts a source's questions to the caller, and shows the call as `awaiting_input` meanwhile."""
        self._note_question(call, Status.RUNNING, Event.ASK)
        try:
            answers = await caller.ask(questions)
        finally:
            self._note_question(call, Status.AWAITING_INPUT, Event.ANSWER)
        tool = self._catalog.get(call.tool)
        if not tool or not tool.policy.enabled or tool.blocked:
            raise Unanswered("the tool was switched off meanwhile")
        return answers

    def _note_question(self, call: Call, status: Status, event: Event) -> None:
        # Only the stored status changes, because the source may end the call without waiting for the answer.
        call.add_step(event.value)
        if call.action:
            job = partial(set_status, call_id=call.id, status=advance(status, event))
            self._database.write_behind(job, locks_for(call))

    async def _read_outcome(self, prepared: PreparedCall, reply: SourceReply) -> Status:
        """Only `isError` fails a look-up. An action's body is read too, since many sources report failure there."""
        output = reply.output
        if reply.is_unanswered or not prepared.call.has_effect:
            return Status.FAILED if output["isError"] else Status.SUCCEEDED
        by_status = status_of_http(http_status_of(output))
        if by_status:
            return by_status
        tool = prepared.tool
        error_patterns = self._config().guard.error_patterns
        read = partial(read_outcome, output, tool.name, prepared.arguments, tool.policy.failed_if, error_patterns)
        return await in_thread_if_large(output, read)

    async def _confirm(self, prepared: PreparedCall, rule: Confirm, output: JsonObject) -> None:
        call = prepared.call
        read_back = None
        if rule.tool and confirmation.needs_read_back(rule, output):
            call.add_step("read_back")
            arguments = confirmation.read_back_arguments(rule, prepared.arguments, output)
            read_back = await self._read_back(prepared, rule.tool, arguments)
        event, problem = confirmation.conclude(call, rule, prepared.arguments, output, read_back)
        call.advance(event, problem)
        call.confirmed = call.status is Status.SUCCEEDED

    async def _read_back(self, parent: PreparedCall, tool_name: str, arguments: JsonObject) -> CallResult:
        """Makes a look-up on an action's behalf. `arguments` have the source's own parameter names."""
        tool = self._catalog.get(tool_name)
        request = CallRequest(
            principal=Principal(parent.call.client, frozenset()),  # The client need not be allowed this tool.
            tool=tool_name,
            arguments=as_advertised(arguments, tool.edit) if tool else arguments,
            subject=parent.call.subject,
            meta={name: value for name, value in parent.request.meta.items() if name in TRACE_CONTEXT},
            caller=_muted(parent.request.caller),
            parent=parent,
        )
        return await self._make_call(request)


def _muted(caller: Caller | None) -> Caller | None:
    """A read-back uses its action's connection to the source, but nothing of it may reach the caller."""

    async def refuse(_: JsonObject) -> JsonObject:
        raise Unanswered("this look-up is the gateway's own")

    return caller and replace(caller, ask=refuse, notify=lambda *_: None, fail=lambda _: None)


async def in_thread_if_large(output: JsonObject | None, work: Callable[[], _T]) -> _T:
    """Work on a large output would hold up the event loop. For a small one, a thread costs more than the work."""
    if len(jsontext.encode(output)) > LARGE_OUTPUT_BYTES:
        return await anyio.to_thread.run_sync(work)
    return work()
