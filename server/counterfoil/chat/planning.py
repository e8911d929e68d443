"""Step 2 of the loop: decides what becomes of each call in a model's reply, before any of them runs.

A call is made by the gateway, or returned to the client, or refused with a trace, or only answered with an error.
"""

import hashlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from counterfoil.calls.result import ungrounded_argument
from counterfoil.catalog import schemas
from counterfoil.catalog.arguments import Edit, to_source, without_needless_nulls
from counterfoil.chat.events import ModelOutput, ProposedCall
from counterfoil.chat.request import ToolChoice
from counterfoil.chat.state import Checkpoint, Round, Step, step_key
from counterfoil.chat.tools import Toolset
from counterfoil.errors import Problem, Refusal, suggest
from counterfoil.grounding import values
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.receipts.digest import canonical
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import Contract
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.messages import ToolCall, answer_text
from counterfoil.verdicts.transcripts.transcript import Transcript

MAX_CALLS = 128
MAX_TOOL_NAME = 200

_BROKEN_ARGUMENTS = Refusal(
    "invalid_arguments", "The arguments are not one whole JSON object. Nothing was sent. Write them again."
)
_COPY = Refusal(
    "duplicate_call",
    "This message holds the same call more than once. Only the first counts, and nothing was sent for this copy. "
    "If you do want it twice, call again in your next message: that will do it a second time.",
)
_HELD_BACK = Problem("not_run", "Another call in this message was refused, so this one was not run. Send it again.")
_NO_CALLS_ALLOWED = Problem("not_run", "No tool may be called now. Answer with what you have.")
_TOO_MANY_CALLS = Problem("not_run", f"One message may hold at most {MAX_CALLS} calls, so none was run.")


@dataclass(frozen=True)
class RoundRules:
    """What the loop has looked up for planning one reply."""

    grounded: Container[str]
    """The values in the reply's calls that the user or a result has shown."""
    unrepeatable: Sequence[ObservedCall]
    """Actions of earlier turns that must not be sent again."""
    tool_choice: ToolChoice


