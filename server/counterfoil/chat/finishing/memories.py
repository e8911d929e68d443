"""What a reply leaves behind for the client's later requests and calls."""

from contextlib import suppress
from dataclasses import replace

from counterfoil.calls.store.seen_values import SeenRow, typed_rows
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import Outgoing
from counterfoil.chat.state import Memory, Round
from counterfoil.errors import Refusal
from counterfoil.grounding import values
from counterfoil.receipts.keys import Keys
from counterfoil.verdicts.transcripts.messages import Message, ToolCall
from counterfoil.verdicts.transcripts.results import may_hand_off

MAX_REMEMBERED_RESULT = 100_000


def memory_of(context: TurnContext, outgoing: Outgoing, delivered: list[Message]) -> tuple[list[str], Memory]:
    """What a later request will need to know, and the keys by which it will find that in `delivered`."""
    history = context.history
    keys = history.keys.for_reply(delivered)
    memory = Memory(rounds=_rounds_to_remember(outgoing, has_own_keys=bool(keys)))
    calls = history.transcript.with_calls(context.provider_calls).last_turn_calls()
    last = outgoing.last
    if last and last.awaits_results:
        if not any(may_hand_off(step.tool) for step in last.steps):
            return keys, memory
        calls += [ToolCall(step.id, step.tool, step.arguments) for step in last.steps if not may_hand_off(step.tool)]
        memory.reported = list(map(_with_short_result, calls))
        return [*keys, history.keys.handoff], memory

    memory.reported = list(map(_with_short_result, calls))
    memory.runs = [run for run in history.this_turns_runs if run != context.checkpoint.run]
    memory.joined = list(history.joined)
    answer = next((message.text for message in reversed(delivered) if message.role == "assistant"), "")
    return [*keys, *history.keys.for_answer(answer)], memory


def seen_rows(context: TurnContext, keys: Keys) -> list[SeenRow]:
    """/mcp never sees the conversation. So it is told of the ids from there that the client is about to use."""
    last = context.checkpoint.rounds[-1]
    needed: set[str] = set()
    for step in last.steps if last.awaits_results else ():
        tool = context.history.fronted.get(step.tool)
        if tool and tool.policy.grounded and not tool.blocked:
            with suppress(Refusal):  # /mcp will refuse these arguments as invalid.
                needed.update(value for _, value in values.needed(tool.applied, tool.to_source(step.arguments)))
    shown = context.history.shown_by_client(needed, context.provider_calls) if needed else ()
    return typed_rows(keys, context.principal.client, context.request.subject, shown)


def _rounds_to_remember(outgoing: Outgoing, *, has_own_keys: bool) -> list[Round]:
    """Those that a later request must show the model again."""
    last = outgoing.last
    if not last:
        return []
    if has_own_keys and (outgoing.rounds or outgoing.drops_own_text):
        return [*outgoing.rounds, last]
    if last.goes_to_client or last.echo or last.inline_reasoning:
        return [last.model_copy(update={"parts": [], "extra": {}})]  # The client has those.
    return []


def _with_short_result(call: ToolCall) -> ToolCall:
    if call.result is None:
        return call
    return replace(call, result=call.result[:MAX_REMEMBERED_RESULT])
