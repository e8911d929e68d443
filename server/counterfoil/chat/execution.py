"""Step 4 of the loop: sends a reply's calls down the call path. Look-ups run side by side, and actions in order."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby

from counterfoil.calls.call import CallRequest, ChatContext
from counterfoil.calls.gateway import Gateway, UnknownTool
from counterfoil.calls.result import CallResult
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import ReplyWriter
from counterfoil.chat.events import CallMade
from counterfoil.chat.state import Step
from counterfoil.errors import Refusal
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.search.finder import ToolFinder
from counterfoil.search.tools import write_listing
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result, text_of

MAX_CONCURRENT_LOOK_UPS = 16
MAX_REPORTED_RESULT = 2000


class StepRunner:
    def __init__(
        self,
        context: TurnContext,
        gateway: Gateway,
        finder: ToolFinder,
        checkpointer: Checkpointer,
        writer: ReplyWriter,
    ) -> None:
        self._context = context
        self._gateway = gateway
        self._finder = finder
        self._checkpointer = checkpointer
        self._writer = writer
        self.reports: list[JsonObject] = []
        """One for each call, if the request has `show_calls`."""

    async def run(self, steps: Sequence[Step]) -> None:
        """The steps are saved before the first is sent, and again as each result comes."""
        if not steps:
            return
        await self._checkpointer.save()
        for batch in _batches(steps):
            # An error waits for the rest of its batch, so that no call is still running when the turn ends.
            errors = await asyncio.gather(*map(self._run_step, batch), return_exceptions=True)
            for error in errors:
                if error:
                    raise error

    async def _run_step(self, step: Step) -> None:
        if step.is_search:
            await self._search(step)
        else:
            await self._make_call(step)

    async def _search(self, step: Step) -> None:
        """A search reaches no source, so it has no trace, and the judge never sees it."""
        context = self._context
        try:
            found = await self._finder.search(context.principal.client, step.arguments, context.tools.is_findable)
        except Refusal as refusal:
            step.status = Status.REFUSED
            step.result = error_text(refusal.code, refusal.message)
            return
        step.found = [tool.name for tool in found]
        step.status = Status.SUCCEEDED
        step.result = jsontext.dumps(write_listing(found))

    async def _make_call(self, step: Step) -> None:
        request = CallRequest(
            principal=self._context.principal,
            tool=step.tool,
            arguments=step.arguments,
            subject=self._context.request.subject,
            key=step.key,
            run=self._context.checkpoint.run,
        )
        try:
            if step.refusal:
                result = await self._trace_refusal(step, request, Refusal(*step.refusal))
            else:
                result = await self._send(step, request)
        except UnknownTool as refusal:  # The tool has gone since the request arrived.
            step.status = Status.REFUSED
            step.result = error_text(refusal.code, refusal.message)
            return

        step.call = result.call_id
        step.status = result.status
        step.result = _text_for_model(result)
        if self._context.request.options.show_calls:
            self._report(step, result)
        await self._checkpointer.save()

    async def _send(self, step: Step, request: CallRequest) -> CallResult:
        # Planning refuses a copy within one reply, so a warning here is from an earlier round, which the model read.
        identical = self._identical_before(step) if step.action else []
        chat = ChatContext(
            turn=self._context.history.keys.turn,
            was_warned=bool(identical) and identical[-1].is_duplicate,
            grounded=frozenset(step.vouched),
            ungrounded=step.ungrounded,
            is_watched=self._context.is_watched,
        )
        step.status = Status.RUNNING
        return await self._gateway.call(replace(request, chat=chat))

    async def _trace_refusal(self, step: Step, request: CallRequest, refusal: Refusal) -> CallResult:
        # The call path knows no policy for a client's own tool, so its secrets are masked here.
        policy = self._context.history.transcript.policy(step.tool)
        masked = redaction_of(policy).mask(step.arguments, set())
        result = await self._gateway.refuse(replace(request, arguments=masked), refusal, is_action=step.action)
        if refusal.code != "duplicate_call":
            return result

        originals = [other for other in self._identical_before(step) if not other.is_duplicate]
        if not originals:
            return result
        return result.with_earlier_output(error_result(originals[-1].result or ""))

    def _identical_before(self, step: Step) -> list[Step]:
        """The earlier steps of this turn that have the same tool and arguments."""
        identical = []
        for other in self._context.steps:
            if other is step:
                break
            if other.is_same_as(step):
                identical.append(other)
        return identical

    def _report(self, step: Step, result: CallResult) -> None:
        masker = self._context.masker(step.tool)
        report: JsonObject = {
            "id": step.call,
            "tool": step.tool,
            "arguments": masker.sent(step.arguments),
            "status": step.status,
            "error": asdict(result.error) if result.error else None,
            "receipt": result.receipt,
        }
        if result.salt:
            report["salt"] = result.salt
        report["result"] = str(masker.data(step.result))[:MAX_REPORTED_RESULT]
        self.reports.append(report)
        self._writer.write(CallMade(report))


def _batches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Groups of steps that may run at once: an action alone, or look-ups that stand next to each other."""
    for is_action, neighbours in groupby(steps, key=lambda step: step.action):
        group = list(neighbours)
        size = 1 if is_action else MAX_CONCURRENT_LOOK_UPS
        for start in range(0, len(group), size):
            yield group[start : start + size]


def _text_for_model(result: CallResult) -> str:
    output = result.output
    text = text_of(output)
    if not text and output.get("structuredContent") is not None:
        text = jsontext.dumps(output["structuredContent"])
    lines = [text] if text else []
    lines += [f"[{block['type']} not shown]" for block in output["content"] if block["type"] in ("image", "audio")]
    text = "\n".join(lines) or "(no output)"

    if result.error:
        gateways_error = error_text(result.error.code, result.error.message)
        if text.startswith(gateways_error):
            return text
        return f"{gateways_error}\nThe source said: {text}"
    if output["isError"]:
        return f"Error: {text}"
    return text
