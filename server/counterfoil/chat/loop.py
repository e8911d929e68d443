"""The chat loop. `service.py` reads the request and starts or resumes the turn. Then each round has these steps:

1. Ask the model. The dialect writes the request and reads the stream (`dialects/`), and a backend carries them.
2. Plan: decide who makes each call in the reply, or why nobody does (`planning.py`).
3. Stop if the model has used up its rounds, or keeps writing calls that cannot be read (`guard.py`).
4. If the calls are the gateway's, or were refused, get their results (`execution.py`) and go back to step 1.
5. Otherwise the reply is an answer, or has calls for the client. Judge it (`finishing/judging.py`).
6. If it fails and no action has been sent, tell the model why (`guard.py`) and go back to step 1.
7. Pass the answer on or withhold it, and store the verdict (`finishing/finisher.py`).

Nothing here knows any API's format.
"""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from counterfoil.chat import guard
from counterfoil.chat.backends.base import Backend
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import Dialect, Prompt, ReplyWriter
from counterfoil.chat.events import ModelError, ModelOutput, Started, StreamEvent, TextDelta
from counterfoil.chat.execution import StepRunner
from counterfoil.chat.finishing.finisher import Finisher
from counterfoil.chat.finishing.judging import Judgement, TurnJudge
from counterfoil.chat.planning import Planner, RoundRules, with_unique_ids
from counterfoil.chat.request import ToolChoice
from counterfoil.chat.state import Reply, Round
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.outcomes.states import Status
from counterfoil.storage.database import Database
from counterfoil.verdicts.evidence import ObservedCall


class Loop:
    def __init__(
        self,
        context: TurnContext,
        database: Database,
        model: "ModelCaller",
        runner: StepRunner,
        judge: TurnJudge,
        finisher: Finisher,
    ) -> None:
        self._context = context
        self._checkpoint = context.checkpoint
        self._database = database
        self._model = model
        self._planner = Planner(
            context.tools,
            context.history.transcript,
            context.terms.contract,
            context.reported,
            context.is_watched,
            context.answer_tools,
            context.history.transcript.default_grounding,
        )
        self._runner = runner
        self._judge = judge
        self._finisher = finisher

    async def run(self) -> Reply:
        rounds = self._checkpoint.rounds
        if self._context.is_resumed:
            await self._catch_up()
        while True:
            if not rounds or not rounds[-1].is_final:  # A resumed turn may have its answer already.
                # 1.
                output = await self._model.ask()
                # 2.
                rounds.append(await self._plan(output))
            current = rounds[-1]

            # 3.
            stop = guard.why_stop(self._checkpoint, self._context.model_config.max_steps)
            if stop:
                current.steps.clear()
                return await self._finisher.finish(await self._judge.judge(), stop)

            # 4.
            if not current.is_final:
                await self._runner.run([step for step in current.steps if step.result is None])
                continue

            # 5.
            judgement = await self._judge.judge()
            # 6.
            if self._may_retry(current, judgement):
                self._reject(current, judgement)
                continue
            # 7.
            return await self._finisher.finish(judgement)

    async def _catch_up(self) -> None:
        """Runs the steps that have not run, and learns what became of those that were waiting for approval."""
        rounds = self._checkpoint.rounds
        steps = [step for round_ in rounds if not round_.goes_to_client for step in round_.steps]
        were_waiting = [step for step in steps if step.status is Status.AWAITING_APPROVAL]
        due = [step for step in steps if step.result is None or step.status is Status.AWAITING_APPROVAL]
        self._checkpoint.reply = None
        await self._runner.run(due)

        has_news = any(step.status is not Status.AWAITING_APPROVAL for step in were_waiting)
        if has_news and rounds[-1].is_final:
            rounds.pop()  # That answer was written before the approver decided.

    async def _plan(self, output: ModelOutput) -> Round:
        context = self._context
        taken_ids = context.history.call_ids | {step.id for step in self._checkpoint.steps}
        calls = [self._planner.as_meant(call) for call in output.calls]
        output = replace(output, calls=with_unique_ids(calls, taken_ids, context.fingerprint))
        planner = self._planner.having_found({*context.found_tools, *(call.name for call in calls)})
        to_ground = {value for call in output.calls for _, value in planner.values_to_ground(call)}
        rules = RoundRules(
            grounded=await self._find_grounded(to_ground, output),
            unrepeatable=await self._find_unrepeatable(),
            tool_choice=context.tool_choice,
        )
        return planner.plan(output, self._checkpoint, rules)

    async def _find_grounded(self, values: set[str], output: ModelOutput) -> set[str]:
        """Those of `values` that the user or a tool's result has shown the model."""
        if not values:
            return set()
        history = self._context.history
        await self._recall_earlier_turns()
        found = history.shown_by_client(values, [*self._context.provider_calls, *output.provider_calls])
        missing = values - found
        if missing:
            found |= await self._database.read(
                partial(history.shown_by_gateway, values=missing, run_id=self._checkpoint.run)
            )
        return found

    async def _find_unrepeatable(self) -> list[ObservedCall]:
        """A model that is told that its answer has no call behind it may well repeat an earlier turn's action."""
        if not self._checkpoint.retries:
            return []
        await self._recall_earlier_turns()
        earlier = self._context.history.earlier_calls
        return [call for call in earlier if call.is_sent_action and call.status is not Status.FAILED]

    async def _recall_earlier_turns(self) -> None:
        history = self._context.history
        if not history.is_recalled:
            await self._database.catch_up()  # The previous turn's record may still be in the write queue.
            await self._database.read(history.recall_earlier_turns)

    def _may_retry(self, current: Round, judgement: Judgement) -> bool:
        context = self._context
        if current.awaits_results or context.only_flags or self._model.has_sent_text:
            return False
        if self._checkpoint.retries >= context.guard_config.retries:
            return False
        return guard.may_retry(judgement.verdict, judgement.case)

    def _reject(self, current: Round, judgement: Judgement) -> None:
        current.rejected = True
        note = guard.retry_note(judgement.verdict, judgement.case)
        if not current.steps:
            current.note = note
        for step in current.steps:  # The answer was a call, so the note is its result.
            step.owner = None
            step.result = note
        choice = guard.forced_choice(judgement.verdict, judgement.case, self._context.tools, self._context.tool_choice)
        if choice:
            self._model.force(choice)


