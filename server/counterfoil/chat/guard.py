"""The guard's rules: when to stop, ask the model again, or withhold its answer, and what to say in each case."""

import re
from collections.abc import Sequence

from counterfoil.chat.request import ToolChoice
from counterfoil.chat.state import Checkpoint
from counterfoil.chat.tools import Toolset
from counterfoil.errors import Problem
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.search.tools import CALL_TOOL
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import Expectation
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, Verdict
from counterfoil.verdicts.quotes import UNQUOTED_MESSAGE

MAX_SUMMARY_LINES = 50
MAX_NOTE_LINES = 10
MAX_CALL_TEXT = 300

_WHAT_HAPPENED = {
    Status.SUCCEEDED: "succeeded",
    Status.FAILED: "was sent, and failed",
    Status.UNKNOWN: "was sent, and its outcome is unknown. Check the record before you try again",
    Status.AWAITING_APPROVAL: "has not run: it is waiting for approval",
    Status.RUNNING: "is still running",
    Status.AWAITING_INPUT: "is still running",
    Status.DENIED: "did not run: it was denied, or its approval expired",
    Status.REFUSED: "did not run: it was refused",
}
_ADMITS_DOUBT = re.compile(
    r"\b(?:approv|a?wait|pending|sign-?off|unknown|unclear|not sure|may or may not)|(?:not|n't) (?:tell|confirm)",
    re.IGNORECASE,
)


def why_stop(checkpoint: Checkpoint, max_steps: int) -> Problem | None:
    """Why the loop must end without an answer, if it must."""
    faults = [round_.fault for round_ in checkpoint.rounds]
    if faults[-2:] == ["truncated"] * 2:
        return Problem("truncated", "The model's tool calls were cut off twice. Raise its token limit.")
    if faults[-3:] == ["malformed_call"] * 3:
        return Problem("malformed_call", "Three times in a row, the model gave no answer and no readable call.")
    if checkpoint.calling_rounds > max_steps:
        return Problem("max_steps", f"The model gave no answer within {max_steps} rounds of calls ([model] max_steps).")
    return None


def may_pass(verdict: Verdict, case: Case, answer: str) -> bool:
    """Whether the client may have the answer."""
    if verdict.status == "failed" or verdict.unbacked:
        return False
    # A contract holds even for an answer whose claims cannot be read. While it is unmet, the answer must say so.
    if case.unmet_entries():
        return bool(_ADMITS_DOUBT.search(answer))
    return True


def may_retry(verdict: Verdict, case: Case) -> bool:
    """Not once an action has been sent, which a retry could repeat, or denied, which a retry would ask for again."""
    has_acted = case.acted_elsewhere or any(call.is_sent_action for call in case.calls)
    was_denied = any(call.status is Status.DENIED for call in case.calls)
    return verdict.status == "failed" and not has_acted and not was_denied


def retry_note(verdict: Verdict, case: Case) -> str:
    """What the model is told about an answer that was rejected."""
    lines = [
        f"[counterfoil: {verdict.code}] This is the gateway, not the user, who has not seen your last answer.",
        verdict.message,
    ]
    for entry in _still_due(case)[:MAX_NOTE_LINES]:
        lines.append(f"Required: {_format_call(entry.tool, entry.arguments)}")
    earlier = _earlier_actions(case)[-MAX_NOTE_LINES:]
    if earlier:
        lines.append("These were made in earlier turns. Do not repeat them:")
        lines += map(_describe, earlier)
    lines.append(
        "No action has run in this turn. If the user asked for one that is still to be done, call the tool now. "
        "Otherwise answer again, and say only what the tools' results show."
    )
    return "\n".join(lines)


def forced_choice(verdict: Verdict, case: Case, tools: Toolset, requested: ToolChoice) -> ToolChoice | None:
    """The tool choice that makes a retry call a tool. None if that could repeat what an earlier turn did."""

    def is_callable(tool: str) -> bool:
        return tools.is_offered(tool) and requested.permits(tool)

    def is_behind_search(tool: str) -> bool:
        return tools.is_findable(tool) and is_callable(CALL_TOOL)

    for entry in _still_due(case):
        if is_callable(entry.tool):
            return ToolChoice("required", tool=entry.tool)
        if is_behind_search(entry.tool):
            return ToolChoice("required", tool=CALL_TOOL)

    if requested.mode == "required":
        return None
    # Unless the user plainly asked for an action, a stall may have been misread, and the model must be free to answer.
    owes_call = case.mode == "strict" or verdict.code == "stalled"
    must_act = owes_call and case.task.kind == "action" and not _earlier_actions(case)
    if must_act and any(is_callable(tool) or is_behind_search(tool) for tool in case.action_tools):
        return ToolChoice("required", allowed=requested.allowed)
    return None


def without_quotes(verdict: Verdict, passed: str = "") -> Verdict:
    """The verdict as the client gets it. It quotes only `passed`, the part of the answer that was not withheld."""
    claims = [claim for claim in verdict.claims if claim.end <= len(passed)]
    message = UNQUOTED_MESSAGE if verdict.code == "unbacked_claim" else verdict.message
    return verdict.model_copy(update={"message": message, "unbacked": [], "claims": claims})


def summarise_actions(reason: str, calls: Sequence[ObservedCall]) -> str:
    """The gateway's own words on what did and did not happen, which the client gets in place of an answer."""
    actions = [call for call in calls if call.action]
    if not actions:
        return f"{reason} No action was carried out."

    omitted = len(actions) - MAX_SUMMARY_LINES
    if omitted > 0:
        actions.sort(key=lambda call: call.status in NEVER_SENT)  # Those that were sent matter most.
    lines = [_describe(call) for call in actions[:MAX_SUMMARY_LINES]]
    if omitted > 0:
        lines.append(f"- and {omitted} more")
    listing = "\n".join(lines)
    return f"{reason} This is what happened:\n\n{listing}\n\nNo other action was carried out."


def _earlier_actions(case: Case) -> list[ObservedCall]:
    return [call for call in case.earlier if call.is_sent_action]


def _still_due(case: Case) -> list[Expectation]:
    """The unmet entries of the contract that the model should be told to meet.

    Some clients send the same contract with every request. So an entry that an earlier turn met is left out, unless it
    names no arguments and the user has asked for a new action.
    """
    if not case.contract:
        return []
    earlier = _earlier_actions(case)
    due = []
    for index in case.unmet_entries():
        entry = case.contract.expect[index]
        was_met = any(entry.matches(call.tool, call.arguments) for call in earlier)
        is_asked_again = not entry.arguments and case.task.kind == "action"
        if not was_met or is_asked_again:
            due.append(entry)
    return due


def _describe(call: ObservedCall) -> str:
    line = f"- {_format_call(call.tool, call.masked_arguments or call.arguments)} {_WHAT_HAPPENED[call.status]}"
    if call.code and call.status is Status.REFUSED:
        line += f" ({call.code})"
    line += "."
    if call.receipt or call.status is Status.AWAITING_APPROVAL:  # Then the id is the gateway's, and can be looked up.
        line += f" Call {call.id}."
    return line


def _format_call(tool: str, arguments: JsonObject) -> str:
    """As inline code, so that a chat page shows the arguments and does not render them."""
    text = f"{tool} {jsontext.dumps(arguments)}" if arguments else tool
    if len(text) > MAX_CALL_TEXT:
        text = text[:MAX_CALL_TEXT] + "…"
    safe = "".join(character if character.isprintable() and character != "`" else " " for character in text)
    return f"`{safe}`"