@dataclass(frozen=True)
class Planner:
    tools: Toolset
    transcript: Transcript
    contract: Contract | None
    reported: Sequence[ObservedCall]
    """The calls that the client has made so far in this turn."""
    is_watched: bool
    """The client is in `[guard] watch`, so default grounding refuses nothing."""
    answer_tools: Container[str]

    def as_meant(self, call: ProposedCall) -> ProposedCall:
        schema = self.tools.schemas.get(call.name)
        if not schema or not call.arguments or call.name in self.answer_tools:
            return call
        return replace(call, arguments=without_needless_nulls(call.arguments, schema))

    def values_to_ground(self, call: ProposedCall) -> list[tuple[str, str]]:
        """The paths and values in a call's arguments that must have come from the user or from a result."""
        if call.name in self.tools.client:
            return self.transcript.values_to_ground(ToolCall(call.id, call.name, call.arguments or {}))
        tool = self.tools.gateway.get(call.name)
        if not tool or not tool.policy.require_receipt or tool.blocked:
            return []
        try:
            arguments = tool.to_source(call.arguments or {})
        except Refusal:  # The call path will refuse these arguments as invalid.
            return []
        found = values.needed(tool.applied, arguments)
        default = self.transcript.default_grounding
        if default and tool.has_effect and tool.grounds_by_default:
            found += default.needed(tool.name, tool.applied, arguments)
        return found

    def plan(self, output: ModelOutput, checkpoint: Checkpoint, rules: RoundRules) -> Round:
        """Returns the round that comes next in `checkpoint`."""
        planned = Round(
            text=output.text,
            finish_reason=output.finish_reason,
            provider_calls=output.provider_calls,
            awaits_client=output.awaits_client,
            **dict(output.original),
        )
        fault = output.fault
        if fault:
            planned.fault = fault.code
            if checkpoint.rounds:
                planned.forced = checkpoint.rounds[-1].forced  # A call that was forced is still due.

        if fault and not output.calls:
            planned.note = _as_text(fault)
        elif not fault and len(output.calls) > MAX_CALLS:
            planned.note = _as_text(_TOO_MANY_CALLS)
        else:
            planned.steps = self._plan_steps(output, checkpoint, rules)

        # A client must answer every call that it is given, so it gets all of a reply's calls or none.
        if not planned.goes_to_client:
            planned.awaits_client = False
            for step in planned.steps:
                if step.owner == "client" and not step.refusal:
                    step.owner = None
                    step.result = _as_text(_HELD_BACK)
        elif planned.steps and all(step.tool in self.answer_tools for step in planned.steps):
            planned.answer = answer_text([step.arguments for step in planned.steps])
        return planned

    def _plan_steps(self, output: ModelOutput, checkpoint: Checkpoint, rules: RoundRules) -> list[Step]:
        reply_problem = output.fault or self._why_mixed(output.calls, rules.tool_choice)
        filled = self._filled_entries()
        steps: list[Step] = []
        for position, call in enumerate(output.calls):
            is_copy = self._is_copy(call, output.calls[:position])
            if is_copy and call.name in self.tools.client:
                continue  # The client would make every call that it is given.
            step = Step(
                key=step_key(checkpoint.id, len(checkpoint.rounds), len(steps)),
                id=call.id,
                tool=call.name[:MAX_TOOL_NAME] or "unnamed",
                arguments=call.arguments or {},
                echo=call.echo,
            )
            steps.append(step)

            problem = reply_problem or _why_forbidden(call.name, rules.tool_choice) or self._why_unknown(call.name)
            if problem:
                step.result = _as_text(problem)
                continue

            self._assign(step, call, rules.grounded)
            refusal = _why_unsendable(call, rules.unrepeatable)
            if not refusal and step.owner == "client":  # The call path checks the gateway's own calls.
                refusal = self._check_client_call(step, call.name, filled)
            if not refusal and is_copy:
                refusal = _COPY
            if refusal:
                step.refusal = (refusal.code, refusal.message)
        return steps

    def _assign(self, step: Step, call: ProposedCall, grounded: Container[str]) -> None:
        """Notes who makes the call, and what is grounded now. Results that come later must not ground it."""
        tool = self.tools.gateway.get(call.name)
        policy = tool.policy if tool else self.transcript.policy(call.name)
        step.owner = "gateway" if tool else "client"
        step.action = policy.require_receipt
        for path, value in self.values_to_ground(call):
            if value in grounded:
                step.vouched.append(value)
            elif not step.ungrounded:
                step.ungrounded = (path, value)

        # The call path decides this for the gateway's own calls, since it notes in the trace what it lets through.
        if step.ungrounded and not tool:
            is_by_default = step.ungrounded not in values.needed(policy, step.arguments)
            if policy.watch or (self.is_watched and is_by_default):
                step.ungrounded = None

    def _check_client_call(self, step: Step, tool: str, filled: Counter[int]) -> Refusal | None:
        """Checks the schema, the contract and grounding. A call that the contract accepts is counted in `filled`."""
        if tool in self.answer_tools:  # The client validates its answer, and may be more lenient than its schema.
            return None
        try:
            step.arguments = _validated(step.arguments, self.tools.schemas[tool])
        except Refusal as invalid_arguments:
            return invalid_arguments

        contract = self.contract
        if step.action and contract and not contract.allows(tool):
            refusal = contract.why_not(tool, step.arguments, filled)
            if refusal:
                return refusal
            contract.fill(contract.fits(tool, step.arguments), filled)

        if step.ungrounded:
            return ungrounded_argument(*step.ungrounded)
        return None

    def _filled_entries(self) -> Counter[int]:
        """How many of the client's calls so far count towards each entry of the contract."""
        filled: Counter[int] = Counter()
        if not self.contract:
            return filled
        for call in self.reported:
            if call.is_sent_action and call.status is not Status.FAILED:
                self.contract.fill(call.fits, filled)
        return filled

    def _is_copy(self, call: ProposedCall, before: Sequence[ProposedCall]) -> bool:
        """Whether the reply already has this action as often as the contract asks for it, or else once."""
        if call.arguments is None or not self._guards_repeats(call.name):
            return False
        alike = [other for other in before if other.name == call.name and other.arguments == call.arguments]
        if not alike:
            return False
        # Python takes 1 and true for equal, and JSON does not.
        copies = sum(canonical(other.arguments) == canonical(call.arguments) for other in alike)
        expected = 0
        if self.contract:
            fits = self.contract.fits(call.name, call.arguments)
            expected = sum(self.contract.expect[index].min for index in fits)
        return copies >= max(expected, 1)

    def _guards_repeats(self, name: str) -> bool:
        tool = self.tools.gateway.get(name)
        if tool:
            return tool.has_effect and tool.guards_repeats
        if name in self.tools.client:
            return self.transcript.has_effect(name) and self.transcript.policy(name).repeat == "guard"
        return False

    def _why_unknown(self, name: str) -> Problem | None:
        if name in self.tools.schemas:
            return None
        offered = [other for other in self.tools.schemas if self.tools.is_offered(other)]
        hint = suggest(name, offered, or_list=True)
        return Problem("unknown_tool", f"Unknown tool: {name[:100]}. Nothing was sent.{hint}")

    def _why_mixed(self, calls: Sequence[ProposedCall], tool_choice: ToolChoice) -> Problem | None:
        """One reply cannot have calls for both the gateway and the client, since the client would see only some."""
        names = dict.fromkeys(call.name for call in calls if tool_choice.permits(call.name))
        answers = [name for name in names if name in self.answer_tools]
        if answers and len(answers) < len(names) and not self.is_watched:
            return Problem(
                "mixed_calls",
                f"None of these calls was run. Make the others first, and call {answers[0]} after their results.",
            )
        ours = ", ".join(name for name in names if name in self.tools.gateway)
        theirs = ", ".join(name for name in names if name in self.tools.client)
        if not ours or not theirs:
            return None
        return Problem(
            "mixed_calls",
            f"None of these calls was run. Split them: call {ours} in one message, and {theirs} in a separate one.",
        )


