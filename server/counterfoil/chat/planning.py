"""Decides what becomes of each call in a model's message, before any of them runs."""

import hashlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from counterfoil.calls.result import ungrounded_argument
from counterfoil.chat.checkpoint import Checkpoint, Round, Step, step_key
from counterfoil.chat.output import Output, ProposedCall
from counterfoil.chat.toolbox import Toolbox
from counterfoil.errors import Problem, Refusal, suggest
from counterfoil.grounding import values
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.receipts.digest import canonical
from counterfoil.verdicts.contracts import Contract
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.transcripts.conversation import Transcript

_MOST_CALLS = 128
_BROKEN = Refusal(
    "invalid_arguments", "The arguments are not one whole JSON object. Nothing was sent. Write them again."
)
_TWICE = Refusal(
    "duplicate_call",
    "This message holds the same call more than once. Only the first counts, and nothing was sent for this copy. "
    "If you do want it twice, call again in your next message: that will do it a second time.",
)
_HELD_BACK = Problem("not_run", "Another call in this message was refused, so this one was not run. Send it again.")
_FORBIDDEN = Problem("not_run", "No tool may be called now. Answer with what you have.")
_TOO_MANY = Problem("not_run", f"One message may hold at most {_MOST_CALLS} calls, so none was run.")


def with_ids(calls: Sequence[ProposedCall], taken: set[str], seed: str) -> Iterator[str]:
    """An id stays if it is unique in the conversation. Any other is nine letters and digits, as Mistral demands."""
    taken, proposed = set(taken), {call.id for call in calls}
    made = (hashlib.sha256(f"{seed} {number}".encode()).hexdigest()[:9] for number in count())
    for call in calls:
        keeps = call.id.strip() and call.id.isprintable() and call.id not in taken
        taken.add(
            call_id := call.id if keeps else next(new for new in made if new not in taken and new not in proposed)
        )
        yield call_id


def _forbidden(name: str, permitted: Sequence[str] | None) -> Problem | None:
    if permitted is None or name in permitted:
        return None
    if not permitted:
        return _FORBIDDEN
    return Problem("not_run", f"This call was not run. The only tools that may be called now: {', '.join(permitted)}.")


