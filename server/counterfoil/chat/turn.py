"""The loop: ask the model, run its calls, ask again, until there is an answer or the client has calls to make."""

from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Any

from counterfoil.calls.result import CallResult
from counterfoil.chat import guard, prompt, tool_choice
from counterfoil.chat.assembly import Assembler, choices_in
from counterfoil.chat.batch import Batch
from counterfoil.chat.checkpoint import Reply, Round, Step
from counterfoil.chat.closing import Closing
from counterfoil.chat.output import ModelError, Output
from counterfoil.chat.planning import Planner, with_ids
from counterfoil.chat.replies import add_usage
from counterfoil.chat.scene import Scene
from counterfoil.chat.text_calls import TextReader
from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.util.jsontext import JsonObject

_SHOWN_RESULT = 2000


class Turn:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._checkpoint = scene, scene.journal.checkpoint
        self._batch = Batch(scene.gateway, scene.journal, scene.principal, scene.history, self._report)
        self._planner = Planner(scene.toolbox, scene.history.transcript, scene.terms.contract, scene.reported)
        self._closing = Closing(scene)

    async def play(self) -> Reply:
        checkpoint, rounds = self._checkpoint, self._checkpoint.rounds
        if checkpoint.reply and self._scene.journal.run["closed_at"]:
            return checkpoint.reply
        await self._catch_up()
        while True:
            if not rounds or not rounds[-1].is_last:
                rounds.append(await self._plan(await self._ask()))
            if stop := self._why_stop():
                rounds[-1].steps.clear()
                return await self._closing.conclude(stop)
            if rounds[-1].is_last and not await self._closing.asks_again(self._requested_choice()):
                return await self._closing.conclude()
            if due := [step for step in rounds[-1].steps if step.result is None]:
                await self._batch.run(due)

    async def _catch_up(self) -> None:
        """For a resumed turn: runs what has not run, and learns what became of the calls that were waiting."""
        rounds = self._checkpoint.rounds
        steps = [step for past in rounds if not past.hands_over for step in past.steps]
        waiting = [step for step in steps if step.status is Status.AWAITING_APPROVAL]
        self._checkpoint.reply = None
        if due := [step for step in steps if step.result is None or step.status is Status.AWAITING_APPROVAL]:
            await self._batch.run(due)
        if rounds and rounds[-1].is_last and any(step.status is not Status.AWAITING_APPROVAL for step in waiting):
            rounds.pop()  # that answer is out of date

    @property
    def _calling_rounds(self) -> int:
        return sum(not past.is_last and not past.rejected for past in self._checkpoint.rounds)

    def _why_stop(self) -> Problem | None:
        most = self._scene.config.max_steps
        if [past.fault for past in self._checkpoint.rounds[-2:]] == ["truncated"] * 2:
            return Problem("truncated", "The model's tool calls were cut off twice. Raise its token limit.")
        if [past.fault for past in self._checkpoint.rounds[-3:]] == ["malformed_call"] * 3:
            return Problem("malformed_call", "Three times in a row, the model gave no answer and no readable call.")
        if self._calling_rounds > most:
            return Problem("max_steps", f"The model gave no answer within {most} rounds of calls ([model] max_steps).")
        return None

    def _tool_choice(self) -> Any:
        rounds = self._checkpoint.rounds
        requested = self._requested_choice()
        if requested == "none" or self._calling_rounds >= self._scene.config.max_steps:
            return "none"
        if rounds and rounds[-1].forced:
            return rounds[-1].forced
        return requested

    def _requested_choice(self) -> Any:
        """A demand for a call is met once. Repeating it would leave the model no way to answer, and repeat the call."""
        asked = self._scene.request.body.get("tool_choice")
        steps = (*self._scene.history.inherited, *self._checkpoint.steps)
        is_met = any(step.owner == "gateway" and step.status is not Status.REFUSED for step in steps)
        if is_met and asked not in (None, "none"):
            return tool_choice.with_mode(asked, "auto")
        return asked

    async def _ask(self) -> Output:
        scene, rounds = self._scene, self._checkpoint.rounds
        messages = prompt.messages_for(scene.request.messages, scene.history.hidden, rounds)
        body = scene.request.for_model(
            prompt.with_cache_mark(messages) if scene.config.prompt_cache else messages, scene.config.name
        )
        if tools := scene.toolbox.offered:
            body |= {"tools": tools} | ({"tool_choice": choice} if (choice := self._tool_choice()) else {})
        else:
            body.pop("parallel_tool_calls", None)
        try:
            return await self._stream(body)
        except ModelError as error:
            if error.status not in (400, 422) or not (rounds and rounds[-1].forced):
                raise
            rounds[-1].forced = None  # some models cannot be forced, so this one is only told
            return await self._ask()

    async def _stream(self, body: JsonObject) -> Output:
        scene, replier = self._scene, self._scene.replier
        assembler, usage = Assembler(self._reader()), dict[str, Any]()
        gap = "\n\n" if replier.shown.strip() else ""

        def show(delta: JsonObject) -> None:
            nonlocal gap
            if scene.is_live and delta:
                if "content" in delta:
                    delta["content"], gap = gap + delta["content"], ""
                replier.show(delta)

        async with aclosing(scene.backend.stream(body)) as chunks:
            async for chunk in chunks:
                choices = choices_in(chunk)
                replier.model = self._checkpoint.model = str(chunk.get("model") or replier.model)
                replier.begin()
                usage = chunk["usage"] if isinstance(chunk.get("usage"), dict) else usage
                for choice in choices:
                    show(assembler.add(choice))
        show(assembler.close())
        add_usage(self._checkpoint.usage, usage)
        return assembler.output()

    def _reader(self) -> TextReader:
        config = self._scene.config
        # Holding text back costs nothing where it is held anyway, and Qwen's XML models need it.
        holds = config.tool_format in ("qwen_xml", "auto") or not self._scene.is_live
        thinks_first = bool(config.thinks_first) if config.tool_format == "native" else config.thinks_first
        return TextReader(config.tool_format, self._scene.toolbox.schemas, thinks_first, holds=holds)

    async def _plan(self, output: Output) -> Round:
        scene, checkpoint = self._scene, self._checkpoint
        needed = {value for call in output.calls for _, value in self._planner.needed(call)}
        if needed:
            await scene.recall()
        shown = scene.history.has_shown(needed)
        if rest := needed - shown:
            find = partial(
                scene.history.shown_by_gateway, client=scene.principal.client, run=checkpoint.run, values=rest
            )
            shown |= await scene.database.read(find)
        taken = scene.history.ids | {step.id for step in checkpoint.steps}
        ids = list(with_ids(output.calls, taken, scene.fingerprint))
        # Told by us that something is missing, a model may well do again what it has done before.
        if prodded := checkpoint.retries:
            await scene.recall()
        unrepeatable = (
            [f for f in guard.dispatched(scene.history.earlier) if f.status is not Status.FAILED] if prodded else []
        )
        permitted = tool_choice.permitted(self._requested_choice())
        made = self._planner.plan(output, checkpoint, ids, shown, unrepeatable, permitted)
        made.forced = checkpoint.rounds[-1].forced if made.fault and checkpoint.rounds else None  # it is still due
        return made

    def _report(self, step: Step, result: CallResult) -> None:
        scene = self._scene
        if scene.request.options.show_calls:
            masker = scene.masker(step.tool)
            about = {
                "id": step.call,
                "tool": step.tool,
                "arguments": masker.sent(step.arguments),
                "status": step.status,
            }
            outcome: JsonObject = {"error": result.error and asdict(result.error), "receipt": result.receipt}
            if result.salt:
                outcome["salt"] = result.salt
            scene.replier.report(about | outcome | {"result": str(masker.data(step.result))[:_SHOWN_RESULT]})
