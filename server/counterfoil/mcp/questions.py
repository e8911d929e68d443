"""Lets a source ask its caller questions, whichever protocol each speaks.

An old client is asked on the call's own stream. A new one is answered `input_required` while the call waits here, and
comes back with state that works once. That may be to any node. Either way, the call path sees one call.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial

from mcp import MCPError, types

from counterfoil.cluster.leases import Membership
from counterfoil.errors import StorageError
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Context, Line
from counterfoil.mcp.relay import Relay
from counterfoil.mcp.sessions import Sessions
from counterfoil.sources.base import QUESTIONS, Caller, Unanswered
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

Work = Callable[[Caller, Line], Coroutine[None, None, JsonObject]]

ANSWER_SECONDS = 600
_MOST_WAITING = 1000
_STATE = re.compile(r"(node_[0-9a-f]{28})\.[\w-]{43}", re.ASCII)
_LOST = "The gateway lost touch with this call, which may or may not take effect. Look the record up."
_SPENT = (
    "This requestState is not valid: it has been used, has expired, or belongs to another request. "
    "Nothing was sent this time, but its call may have had an effect. Check that, and then make the call without it."
)


@dataclass(eq=False)
class _Exchange:
    identity: tuple[object, ...]
    """Who asked for what."""
    line: Line
    capabilities: JsonObject
    errors: list[JsonObject] = field(default_factory=list)
    task: asyncio.Task[JsonObject] | None = None
    questions: JsonObject = field(default_factory=dict)
    answer: asyncio.Future[JsonObject] | None = None
    rounds: int = 0
    stirred: asyncio.Event = field(default_factory=asyncio.Event)
    """There is a question or a result."""
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_asking(self) -> bool:
        return bool(self.answer and not self.answer.done())

    def on_end(self, task: asyncio.Task[JsonObject]) -> None:
        self.stirred.set()
        if not task.cancelled():
            task.exception()  # its caller may never come back for it

    def give_up(self, reason: str) -> None:
        if self.answer and self.is_asking:
            self.answer.set_exception(Unanswered(reason))


class Exchanges:
    def __init__(self, sessions: Sessions, database: Database, membership: Membership) -> None:
        self._sessions, self._node = sessions, membership.node_id
        self._relay = Relay(database, membership, self._attend_relayed, lambda: bool(self._waiting))
        self._waiting: dict[str, _Exchange] = {}

    async def run(self, context: Context, work: Work, *, one_at_a_time: bool = False) -> JsonObject:
        """`one_at_a_time` is for an action that an identical one would be refused beside."""
        capabilities, state = _capabilities(context), (context.params or {}).get("requestState")
        if state is not None and not requests.is_legacy(context):
            return await self._continue(context, state)
        can_wait = bool(capabilities) and not requests.is_legacy(context)
        identity = requests.identity_of(context) if can_wait else ()
        if can_wait and one_at_a_time and (earlier := await self._repeated(identity, capabilities)):
            return await self._attend(earlier, context)

        exchange = _Exchange(identity, line := Line(context, self._sessions.log_level), capabilities)
        caller = Caller(
            identity=requests.session_of(context) or exchange,
            party=requests.party_of(context),
            is_legacy=requests.is_legacy(context),
            capabilities=capabilities,
            log_level=self._sessions.chosen_level(context),
            ask=lambda questions: self._ask(exchange, questions),
            notify=line.notify,
            fail=exchange.errors.append,
        )
        if can_wait:
            exchange.task = asyncio.create_task(work(caller, line))
            exchange.task.add_done_callback(exchange.on_end)
            return await self._attend(exchange, context)
        try:
            return await self._deliver(exchange, await work(caller, line))
        finally:
            line.is_open = False

    def close(self) -> None:
        for exchange in self._waiting.values():
            exchange.give_up("the gateway is shutting down")

    async def _continue(self, context: Context, state: str) -> JsonObject:
        identity, given = requests.identity_of(context), (context.params or {}).get("inputResponses") or {}
        if not (match := _STATE.fullmatch(state)) or match[1] == self._node:
            return await self._attend(self._answered(identity, state, given), context)
        try:
            reply = await self._relay.send(match[1], {"identity": identity, "state": state, "given": given})
        except StorageError:
            raise MCPError(types.INTERNAL_ERROR, _LOST) from None
        if reply is None:
            raise MCPError(types.INVALID_PARAMS, _SPENT)
        if "error" in reply:
            raise MCPError(**reply["error"])
        if "counterfoil/receipt" in (meta := reply["result"].get("_meta", {})):
            requests.once_answered(context, partial(self._relay.confirm, meta["counterfoil/call"]))
        return dict(reply["result"])

    async def _attend_relayed(self, request: JsonObject) -> JsonObject:
        try:
            exchange = self._answered(tuple(request["identity"]), request["state"], request["given"])
            return {"result": await self._attend(exchange, None)}
        except MCPError as refusal:
            return {"error": refusal.error.model_dump()}
        except Exception:
            log.exception("A round from another node failed unexpectedly.")
            return {"error": {"code": types.INTERNAL_ERROR, "message": _LOST}}

    async def _ask(self, exchange: _Exchange, questions: JsonObject) -> JsonObject:
        try:
            async with asyncio.timeout(ANSWER_SECONDS), exchange.asking:
                if requests.is_legacy(exchange.line.context):
                    return await exchange.line.ask(questions)
                if exchange.line.has_gone() or len(self._waiting) >= _MOST_WAITING:
                    raise Unanswered(
                        "the client has gone" if exchange.line.has_gone() else "too many calls are waiting"
                    )
                exchange.questions, exchange.answer = questions, asyncio.get_running_loop().create_future()
                exchange.rounds += 1
                exchange.stirred.set()
                return await exchange.answer
        except TimeoutError:
            raise Unanswered(f"no answer came within {ANSWER_SECONDS // 60} minutes") from None

    async def _attend(self, exchange: _Exchange, context: Context | None) -> JsonObject:
        """Serves one request, which with no `context` is another node's, up to the next question or the result."""
        assert exchange.task
        line = exchange.line
        line.context, line.is_open, line.is_relayed = context or line.context, True, context is None
        try:
            while not (exchange.task.done() or exchange.is_asking):
                exchange.stirred.clear()
                await exchange.stirred.wait()
            if exchange.task.done():
                return await self._deliver(exchange, exchange.task.result())
            await exchange.line.flush()
        except asyncio.CancelledError:
            exchange.give_up("the client has gone")
            exchange.task.cancel()  # an action shields itself from this
            raise
        finally:
            exchange.line.is_open = False
        self._waiting[state := f"{self._node}.{secrets.token_urlsafe(32)}"] = exchange
        self._relay.listen()
        asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._waiting.pop, state, None)
        return {"resultType": "input_required", "inputRequests": exchange.questions, "requestState": state}

    async def _deliver(self, exchange: _Exchange, result: JsonObject) -> JsonObject:
        await exchange.line.flush()
        for error in exchange.errors[-1:]:
            data = error.get("data")
            raise MCPError(
                error["code"], error["message"], data | {"_meta": result["_meta"]} if isinstance(data, dict) else data
            )
        return result

    def _answered(self, identity: tuple[object, ...], state: str, given: JsonObject) -> _Exchange:
        if not (exchange := self._waiting.get(state)) or exchange.identity != identity:
            raise MCPError(types.INVALID_PARAMS, _SPENT)
        del self._waiting[state]
        # With none of its answers, the question stands and is put again.
        if exchange.answer and exchange.is_asking and given.keys() & exchange.questions.keys():
            exchange.answer.set_result({key: given[key] for key in exchange.questions if key in given})
        return exchange

    async def _repeated(self, identity: tuple[object, ...], capabilities: JsonObject) -> _Exchange | None:
        """A client that never got a first question is given it again. One that starts over has dropped the old call."""
        for state, exchange in list(self._waiting.items()):
            if exchange.identity == identity and exchange.is_asking and exchange.task:
                del self._waiting[state]
                if exchange.rounds == 1 and exchange.capabilities == capabilities:
                    return exchange
                exchange.give_up("the client made the call anew")
                await asyncio.wait([exchange.task], timeout=5)
                break
        return None


def _capabilities(context: Context) -> JsonObject:
    declared = context.session.client_capabilities
    return declared.model_dump(by_alias=True, exclude_none=True, include=set(QUESTIONS.values())) if declared else {}
