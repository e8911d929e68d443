"""Step 2 of the loop: decides what becomes of each call in a model's reply, before any of them runs.

A call is made by the gateway, or returned to the client, or refused with a trace, or only answered with an error.
A call to `call_tool` is planned as the call inside it, and goes to whoever has that `call_tool`.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from counterfoil.calls.result import ungrounded_argument
from counterfoil.catalog import schemas
from counterfoil.catalog.arguments import Edit, to_source, without_needless_nulls
from counterfoil.catalog.tool import Tool
from counterfoil.chat.events import ModelOutput, ProposedCall
from counterfoil.chat.request import ToolChoice
from counterfoil.chat.state import Checkpoint, Round, Step, step_key
from counterfoil.chat.tools import Toolset
from counterfoil.errors import Problem, Refusal, suggest
from counterfoil.grounding import values
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.receipts.digest import canonical
from counterfoil.search.tools import CALL_TOOL, DEFINITIONS, SEARCH_TOOLS, Wrapper, read_call, reported_call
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
    default_grounding: DefaultGrounding | None

    def having_found(self, names: Collection[str]) -> "Planner":
        """With tool search, only these definitions count as offered to the model."""
        if not self.tools.has_search or not self.default_grounding:
            return self
        found = {name: self.tools.gateway[name].advertised for name in names if name in self.tools.gateway}
        return replace(self, default_grounding=self.default_grounding.also_defining(found))

    def as_meant(self, call: ProposedCall) -> ProposedCall:
        call = self._unwrapped(call)
        tool = self._gateway_tool(call)
        if call.wrapper:
            schema = tool.advertised["inputSchema"] if tool else None
        else:
            schema = self.tools.schemas.get(call.name)
        if not schema or not call.arguments or call.name in self.answer_tools:
            return call
        return replace(call, arguments=without_needless_nulls(call.arguments, schema))

    def values_to_ground(self, call: ProposedCall) -> list[tuple[str, str]]:
        """The paths and values in a call's arguments that must have come from the user or from a result."""
        if self._is_clients(call):
            return self.transcript.values_to_ground(ToolCall(call.id, call.name, call.arguments or {}))
        tool = self._gateway_tool(call)
        if not tool or not tool.policy.require_receipt or tool.blocked:
            return []
        try:
            arguments = tool.to_source(call.arguments or {})
        except Refusal:  # The call path will refuse these arguments as invalid.
            return []
        found = values.needed(tool.applied, arguments)
        default = self.default_grounding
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

        was_retry = bool(checkpoint.rounds) and checkpoint.rounds[-1].rejected
        if was_retry and planned.steps and all(step.is_search for step in planned.steps):
            planned.forced = checkpoint.rounds[-1].forced  # The search only leads up to the call that was forced.

        # A client must answer every call that it is given, so it gets all of a reply's calls or none.
        if not planned.goes_to_client:
            planned.awaits_client = False
            for step in planned.steps:
                if step.owner == "client" and not step.refusal:
                    step.owner = None
                    step.result = _as_text(_HELD_BACK)
        elif planned.steps and all(step.written_name in self.answer_tools for step in planned.steps):
            planned.answer = answer_text([step.arguments for step in planned.steps])
        return planned

    def _unwrapped(self, call: ProposedCall) -> ProposedCall:
        """A `call_tool` that cannot be read is left as it is."""
        if call.arguments is None:
            return call
        inner = None
        if call.name in self.tools.client:
            inner = reported_call(call.name, call.arguments)
        elif self.tools.has_search and call.name == CALL_TOOL:
            with suppress(Refusal):
                inner = read_call(call.arguments)
        if not inner:
            return call
        return replace(call, name=inner[0], arguments=inner[1], wrapper=Wrapper(call.name, call.arguments))

    def _is_clients(self, call: ProposedCall) -> bool:
        return call.written_name in self.tools.client

    def _is_search_or_wrapper(self, call: ProposedCall) -> bool:
        """A source's own tool of either name is reached only from inside `call_tool`."""
        return self.tools.has_search and not call.wrapper and call.name in DEFINITIONS

    def _gateway_tool(self, call: ProposedCall) -> Tool | None:
        if self._is_clients(call) or self._is_search_or_wrapper(call):
            return None
        return self.tools.gateway.get(call.name)

    def _plan_steps(self, output: ModelOutput, checkpoint: Checkpoint, rules: RoundRules) -> list[Step]:
        reply_problem = output.fault or self._why_mixed(output.calls, rules.tool_choice)
        filled = self._filled_entries()
        steps: list[Step] = []
        for position, call in enumerate(output.calls):
            is_copy = self._is_copy(call, output.calls[:position])
            if is_copy and self._is_clients(call):
                continue  # The client would make every call that it is given.
            step = Step(
                key=step_key(checkpoint.id, len(checkpoint.rounds), len(steps)),
                id=call.id,
                tool=call.name[:MAX_TOOL_NAME] or "unnamed",
                arguments=call.arguments or {},
                wrapper=call.wrapper,
                echo=call.echo,
            )
            steps.append(step)

            problem = reply_problem or _why_forbidden(call, rules.tool_choice) or self._why_unknown(call)
            if problem:
                step.result = _as_text(problem)
                continue
            if self._is_search_or_wrapper(call):
                _plan_search_or_wrapper(step, call)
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
        tool = self._gateway_tool(call)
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
            if not step.wrapper:  # Only the server behind the client's `call_tool` is sure of the schema.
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
        if call.arguments is None or not self._guards_repeats(call):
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

    def _guards_repeats(self, call: ProposedCall) -> bool:
        tool = self._gateway_tool(call)
        if tool:
            return tool.has_effect and tool.guards_repeats
        if self._is_clients(call):
            return self.transcript.has_effect(call.name) and self.transcript.policy(call.name).repeat == "guard"
        return False

    def _why_unknown(self, call: ProposedCall) -> Problem | None:
        name = call.name
        if self._is_clients(call) or self._gateway_tool(call) or self._is_search_or_wrapper(call):
            return None
        if call.wrapper:
            findable = [other for other in self.tools.gateway if self.tools.is_findable(other)]
            hint = suggest(name, findable) or f" Look for one with {SEARCH_TOOLS}."
        else:
            offered = [other for other in self.tools.schemas if self.tools.is_offered(other)]
            hint = suggest(name, offered, or_list=True)
        return Problem("unknown_tool", f"Unknown tool: {name[:100]}. Nothing was sent.{hint}")

    def _why_mixed(self, calls: Sequence[ProposedCall], tool_choice: ToolChoice) -> Problem | None:
        """One reply cannot have calls for both the gateway and the client, since the client would see only some."""
        names = dict.fromkeys(call.written_name for call in calls if not _why_forbidden(call, tool_choice))
        answers = [name for name in names if name in self.answer_tools]
        if answers and len(answers) < len(names) and not self.is_watched:
            return Problem(
                "mixed_calls",
                f"None of these calls was run. Make the others first, and call {answers[0]} after their results.",
            )
        ours = ", ".join(name for name in names if name in self.tools.schemas and name not in self.tools.client)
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


def _plan_search_or_wrapper(step: Step, call: ProposedCall) -> None:
    """A `call_tool` that is still wrapped by now names no call, so it is only answered with the reason."""
    if call.arguments is None:
        step.result = _as_text(_BROKEN_ARGUMENTS)
    elif call.name == SEARCH_TOOLS:
        step.owner = "gateway"
        step.found = []
    else:
        try:
            read_call(call.arguments)
        except Refusal as refusal:
            step.result = _as_text(refusal)


def _why_forbidden(call: ProposedCall, tool_choice: ToolChoice) -> Problem | None:
    if tool_choice.permits(call.written_name) or tool_choice.permits(call.name):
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
