"""Where a chat request arrives. One with nothing to guard is forwarded. For any other, this sets up the loop."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

import anyio

from counterfoil.auth.principal import Principal
from counterfoil.calls.gateway import Gateway
from counterfoil.catalog.catalog import Catalog
from counterfoil.chat import guard
from counterfoil.chat.backends.base import Backends, OpenModel
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import History, MemoryKeys, TurnContext
from counterfoil.chat.dialects.base import Dialect, Send
from counterfoil.chat.execution import StepRunner
from counterfoil.chat.finishing import Finisher
from counterfoil.chat.loop import Loop, ModelCaller
from counterfoil.chat.request import ChatError, ChatRequest, Toolset, select_tools
from counterfoil.chat.state import Reply
from counterfoil.cluster.leases import Membership
from counterfoil.config.model import Config, GuardConfig
from counterfoil.errors import Problem
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.states import NEVER_SENT
from counterfoil.runs.lifecycle import Runs, check_contract
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.contracts import RunTerms
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.messages import invalid, show_everything, user_text
from counterfoil.verdicts.transcripts.transcript import Transcript

log = logging.getLogger(__name__)

# Shorter texts than these are read in a few milliseconds, which is not worth a thread.
LONG_REQUEST = 100_000
LONG_TASK = 5000

MAX_TASK = 98_000


class Chat:
    def __init__(
        self,
        *,
        gateway: Gateway,
        runs: Runs,
        database: Database,
        catalog: Catalog,
        sources: Sources,
        membership: Membership,
        config: Callable[[], Config],
    ) -> None:
        self._gateway = gateway
        self._runs = runs
        self._database = database
        self._catalog = catalog
        self._sources = sources
        self._membership = membership
        self._config = config
        self._backends = Backends(lambda: config().model)

    async def complete(
        self, principal: Principal, dialect: Dialect, request: ChatRequest, send: Send
    ) -> JsonObject | None:
        """Returns the reply's body or, for a streamed request, gives its chunks to `send`."""
        async with self._backends.use() as model:
            if model.config.tools or request.options.tools:
                await self._sources.wait_briefly_for_tools()
            tools = select_tools(request, principal, self._catalog.all(), model.config.tools)
            if tools.schemas or tools.gateway_tools_missing or request.options.contract:
                return await self._run_turn(principal, dialect, request, tools, model, send)

            model_request = dialect.write_model_request(request, None, model.config)
            async with aclosing(model.backend.stream(model_request)) as chunks:
                return await dialect.forward(request, chunks, send)

    async def models(self, *, ask: bool = False) -> list[JsonObject]:
        """Each has an `id`. With `ask`, the server is asked even if the config names the model."""
        async with self._backends.use() as model:
            if model.config.name and not ask:
                return [{"id": model.config.name}]
            return await model.backend.models()

    async def close(self) -> None:
        await self._backends.close()

    async def _run_turn(
        self, principal: Principal, dialect: Dialect, request: ChatRequest, tools: Toolset, model: OpenModel, send: Send
    ) -> JsonObject | None:
        if request.why_unguardable:
            raise invalid(request.why_unguardable)
        check_contract(request.options, tools.schemas)
        guard_config = self._config().guard
        reader = claim_reader(guard_config)
        context, checkpointer = await self._begin_turn(principal, dialect, request, tools, model, guard_config, reader)

        delivered = False  # It stays so if the caller hangs up, and then an identical request can resume the turn.
        did_nothing = False
        try:
            writer = dialect.new_reply_writer(request, context.checkpoint.model or request.model, send)
            runner = StepRunner(context, self._gateway, checkpointer, writer)
            finisher = Finisher(context, self._database, self._runs, reader, checkpointer, writer)
            caller = ModelCaller(context, dialect, model.backend, writer)
            reply = _finished_reply(checkpointer) or await Loop(context, self._database, caller, runner, finisher).run()
            delivered = True
            did_nothing = reply.error is not None
        except Exception as error:
            delivered = True
            raise _as_unretryable(context, error) from None
        finally:
            checkpointer.release(delivered=delivered, frees_key=did_nothing)

        report: JsonObject = {"run": context.checkpoint.run, "verdict": reply.verdict}
        if request.options.show_calls and not request.streams:
            report["calls"] = runner.reports
        if reply.error:
            code, message = reply.error
            raise ChatError(code, message, 422, "counterfoil_guard", report)
        return writer.finish(reply, context.checkpoint.usage, report)

    async def _begin_turn(
        self,
        principal: Principal,
        dialect: Dialect,
        request: ChatRequest,
        tools: Toolset,
        model: OpenModel,
        guard_config: GuardConfig,
        reader: ClaimReader,
    ) -> tuple[TurnContext, Checkpointer]:
        """Reads the conversation, and starts or resumes the turn. The caller must release the checkpointer."""
        identity = json.dumps(request.identity, sort_keys=True)
        salt = self._database.keys.fingerprint(["chat", principal.client, request.subject])
        fingerprint = hashlib.sha256(f"{salt}{identity}".encode()).hexdigest()

        read_history = partial(self._read_history, principal, dialect, request, tools, guard_config, salt)
        history = await anyio.to_thread.run_sync(read_history) if len(identity) >= LONG_REQUEST else read_history()
        transcript = history.transcript
        action_tools = transcript.action_tools | tools.gateway_actions

        terms = _terms_of(request, transcript.task, guard_config)
        read_task = partial(reader.read_task, terms.task, action_tools)
        task = await anyio.to_thread.run_sync(read_task) if len(terms.task or "") >= LONG_TASK else read_task()

        reported: list[ObservedCall] = []
        if transcript.last_turn_calls():
            reported = await self._database.read(partial(history.read_reported_calls, contract=terms.contract))

        checkpointer = Checkpointer(
            self._database,
            self._membership,
            run=self._runs.new_row(principal, terms, task),
            key=request.key,
            fingerprint=fingerprint,
            unanswered_key=history.keys.unanswered,
        )
        try:
            await checkpointer.begin(terms, history.inherited_steps, may_act=bool(tools.gateway_actions))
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

    def _read_history(
        self,
        principal: Principal,
        dialect: Dialect,
        request: ChatRequest,
        tools: Toolset,
        guard_config: GuardConfig,
        salt: str,
    ) -> History:
        messages = dialect.read_messages(request)
        typed_by_user = user_text(messages)
        default_grounding = None
        if show_everything(messages) and not request.has_provider_tools:
            default_grounding = DefaultGrounding(tools.documents, typed_by_user)
        layers_of = partial(self._catalog.layers_for, principal.may_use)
        transcript = Transcript(messages, tools.client, guard_config, layers_of, default_grounding)
        return History(principal.client, transcript, MemoryKeys(salt, messages), request.options.given(typed_by_user))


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
    if checkpointer.is_resumed and checkpointer.run["closed_at"]:
        return checkpointer.checkpoint.reply
    return None


def _as_unretryable(context: TurnContext, error: Exception) -> Exception:
    """Once an action has been sent, a retry could repeat it. So any error becomes a 400, which no client retries."""
    actions = [
        ObservedCall(step.call or "", step.tool, step.status, arguments=context.masker(step.tool).sent(step.arguments))
        for step in context.checkpoint.steps
        if step.action and step.status
    ]
    if all(action.status in NEVER_SENT for action in actions):
        return error
    if not isinstance(error, Problem):
        log.error("A chat turn failed unexpectedly.", exc_info=error)
        error = Problem("internal_error", "The gateway failed unexpectedly. Its log has the details.")

    summary = guard.summarise_actions(error.message.rstrip(".") + ".", actions)
    if context.request.key:
        advice = "Repeat the request with its Idempotency-Key to resume it."
    else:
        advice = "Do not repeat the request."
    report = {"run": context.checkpoint.run, "verdict": None}
    return ChatError(error.code, f"{summary} {advice}", 400, "counterfoil_interrupted", report)