class ModelCaller:
    """Step 1. It also passes the model's text on to the client as it comes, where that is safe."""

    def __init__(self, context: TurnContext, dialect: Dialect, backend: Backend, writer: ReplyWriter) -> None:
        self._context = context
        self._checkpoint = context.checkpoint
        self._dialect = dialect
        self._backend = backend
        self._writer = writer
        self._streams_live = context.streams_live
        self._separator = ""  # Goes between one round's text and the next's.

    @property
    def has_sent_text(self) -> bool:
        return bool(self._writer.sent_text)

    def force(self, choice: ToolChoice) -> None:
        """Sets the tool choice for the next round."""
        self._checkpoint.rounds[-1].forced = self._dialect.write_tool_choice(self._context.request, choice)

    async def ask(self) -> ModelOutput:
        rounds = self._checkpoint.rounds
        try:
            return await self._stream()
        except ModelError as error:
            was_forced = rounds and rounds[-1].forced
            if not was_forced or error.status not in (400, 422) or error.provider_calls:
                raise
        # Some servers refuse to force a call. The retry's note still asks for one.
        rounds[-1].forced = None
        return await self._stream()

    async def _stream(self) -> ModelOutput:
        context = self._context
        prompt = Prompt(
            hidden_rounds=context.history.hidden_rounds,
            turn_start=context.history.turn_start,
            rounds=self._checkpoint.rounds,
            tools=context.tools.offered_by_gateway,
            tool_choice=self._tool_choice(),
        )
        model_request = self._dialect.write_model_request(context.request, prompt, context.model_config)
        reader = self._dialect.new_stream_reader(self._new_text_reader())
        self._separator = "\n\n" if self._writer.sent_text.strip() else ""

        try:
            async with aclosing(self._backend.stream(model_request)) as chunks:
                async for chunk in chunks:
                    self._pass_on(reader.feed(chunk))
            self._pass_on(reader.close())
        except ModelError as error:
            error.provider_calls = reader.begun_calls()
            raise

        output = reader.output()
        self._checkpoint.add_usage(output.usage)
        return output

    def _tool_choice(self) -> Any:
        """For this round, in the dialect's form."""
        rounds = self._checkpoint.rounds
        choice = self._context.tool_choice
        if self._checkpoint.calling_rounds >= self._context.model_config.max_steps:
            answer_tool = next(iter(self._context.answer_tools), None)
            choice = ToolChoice("required", tool=answer_tool) if answer_tool else ToolChoice("none")
        elif choice.mode != "none" and rounds and rounds[-1].forced:
            return rounds[-1].forced
        return self._dialect.write_tool_choice(self._context.request, choice)

    def _new_text_reader(self) -> TextReader:
        config = self._context.model_config
        thinks_first = config.thinks_first
        if config.tool_format == "native":
            thinks_first = bool(thinks_first)  # The server takes reasoning out, so there is nothing to find out.
        # Holding text back costs nothing where it is held anyway, and Qwen's XML models need it.
        holds = not self._streams_live or config.tool_format in ("qwen_xml", "auto")
        return TextReader(config.tool_format, self._context.tools.schemas, thinks_first, holds=holds)

    def _pass_on(self, events: list[StreamEvent]) -> None:
        for event in events:
            if isinstance(event, Started):
                self._checkpoint.model = event.model or self._checkpoint.model or self._context.request.model
                self._writer.write(Started(self._checkpoint.model, event.echo))
            elif self._streams_live and isinstance(event, TextDelta):
                self._writer.write(TextDelta(self._separator + event.text, event.echo))
                self._separator = ""
            elif self._streams_live:
                self._writer.write(event)
