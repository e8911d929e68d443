"""Answers chat requests: passes them through, or plays them as guarded turns."""

import hashlib
import json
import logging
from collections.abc import Callable
from functools import partial

import anyio
import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.gateway import Gateway
from counterfoil.catalog.catalog import Catalog
from counterfoil.chat import guard
from counterfoil.chat.backend import Backend
from counterfoil.chat.backends import Backends
from counterfoil.chat.history import History
from counterfoil.chat.journal import Journal
from counterfoil.chat.memory import Thread
from counterfoil.chat.relay import relay
from counterfoil.chat.replies import ChatError, Replier, Send
from counterfoil.chat.request import ChatRequest, invalid
from counterfoil.chat.scene import Scene
from counterfoil.chat.toolbox import Toolbox, toolbox_for
from counterfoil.chat.turn import Turn
from counterfoil.cluster.leases import Membership
from counterfoil.config.model import Config, ModelConfig
from counterfoil.errors import Problem
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.runs.lifecycle import RunKeeper, check_contract
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.tasks import Task, classify
from counterfoil.verdicts.terms import RunTerms
from counterfoil.verdicts.transcripts.conversation import Transcript
from counterfoil.verdicts.transcripts.messages import read_messages

log = logging.getLogger(__name__)

_SHORT_REQUEST = 100_000  # read in a few milliseconds, so not worth a thread
_HALF_A_TASK = 49_000


class Chat:
    def __init__(
        self,
        *,
        gateway: Gateway,
        keeper: RunKeeper,
        database: Database,
        catalog: Catalog,
        sources: Sources,
        membership: Membership,
        config: Callable[[], Config],
    ) -> None:
        self._gateway = gateway
        self._keeper = keeper
        self._database = database
        self._catalog = catalog
        self._sources = sources
        self._membership = membership
        self._config = config
        self._backends = Backends(lambda: config().model)

    async def models(self, *, ask: bool = False) -> list[JsonObject]:
        """`ask` goes to the server even where the config names the model."""
        async with self._backends.use() as current:
            name = current.config.name
            listed = [{"id": name}] if name and not ask else await current.backend.models()
        return [{"object": "model", "created": 0, "owned_by": "counterfoil"} | model for model in listed]

    async def complete(self, principal: Principal, request: ChatRequest, send: Send) -> JsonObject | None:
        """Returns the completion or, for a streamed request, gives its chunks to `send`."""
        async with self._backends.use() as current:
            return await self._complete(principal, request, current.config, current.backend, send)

    async def close(self) -> None:
        await self._backends.close()

    async def _complete(
        self, principal: Principal, request: ChatRequest, config: ModelConfig, backend: Backend, send: Send
    ) -> JsonObject | None:
        if config.tools or request.options.tools:
            await self._sources.settle_briefly()
        toolbox = toolbox_for(request, principal, self._catalog.all(), config.tools)
        if not (toolbox.schemas or toolbox.out_of_reach or request.options.contract):
            return await relay(backend, config, request, send)
        if request.body.get("n") not in (None, 1):
            raise invalid("n must be 1 where there are tools or a contract: each choice would make its own calls.")
        return await self._play(await self._set_scene(principal, request, toolbox, config, backend, send))

    async def _set_scene(
        self,
        principal: Principal,
        request: ChatRequest,
        toolbox: Toolbox,
        config: ModelConfig,
        backend: Backend,
        send: Send,
    ) -> Scene:
        rules = self._config().guard
        options = request.options
        check_contract(options, toolbox.schemas)
        text = json.dumps(request.substance, sort_keys=True)
        salt = self._database.keys.fingerprint(["chat", principal.client, request.subject])
        fingerprint = hashlib.sha256(f"{salt}{text}".encode()).hexdigest()

        def read_messages_and_task() -> tuple[History, list[str], RunTerms, Task]:
            layers_of = partial(self._catalog.layers_for, principal.may_use)
            transcript = Transcript(read_messages(request.messages), toolbox.client, rules, layers_of)
            if request.has_provider_tools:
                transcript.default_grounding = None
            elif transcript.default_grounding:
                transcript.default_grounding = DefaultGrounding(toolbox.definitions, transcript.user_text)
            history = History(transcript, Thread(salt, transcript.messages), options.given(transcript.user_text))
            acting = [*transcript.action_tools, *toolbox.gateway_actions]
            asked = options.model_dump(include={"expect", "allow", "known"}) | {"mode": options.mode or rules.mode}
            terms = RunTerms.model_validate(asked | {"task": _shortened(transcript.task), "subject": request.subject})
            return history, acting, terms, classify(terms.task, rules.vocabulary, acting)

        is_short = len(text) < _SHORT_REQUEST and len(str(request.messages[-1])) < _SHORT_REQUEST // 20
        history, acting, terms, task = (
            read_messages_and_task() if is_short else await anyio.to_thread.run_sync(read_messages_and_task)
        )
        journal = Journal(
            self._database,
            self._membership,
            self._keeper.draft(principal, terms, task),
            request.key,
            fingerprint,
            history.thread.unanswered_key,
        )
        continues = bool(history.transcript.latest_calls())
        reported = (
            await self._database.read(partial(_reported, history=history, principal=principal, terms=terms))
            if continues
            else []
        )
        earlier = await journal.find_earlier() if toolbox.gateway_actions or request.key else None
        scene = Scene(
            database=self._database,
            max_body=self._config().traces.max_body,
            gateway=self._gateway,
            keeper=self._keeper,
            backend=backend,
            config=config,
            guard=rules,
            principal=principal,
            request=request,
            fingerprint=fingerprint,
            toolbox=toolbox,
            action_tools=acting,
            history=history,
            reported=reported,
            terms=terms,
            task=task,
            journal=journal,
            replier=Replier(request, send),
        )
        try:
            await scene.journal.begin(earlier, scene.terms, scene.history.inherited)
        except BaseException:
            scene.journal.release(delivered=False, forget=False)
            raise
        return scene

    async def _play(self, scene: Scene) -> JsonObject | None:
        journal, delivered, refused = scene.journal, False, False
        scene.replier.model = journal.checkpoint.model or scene.replier.model
        try:
            reply = await Turn(scene).play()
            delivered, refused = True, bool(reply.error)
        except Exception as error:
            delivered = True
            raise _unretryable(scene, error) or error from None
        finally:
            journal.release(delivered=delivered, forget=refused)  # a request that did nothing does not use up its key
        return scene.replier.finish(reply, journal.run["id"], journal.checkpoint.usage)