@dataclass(frozen=True)
class Planner:
    toolbox: Toolbox
    transcript: Transcript
    contract: Contract | None
    reported: Sequence[Fact]
    """The client's calls so far in this turn."""

    def needed(self, call: ProposedCall) -> list[tuple[str, str]]:
        """The paths and values that must be grounded."""
        if call.name in self.toolbox.client:
            return self.transcript.needed(call.name, call.arguments or {})
        tool = self.toolbox.gateway.get(call.name)
        if not tool or not tool.policy.require_receipt or tool.blocked:
            return []
        try:
            arguments = tool.to_source(call.arguments or {})
        except Refusal:  # invalid arguments are refused for being so
            return []
        found = values.needed(tool.applied, arguments)
        if self.transcript.default_grounding and tool.has_effect and tool.grounds_by_default:
            found += self.transcript.default_grounding.needed(tool.name, tool.applied, arguments)
        return found

    def plan(
        self,
        output: Output,
        checkpoint: Checkpoint,
        ids: Sequence[str],
        shown: Container[str],
        unrepeatable: Sequence[Fact],
        permitted: Sequence[str] | None,
    ) -> Round:
        """`unrepeatable` are actions of earlier turns that must not be sent again.

        `permitted` names the only tools that the request's `tool_choice` allows, if it limits them.
        """
        number, fault = len(checkpoint.rounds), output.fault
        made = Round(text=output.text, finish_reason=output.finish_reason, echo=output.echo, thinking=output.thinking)
        made.fault = fault.code if fault else None
        if stop := fault or (_TOO_MANY if len(output.calls) > _MOST_CALLS else None):
            made.note = error_text(stop.code, stop.message)
            if not output.calls or stop is _TOO_MANY:
                return made
            made.note = None
        stop = stop or self._mixed([call for call in output.calls if not _forbidden(call.name, permitted)])
        filled = self._filled()
        for at, (call, call_id) in enumerate(zip(output.calls, ids, strict=True)):
            key, tool = step_key(checkpoint.run, number, len(made.steps)), call.name[:200] or "unnamed"
            step = Step(key=key, id=call_id, tool=tool, arguments=call.arguments or {}, echo=call.echo)
            is_copy = self._is_copy(call, output.calls[:at])
            if is_copy and call.name in self.toolbox.client:
                continue  # the client would make every call that it is given
            made.steps.append(step)
            if problem := stop or _forbidden(call.name, permitted) or self._unknown(call.name):
                step.result = error_text(problem.code, problem.message)
                continue
            try:
                self._admit(step, call, shown, unrepeatable, filled)
                if is_copy:
                    raise _TWICE
            except Refusal as refusal:
                step.refusal = refusal.code, refusal.message
        # The client must answer every call that it is given, so it gets all of a message or none.
        for step in made.steps if not made.hands_over else ():
            if step.owner == "client" and not step.refusal:
                step.owner, step.result = None, error_text(_HELD_BACK.code, _HELD_BACK.message)
        return made

    def _is_copy(self, call: ProposedCall, before: Sequence[ProposedCall]) -> bool:
        """Whether its message has the same action already, and more often than the contract asks for."""
        if call.arguments is None or call.name not in self.toolbox.schemas:
            return False
        if tool := self.toolbox.gateway.get(call.name):
            is_guarded = tool.has_effect and tool.guards_repeats
        else:
            is_guarded = self.transcript.has_effect(call.name) and self.transcript.policy(call.name).repeat == "guard"
        alike = [each for each in before if each.name == call.name and each.arguments == call.arguments]
        if not is_guarded or not alike:
            return False
        copies = sum(canonical(each.arguments) == canonical(call.arguments) for each in alike)  # 1 is not true
        entries = self.contract.expect if self.contract else ()
        fits = self.contract.fits(call.name, call.arguments) if self.contract else ()
        return copies >= max(1, sum(entries[index].min for index in fits))

    def _admit(
        self, step: Step, call: ProposedCall, shown: Container[str], unrepeatable: Sequence[Fact], filled: Counter[int]
    ) -> None:
        tool, needed = self.toolbox.gateway.get(call.name), self.needed(call)
        step.owner = "gateway" if tool else "client"
        step.action = (tool.policy if tool else self.transcript.policy(call.name)).require_receipt
        step.vouched = [value for _, value in needed if value in shown]
        step.ungrounded = next(((path, value) for path, value in needed if value not in shown), None)
        if call.arguments is None:
            raise _BROKEN
        for fact in unrepeatable:
            if fact.is_same_as(call.name, call.arguments):
                message = f"This very call was made earlier in the conversation ({fact.status}). It was not sent again."
                raise Refusal("unexpected_call", f"{message} Correct your answer instead.")
        if tool:  # the call path checks the rest
            return
        step.arguments = self.toolbox.checked(call.name, call.arguments)
        if step.action and self.contract and not self.contract.allows(call.name):
            if refusal := self.contract.why_not(call.name, step.arguments, filled):
                raise refusal
            self._fill(filled, self.contract.fits(call.name, step.arguments))
        if step.ungrounded:
            raise ungrounded_argument(*step.ungrounded)

    def _filled(self) -> Counter[int]:
        filled: Counter[int] = Counter()
        for fact in self.reported:
            if fact.action and fact.status not in (*NEVER_SENT, Status.FAILED):
                self._fill(filled, fact.fits)
        return filled

    def _fill(self, filled: Counter[int], fits: Sequence[int]) -> None:
        if self.contract and (entry := self.contract.entry_with_room(fits, filled)) is not None:
            filled[entry] += 1

    def _unknown(self, name: str) -> Problem | None:
        if name in self.toolbox.schemas:
            return None
        hint = suggest(name, filter(self.toolbox.is_offered, self.toolbox.schemas), or_list=True)
        return Problem("unknown_tool", f"Unknown tool: {name[:100]}. Nothing was sent.{hint}")

    def _mixed(self, calls: Sequence[ProposedCall]) -> Problem | None:
        names = dict.fromkeys(call.name for call in calls)
        ours, theirs = (
            ", ".join(filter(kind.__contains__, names)) for kind in (self.toolbox.gateway, self.toolbox.client)
        )
        message = (
            f"None of these calls was run. Split them: call {ours} in one message, and {theirs} in a separate one."
        )
        return Problem("mixed_calls", message) if ours and theirs else None
