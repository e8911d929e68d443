"""Runs a message's calls through the one call path: look-ups side by side, actions alone and in order."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from counterfoil.auth.principal import Principal
from counterfoil.calls.call import CallRequest, ChatContext
from counterfoil.calls.gateway import Gateway, UnknownTool
from counterfoil.calls.result import CallResult
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat import prompt
from counterfoil.chat.checkpoint import Step
from counterfoil.chat.history import History
from counterfoil.chat.journal import Journal
from counterfoil.errors import Refusal
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.util.values import error_result

_SIDE_BY_SIDE = 16


@dataclass(frozen=True)
class Batch:
    gateway: Gateway
    journal: Journal
    principal: Principal
    history: History
    on_result: Callable[[Step, CallResult], None]

    async def run(self, steps: Sequence[Step]) -> None:
        """The steps are stored before the first is sent, and each result as it comes."""
        await self.journal.save()
        for is_action, alike in groupby(steps, lambda step: step.action):
            group, width = list(alike), 1 if is_action else _SIDE_BY_SIDE
            for start in range(0, len(group), width):
                outcomes = await asyncio.gather(*map(self._run, group[start : start + width]), return_exceptions=True)
                for failure in filter(None, outcomes):
                    raise failure

    async def _run(self, step: Step) -> None:
        run = self.journal.run
        request = CallRequest(self.principal, step.tool, step.arguments, run["subject"], step.key, run["id"])
        if step.refusal:
            masked = redaction_of(self.history.transcript.policy(step.tool)).mask(step.arguments, set())
            result = await self.gateway.refuse(
                replace(request, arguments=masked), Refusal(*step.refusal), is_action=step.action
            )
            if step.refusal[0] == "duplicate_call":
                sent = [each for each in self._identical_before(step) if not each.is_duplicate]
                result = result.with_earlier_output(error_result(sent[-1].result or "")) if sent else result
        else:
            step.status = Status.RUNNING
            chat = ChatContext(
                turn=self.history.thread.turn_key,
                was_warned=self._was_warned(step),
                grounded=frozenset(step.vouched),
                ungrounded=step.ungrounded,
            )
            request = replace(request, chat=chat)
            try:
                result = await self.gateway.call(request)
            except UnknownTool as gone:
                step.status, step.result = Status.REFUSED, error_text(gone.code, gone.message)
                return
        step.call = result.call_id
        step.status = result.status
        step.result = prompt.result_text(result)
        self.on_result(step, result)
        await self.journal.save()

    def _was_warned(self, step: Step) -> bool:
        """The plan has refused any copy in the same message, so such a warning is from a round that the model read."""
        identical = self._identical_before(step) if step.action else []
        return bool(identical) and identical[-1].is_duplicate

    def _identical_before(self, step: Step) -> list[Step]:
        """In this turn."""
        steps = (*self.history.inherited, *self.journal.checkpoint.steps)
        return [each for each in takewhile(lambda each: each is not step, steps) if each.is_same_as(step)]
