"""Lets a source ask its caller questions (elicitation, sampling, roots), whichever protocol each of them speaks.

A legacy client is asked on the call's own stream. A current one is answered `input_required` while the call waits here,
and sends its answers in a new request, with a `requestState` that works once. Either way, the call path sees one call.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property, partial

from mcp import MCPError, types

from counterfoil.cluster.leases import Membership
from counterfoil.errors import StorageError
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Backchannel
from counterfoil.mcp.relay import Relay
from counterfoil.mcp.requests import Context
from counterfoil.mcp.sessions import Sessions
from counterfoil.sources.base import QUESTIONS, Caller, Unanswered
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

Work = Callable[[Caller, Backchannel], Coroutine[None, None, JsonObject]]

ANSWER_SECONDS = 600
MAX_WAITING = 1000
_STATE = re.compile(r"(node_[0-9a-f]{28})\.[\w-]{43}", re.ASCII)  # The node where the call waits, and a secret.
_LOST = "The gateway lost touch with this call, which may or may not take effect. Look the record up."
_INVALID_STATE = (
    "This requestState is not valid: it has been used, has expired, or belongs to another request. "
    "Nothing was sent this time, but its call may have had an effect. Check that, and then make the call without it."
)


@dataclass(eq=False)
class _Pending:
    """A request to a source that has not ended. It may span several of the client's HTTP requests."""

    identity: tuple[object, ...]
    """Who asked for what."""
    backchannel: Backchannel
    capabilities: JsonObject
    errors: list[JsonObject] = field(default_factory=list)
    """JSON-RPC errors from the source that the client must get as such."""
    task: asyncio.Task[JsonObject] | None = None
    questions: JsonObject = field(default_factory=dict)
    answers: asyncio.Future[JsonObject] | None = None
    rounds: int = 0

    @cached_property
    def changed(self) -> asyncio.Event:
        """Set when there is a question or a result."""
        return asyncio.Event()

    @cached_property
    def one_question_at_a_time(self) -> asyncio.Lock:
        return asyncio.Lock()

    @property
    def is_asking(self) -> bool:
        return bool(self.answers and not self.answers.done())

    def on_done(self, task: asyncio.Task[JsonObject]) -> None:
        self.changed.set()
        if not task.cancelled():
            task.exception()  # Its caller may never come back, and asyncio would log an error that nobody read.

    def give_up(self, reason: str) -> None:
        if self.answers and self.is_asking:
            self.answers.set_exception(Unanswered(reason))