def with_unique_ids(calls: Sequence[ProposedCall], taken: set[str], seed: str) -> list[ProposedCall]:
    """A call keeps the model's id if that is unique in the conversation, and otherwise gets one made from `seed`."""
    taken = set(taken)
    proposed = {call.id for call in calls}
    spare_ids = (new_id for new_id in _generate_ids(seed) if new_id not in taken and new_id not in proposed)
    unique = []
    for call in calls:
        is_usable = call.id.strip() and call.id.isprintable() and call.id not in taken
        call_id = call.id if is_usable else next(spare_ids)
        taken.add(call_id)
        unique.append(replace(call, id=call_id))
    return unique


def _generate_ids(seed: str) -> Iterator[str]:
    """Each is nine letters and digits, as Mistral demands."""
    for number in count():
        yield hashlib.sha256(f"{seed} {number}".encode()).hexdigest()[:9]


def _why_forbidden(name: str, tool_choice: ToolChoice) -> Problem | None:
    if tool_choice.permits(name):
        return None
    if not tool_choice.permitted:
        return _NO_CALLS_ALLOWED
    permitted = ", ".join(tool_choice.permitted)
    return Problem("not_run", f"This call was not run. The only tools that may be called now: {permitted}.")


def _why_unsendable(call: ProposedCall, unrepeatable: Sequence[ObservedCall]) -> Refusal | None:
    if call.arguments is None:
        return _BROKEN_ARGUMENTS
    for earlier in unrepeatable:
        if earlier.is_same_as(call.name, call.arguments):
            return Refusal(
                "unexpected_call",
                f"This very call was made earlier in the conversation ({earlier.status}). It was not sent again. "
                "Correct your answer instead.",
            )
    return None


def _validated(arguments: JsonObject, schema: JsonObject) -> JsonObject:
    """Checks a client's call as the call path would check the gateway's. Raises `invalid_arguments`."""
    try:
        return to_source(arguments, schema, Edit(), schemas.compile_schema(schema))
    except (ValueError, RecursionError):  # A schema that cannot be read checks nothing, here or at the provider.
        return arguments


def _as_text(problem: Problem) -> str:
    return error_text(problem.code, problem.message)