def _shortened(task: str | None) -> str | None:
    """What is asked stands before or after a pasted document."""
    return task if not task or len(task) <= 2 * _HALF_A_TASK else f"{task[:_HALF_A_TASK]}\n{task[-_HALF_A_TASK:]}"


def _reported(connection: sa.Connection, history: History, principal: Principal, terms: RunTerms) -> list[Fact]:
    history.recall_this_turn(connection)
    history.recall_earlier_turns(connection)
    transcript = history.transcript
    calls = transcript.latest_calls()
    needed = {value for call in calls for _, value in transcript.needed(call.name, call.arguments)}
    known = history.has_shown(needed, in_messages=False)
    known |= history.shown_by_gateway(connection, principal.client, None, needed - known)
    return transcript.latest_facts(known, terms.contract)


def _unretryable(scene: Scene, error: Exception) -> ChatError | None:
    """After a dispatch, an error must not look like one to retry. 400 is the status that no client library retries."""
    steps = [step for step in scene.journal.checkpoint.steps if step.action and step.status]
    if all(step.status in NEVER_SENT for step in steps):
        return None
    if not isinstance(error, Problem):
        log.error("A chat turn failed unexpectedly.", exc_info=error)
        error = Problem("internal_error", "The gateway failed unexpectedly. Its log has the details.")
    facts = [
        Fact(
            step.call or "",
            step.tool,
            step.status or Status.UNKNOWN,
            arguments=scene.masker(step.tool).sent(step.arguments),
        )
        for step in steps
    ]
    advice = (
        "Repeat the request with its Idempotency-Key to resume it."
        if scene.request.key
        else "Do not repeat the request."
    )
    message = f"{guard.account(error.message.rstrip('.') + '.', facts)} {advice}"
    ours = {"counterfoil": {"run": scene.journal.run["id"], "verdict": None}}
    return ChatError(error.code, message, 400, "counterfoil_interrupted", ours)
