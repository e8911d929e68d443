"""Where a chat request arrives. One with nothing to guard is forwarded. For any other, this sets up the loop."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar, TypeVarTuple

import anyio
import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.gateway import Gateway
from counterfoil.catalog.catalog import Catalog
from counterfoil.chat import guard, store
from counterfoil.chat.backends.base import Backends, OpenModel
from counterfoil.chat.checkpointer import Checkpointer, EarlierRequests
from counterfoil.chat.context import History, TurnContext
from counterfoil.chat.dialects.base import Dialect, Prompt, Send
from counterfoil.chat.events import ModelError
from counterfoil.chat.execution import StepRunner
from counterfoil.chat.finishing.finisher import Finisher
from counterfoil.chat.finishing.judging import TurnJudge
from counterfoil.chat.loop import Loop, ModelCaller
from counterfoil.chat.memory_keys import MemoryKeys
from counterfoil.chat.request import ChatError, ChatRequest
from counterfoil.chat.state import KeptReply, Reply
from counterfoil.chat.tools import Toolset, fronted_tools, is_side_task, select_tools, within_limit
from counterfoil.cluster.leases import Membership
from counterfoil.config.model import Config, GuardConfig, ModelApi
from counterfoil.errors import Problem
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.states import NEVER_SENT
from counterfoil.runs.lifecycle import Runs, check_contract
from counterfoil.search.finder import ToolFinder
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.contracts import RunTerms
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.messages import invalid, show_everything, user_text
from counterfoil.verdicts.transcripts.nested import with_nested_history
from counterfoil.verdicts.transcripts.transcript import Transcript

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

LONG_TASK = 5000  # A shorter one is read in a few milliseconds, which is not worth a thread.
MAX_TASK = 98_000
RECENT_MESSAGES = 5


class Chat:
    def __init__(
        self,
        *,
        gateway: Gateway,
        runs: Runs,
        database: Database,
        catalog: Catalog,
        finder: ToolFinder,
        sources: Sources,
        membership: Membership,
        config: Callable[[], Config],
    ) -> None:
        self._gateway = gateway
        self._runs = runs
        self._database = database
        self._catalog = catalog
        self._finder = finder
        self._sources = sources
        self._membership = membership
        self._config = config
        self._backends = Backends(lambda: config().model)

    async def complete(
        self, principal: Principal, dialect: Dialect, request: ChatRequest, send: Send, replied: asyncio.Future[None]
    ) -> JsonObject | None:
        """Returns the reply's body or, for a streamed request, gives its chunks to `send`.

        The caller must set `replied` once it has written the reply, or never will.
        """
        async with self._backends.use(dialect.api) as model:
            request = await self._with_kept_replies(principal, request)
            tools = await self._select_tools(principal, request, model)
            keep = partial(self._keep, principal, request)
            history = await self._history_to_guard(principal, dialect, request, tools)
            if history:
                return await self._run_turn(principal, dialect, request, tools, history, model, send, replied)

            model_request = dialect.write_model_request(request, None, model.config)
            async with aclosing(model.backend.stream(model_request)) as chunks:
                return await dialect.forward(request, chunks, send, keep)

    async def relay(
        self, principal: Principal, dialect: Dialect, request: ChatRequest, ending: str, *, with_tools: bool
    ) -> JsonObject:
        """For a route that gives no answer, such as a count of tokens. It is shown all that the model would be."""
        async with self._backends.use(dialect.api) as model:
            request = await self._with_kept_replies(principal, request)
            tools = await self._select_tools(principal, request, model)
            history = await self._history_to_guard(principal, dialect, request, tools)
            prompt = None
            if history:
                offered = tools.offered_by_gateway if with_tools else {}
                tool_choice = dialect.write_tool_choice(request, request.tool_choice)
                prompt = Prompt(history.hidden_rounds, history.turn_start, (), offered, tool_choice)
            written = dialect.write_model_request(request, prompt, model.config)
            body = {name: value for name, value in written.body.items() if name != "stream"}
            return await model.backend.post(replace(written, path=f"{written.path}/{ending}", body=body))

    async def models(self, api: ModelApi, *, ask: bool = False) -> list[JsonObject]:
        """Each has an `id`. With `ask`, the server is asked even if the config names the model."""
        async with self._backends.use(api) as model:
            if model.config.name and not ask:
                return [{"id": model.config.name}]
            return await model.backend.models()

    async def close(self) -> None:
        await self._backends.close()

    async def _with_kept_replies(self, principal: Principal, request: ChatRequest) -> ChatRequest:
        if not request.references:
            return request
        find = partial(store.find_replies, client=principal.client, subject=request.subject, ids=request.references)
        return replace(request, kept=await self._database.read(find))

    async def _keep(self, principal: Principal, request: ChatRequest, kept: Mapping[str, KeptReply]) -> None:
        """It is waited for, since the client may name the reply at once, and at another node."""
        if kept:
            at_most = self._config().traces.keep_bodies or store.REPLY_KEPT_FOR
            rows = store.reply_rows(self._database.keys, principal.client, request.subject, kept, at_most)
            await self._database.write(partial(store.save_replies, rows=rows), [f"replies {principal.client}"])

    async def _select_tools(self, principal: Principal, request: ChatRequest, model: OpenModel) -> Toolset:
        if model.config.tools or request.options.tools:
            await self._sources.wait_briefly_for_tools()
        return select_tools(request, principal, self._catalog.all(), model.config)

    async def _history_to_guard(
        self, principal: Principal, dialect: Dialect, request: ChatRequest, tools: Toolset
    ) -> History | None:
        """None if the request has nothing to guard."""
        options = request.options
        is_by_request = request.tools or request.built_in_tools or options.tools or options.contract
        is_by_config = tools.gateway or tools.gateway_tools_missing
        try:
            history = await _off_loop_if(request.is_long, self._read_history, principal, dialect, request, tools)
        except Problem:
            if is_by_request or is_by_config:
                raise
            return None  # The provider may know more of this format than the gateway does.

        def recall(connection: sa.Connection) -> None:
            history.recall_replies(connection)
            history.recall_handoff(connection, tools.client)

        transcript = history.transcript
        has_calls = any(message.calls or message.role == "tool" for message in transcript.last_turn)
        if is_by_request or has_calls or (is_by_config and not is_side_task(transcript.messages)):
            await self._database.read(recall)
            return history

        await self._database.read(partial(history.recall_handoff, offered=tools.client))
        may_be_repeated = request.key and history.may_repeat_ended_turn  # Then it must get the same reply.
        if not history.this_turns_runs and not may_be_repeated:
            return None
        await self._database.read(history.recall_replies)
        return history

    async def _run_turn(
        self,
        principal: Principal,
        dialect: Dialect,
        request: ChatRequest,
        tools: Toolset,
        history: History,
        model: OpenModel,
        send: Send,
        replied: asyncio.Future[None],
    ) -> JsonObject | None:
        if request.why_unguardable:
            raise invalid(request.why_unguardable)
        has_unlisted_tools = tools.client_has_search or any(name.startswith("mcp") for name in request.built_in_tools)
        if not has_unlisted_tools:
            check_contract(request.options, tools.schemas | {name: {} for name in request.built_in_tools})
        tools = await _fit_tools(self._finder, request, tools, history, model.config.max_tools)
        reader = claim_reader(self._config().guard)
        context, checkpointer = await self._begin_turn(principal, request, tools, history, model, reader)

        delivered = False  # It stays so if the caller hangs up, and then an identical request can resume the turn.
        did_nothing = False
        try:
            writer = dialect.new_reply_writer(request, context.checkpoint.model or request.model, send)
            runner = StepRunner(context, self._gateway, self._finder, checkpointer, writer)
            judge = TurnJudge(context, self._database, self._runs, reader, checkpointer, writer)
            finisher = Finisher(context, self._database, self._runs, judge, checkpointer, writer)
            caller = ModelCaller(context, dialect, model.backend, writer)
            loop = Loop(context, self._database, caller, runner, judge, finisher)
            reply = _finished_reply(checkpointer) or await loop.run()
            if not reply.error:
                await self._keep(principal, request, writer.to_keep(reply))
            delivered = True
            did_nothing = reply.error is not None
        except Exception as error:
            delivered = not request.streams  # Some clients answer an error in a stream by sending the request again.
            raise _as_unretryable(context, error) from None
        finally:
            release = partial(checkpointer.release, delivered=delivered, frees_key=did_nothing)
            if delivered and request.key is None:  # That deletes the turn, which a crash before the reply would need.
                replied.add_done_callback(lambda _: release())
            else:
                release()

        report: JsonObject = {"run": context.checkpoint.run, "verdict": reply.verdict}
        if request.options.show_calls:
            report["calls"] = runner.reports
        if reply.error:
            code, message = reply.error
            raise ChatError(code, message, 422, "counterfoil_guard", report)
        return writer.finish(reply, context.checkpoint.usage, report)

    async def _begin_turn(
        self,
        principal: Principal,
        request: ChatRequest,
        tools: Toolset,
        history: History,
        model: OpenModel,
        reader: ClaimReader,
    ) -> tuple[TurnContext, Checkpointer]:
        """Starts, continues or resumes the turn. The caller must release the checkpointer."""
        guard_config = self._config().guard
        fingerprint = hashlib.sha256(f"{self._salt(principal, request)}{request.identity_text}".encode()).hexdigest()
        transcript = history.transcript
        built_in_actions = {name: "" for name in request.built_in_tools if transcript.has_effect(name)}
        action_tools = transcript.action_tools | built_in_actions | tools.gateway_actions

        terms = _terms_of(request, transcript.task, guard_config)
        is_long = len(terms.task or "") >= LONG_TASK
        task = await _off_loop_if(is_long, reader.read_task, terms.task, action_tools, transcript.previous_answer)

        calls = transcript.last_turn_calls()
        reported: list[ObservedCall] = []
        if any(call.name in history.fronted for call in calls):
            await self._database.catch_up()  # A look-up's trace may still be in the write queue.
            await self._database.read(history.join_direct_calls)
        if calls:
            reported = await self._database.read(partial(history.read_reported_calls, contract=terms.contract))

        checkpointer = Checkpointer(
            self._database,
            self._membership,
            run=self._runs.new_row(principal, terms, task),
            key=request.key,
            fingerprint=fingerprint,
            unanswered_key=history.keys.unanswered,
        )
        earlier = EarlierRequests(next(reversed(history.this_turns_runs), None), history.inherited_calls)
        try:
            await checkpointer.begin(terms, earlier, may_act=bool(tools.gateway_actions))
        except BaseException:
            checkpointer.release(delivered=False)
            raise

        context = TurnContext(
            principal=principal,
            request=request,
            fingerprint=fingerprint,
            tools=tools,
            action_tools=action_tools,
            history=history,
            reported=reported,
            terms=terms,
            task=task,
            checkpoint=checkpointer.checkpoint,
            is_resumed=checkpointer.is_resumed,
            model_config=model.config,
            guard_config=guard_config,
            max_body=self._config().traces.max_body,
        )
        return context, checkpointer

    def _salt(self, principal: Principal, request: ChatRequest) -> str:
        return self._database.keys.fingerprint(["chat", principal.client, request.subject])

    def _read_history(self, principal: Principal, dialect: Dialect, request: ChatRequest, tools: Toolset) -> History:
        messages = with_nested_history(dialect.read_messages(request))
        typed_by_user = user_text(messages)
        default_grounding = None
        if show_everything(messages) and not request.has_provider_tools:
            default_grounding = DefaultGrounding(tools.documents, typed_by_user)
        layers_of = partial(self._catalog.layers_for, principal.may_use)
        transcript = Transcript(messages, tools.client, self._config().guard, layers_of, default_grounding)

        clients_tools = {*tools.client, *(call.name for message in messages for call in message.calls)}
        usable = {tool.name: tool for tool in self._catalog.all() if clients_tools and principal.may_use(tool.name)}
        if tools.client_has_search:
            clients_tools.update(usable)
        return History(
            client=principal.client,
            transcript=transcript,
            keys=MemoryKeys(self._salt(principal, request), messages),
            given=request.options.given(typed_by_user),
            fronted=fronted_tools(clients_tools, usable),
        )


async def _off_loop_if(is_slow: bool, function: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    if is_slow:
        return await anyio.to_thread.run_sync(function, *arguments)
    return function(*arguments)


async def _fit_tools(
    finder: ToolFinder, request: ChatRequest, tools: Toolset, history: History, max_tools: int
) -> Toolset:
    """OpenAI refuses a request with too many."""
    if tools.has_search or request.listed_tools is None:
        return tools
    if request.listed_tools + len(tools.offered_by_gateway) <= max_tools:
        return tools
    expected = [entry.tool for entry in request.options.expect or ()]
    needed = [*expected, *(request.tool_choice.permitted or ()), *(step.tool for step in history.inherited_steps)]
    said = [message.text for message in history.transcript.messages if message.role in ("user", "assistant")]
    recent = "\n".join(reversed(said[-RECENT_MESSAGES:]))
    matching = await finder.rank(history.client, recent)
    return within_limit(tools, max_tools - request.listed_tools, [*needed, *matching])


def _terms_of(request: ChatRequest, task: str | None, guard_config: GuardConfig) -> RunTerms:
    if task and len(task) > MAX_TASK:
        # In a message with a pasted document, the request stands at the start or at the end.
        half = MAX_TASK // 2
        task = f"{task[:half]}\n{task[-half:]}"
    options = request.options
    fields = options.model_dump(include={"expect", "allow", "known"})
    fields |= {"mode": options.mode or guard_config.mode, "task": task, "subject": request.subject}
    return RunTerms.model_validate(fields)


def _finished_reply(checkpointer: Checkpointer) -> Reply | None:
    """A request that repeats a finished one gets the same reply."""
    checkpoint = checkpointer.checkpoint
    if checkpoint.reply and (checkpointer.run["closed_at"] or checkpoint.rounds[-1].awaits_results):
        return checkpoint.reply
    return None


def _as_unretryable(context: TurnContext, error: Exception) -> Exception:
    """Once an action has been sent, a retry could repeat it. So any error becomes a 400, which no client retries."""
    actions = [
        ObservedCall(step.call or "", step.tool, step.status, arguments=context.masker(step.tool).sent(step.arguments))
        for step in context.checkpoint.steps
        if step.action and step.status
    ]
    transcript = context.history.transcript
    cut_off = error.provider_calls if isinstance(error, ModelError) else []
    by_provider = [transcript.observe(call) for call in (*context.provider_calls, *cut_off) if call.name]
    actions += [replace(call, arguments={}) for call in by_provider if call.action]
    if all(action.status in NEVER_SENT for action in actions):
        return error
    if not isinstance(error, Problem):
        log.error("A chat turn failed unexpectedly.", exc_info=error)
        error = Problem("internal_error", "The gateway failed unexpectedly. Its log has the details.")

    summary = guard.summarise_actions(error.message.rstrip(".") + ".", actions)
    # A reply that failed is not in the checkpoint, so on resuming the provider would make its calls again.
    if context.request.key and not any(transcript.observe(call).action for call in cut_off if call.name):
        advice = "Repeat the request with its Idempotency-Key to resume it."
    else:
        advice = "Do not repeat the request."
    report = {"run": context.checkpoint.run, "verdict": None}
    return ChatError(error.code, f"{summary} {advice}", 400, "counterfoil_interrupted", report)