class Questions:
    def __init__(self, sessions: Sessions, database: Database, membership: Membership) -> None:
        self._sessions = sessions
        self._node_id = membership.node_id
        self._waiting: dict[str, _Pending] = {}
        """By `requestState`."""
        self._relay = Relay(database, membership, self._serve_relayed, is_expecting=lambda: bool(self._waiting))

    async def run(self, context: Context, work: Work, *, blocks_repeats: bool = False) -> JsonObject:
        """Runs `work` up to its result or its next question.

        `blocks_repeats` is for an action whose repeat would be refused while the first call waits for an answer.
        """
        is_legacy = requests.is_legacy(context)
        state = requests.params_of(context).get("requestState")
        if state is not None and not is_legacy:
            return await self._take_answers(context, state)

        capabilities = _question_capabilities(context)
        may_span_requests = bool(capabilities) and not is_legacy
        identity = requests.identity_of(context) if may_span_requests else ()
        if may_span_requests and blocks_repeats:
            earlier = await self._take_over_waiting(identity, capabilities)
            if earlier:
                return await self._next_reply(earlier, context)

        backchannel = Backchannel(context, self._sessions.log_level)
        pending = _Pending(identity, backchannel, capabilities)
        caller = Caller(
            identity=requests.session_of(context) or pending,
            party=requests.party_of(context),
            is_legacy=is_legacy,
            capabilities=capabilities,
            log_level=self._sessions.chosen_level(context),
            ask=partial(self._ask, pending),
            notify=backchannel.notify,
            fail=pending.errors.append,
        )
        if may_span_requests:
            pending.task = asyncio.create_task(work(caller, backchannel))
            pending.task.add_done_callback(pending.on_done)
            return await self._next_reply(pending, context)
        try:
            result = await work(caller, backchannel)
            return await _final_reply(pending, result)
        finally:
            backchannel.is_open = False

    def close(self) -> None:
        for pending in self._waiting.values():
            pending.give_up("the gateway is shutting down")

    async def _take_answers(self, context: Context, state: str) -> JsonObject:
        identity = requests.identity_of(context)
        given = requests.params_of(context).get("inputResponses") or {}
        match = _STATE.fullmatch(state)
        if not match or match[1] == self._node_id:
            pending = self._give_answers(identity, state, given)
            return await self._next_reply(pending, context)

        try:
            reply = await self._relay.send(match[1], {"identity": identity, "state": state, "given": given})
        except StorageError:
            raise MCPError(types.INTERNAL_ERROR, _LOST) from None
        if reply is None:
            raise MCPError(types.INVALID_PARAMS, _INVALID_STATE)
        if "error" in reply:
            raise MCPError(**reply["error"])
        meta = reply["result"].get("_meta", {})
        if "counterfoil/receipt" in meta:
            requests.once_answered(context, partial(self._relay.note_delivery, meta["counterfoil/call"]))
        return dict(reply["result"])

    async def _serve_relayed(self, request: JsonObject) -> JsonObject:
        """Takes answers that reached another node."""
        try:
            pending = self._give_answers(tuple(request["identity"]), request["state"], request["given"])
            return {"result": await self._next_reply(pending, None)}
        except MCPError as refusal:
            return {"error": refusal.error.model_dump()}
        except Exception:
            log.exception("A round from another node failed unexpectedly.")
            return {"error": {"code": types.INTERNAL_ERROR, "message": _LOST}}

    async def _ask(self, pending: _Pending, questions: JsonObject) -> JsonObject:
        backchannel = pending.backchannel
        try:
            async with asyncio.timeout(ANSWER_SECONDS), pending.one_question_at_a_time:
                if requests.is_legacy(backchannel.context):
                    return await backchannel.ask(questions)
                if backchannel.has_gone():
                    raise Unanswered("the client has gone")
                if len(self._waiting) >= MAX_WAITING:
                    raise Unanswered("too many calls are waiting")
                pending.questions = questions
                pending.answers = asyncio.get_running_loop().create_future()
                pending.rounds += 1
                pending.changed.set()
                return await pending.answers
        except TimeoutError:
            raise Unanswered(f"no answer came within {ANSWER_SECONDS // 60} minutes") from None

    async def _next_reply(self, pending: _Pending, context: Context | None) -> JsonObject:
        """Waits for the next question or the result. `context` is None for a request that another node relayed."""
        assert pending.task
        backchannel = pending.backchannel
        backchannel.context = context or backchannel.context
        backchannel.is_relayed = context is None
        backchannel.is_open = True
        try:
            while not (pending.task.done() or pending.is_asking):
                pending.changed.clear()
                await pending.changed.wait()
            if pending.task.done():
                return await _final_reply(pending, pending.task.result())
            await backchannel.flush()
        except asyncio.CancelledError:
            pending.give_up("the client has gone")
            pending.task.cancel()  # An action is shielded from this, and runs to its end.
            raise
        finally:
            backchannel.is_open = False

        state = f"{self._node_id}.{secrets.token_urlsafe(32)}"
        self._waiting[state] = pending
        self._relay.listen()
        asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._waiting.pop, state, None)
        return {"resultType": "input_required", "inputRequests": pending.questions, "requestState": state}

    def _give_answers(self, identity: tuple[object, ...], state: str, given: JsonObject) -> _Pending:
        pending = self._waiting.get(state)
        if not pending or pending.identity != identity:
            raise MCPError(types.INVALID_PARAMS, _INVALID_STATE)
        del self._waiting[state]
        answers = {key: given[key] for key in pending.questions if key in given}
        if answers and pending.answers and pending.is_asking:  # With no answer, the question is put again.
            pending.answers.set_result(answers)
        return pending

    async def _take_over_waiting(self, identity: tuple[object, ...], capabilities: JsonObject) -> _Pending | None:
        """For a client that sends a call again while the first one waits for its answer.

        If it may never have got the first question, it is given that again. Otherwise the first call is ended.
        """
        for state, pending in list(self._waiting.items()):
            if pending.identity != identity or not pending.is_asking or not pending.task:
                continue
            del self._waiting[state]
            if pending.rounds == 1 and pending.capabilities == capabilities:
                return pending
            pending.give_up("the client made the call anew")
            await asyncio.wait([pending.task], timeout=5)
            break
        return None


async def _final_reply(pending: _Pending, result: JsonObject) -> JsonObject:
    await pending.backchannel.flush()
    if not pending.errors:
        return result
    error = pending.errors[-1]
    data = error.get("data")
    if isinstance(data, dict):
        data = data | {"_meta": result["_meta"]}
    raise MCPError(error["code"], error["message"], data)


def _question_capabilities(context: Context) -> JsonObject:
    declared = context.session.client_capabilities
    if not declared:
        return {}
    return declared.model_dump(by_alias=True, exclude_none=True, include=set(QUESTIONS.values()))
