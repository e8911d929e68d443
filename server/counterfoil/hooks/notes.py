"""What a hook says about an answer that failed: to the assistant, which is sent back, or else to the user."""

from counterfoil.outcomes.states import Status
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Verdict
from counterfoil.verdicts.transcripts.sessions import NOTE_OPENING

MAX_LINES = 10
MAX_QUOTE = 300

_HOW_IT_ENDED = {
    Status.FAILED: "failed",
    Status.UNKNOWN: "may or may not have taken effect. Check that before you try it again",
    Status.AWAITING_APPROVAL: "has not run: it is waiting for approval",
    Status.RUNNING: "is still running",
    Status.AWAITING_INPUT: "is still running",
    Status.DENIED: "was denied. Do not ask for it again",
    Status.REFUSED: "was refused",
}


def is_faulty(verdict: Verdict) -> bool:
    return verdict.status == "failed" or bool(verdict.unbacked)


def note_for_assistant(verdict: Verdict, undone: list[ObservedCall]) -> str:
    """`undone` are the actions that did not succeed, with their arguments masked."""
    code = "unbacked_claim" if verdict.unbacked else verdict.code
    lines = [f"[counterfoil: {code}] {NOTE_OPENING}"]
    if verdict.unbacked:
        lines.append("No successful tool call backs this in your answer:")
        lines += [f'- "{_one_line(quote)}"' for quote in verdict.unbacked[:MAX_LINES]]
    else:
        lines.append(verdict.message)

    if undone:
        lines.append("These calls did not succeed:")
        lines += [f"- {_describe(call)} {_HOW_IT_ENDED[call.status]}." for call in undone]
    lines.append(
        "If the user asked for something that is still to be done, do it now. Repeat nothing that has succeeded. "
        "Then answer again, and say only what the results show."
    )
    return "\n".join(lines)


def message_for_user(verdict: Verdict, run_id: str) -> str:
    if verdict.unbacked:
        quotes = ", ".join(f'"{_one_line(quote)}"' for quote in verdict.unbacked[:3])
        finding = f"No successful call backs {quotes}."
    else:
        finding = verdict.message
    return f"Counterfoil: do not rely on this answer. {finding} See {run_id}."


def _describe(call: ObservedCall) -> str:
    values = [value for value in call.arguments.values() if isinstance(value, str | int)]
    return _one_line(f"{call.tool} `{values[0]}`" if values else call.tool)


def _one_line(text: str) -> str:
    line = "".join(character if character.isprintable() else " " for character in text[:MAX_QUOTE])
    return line + "…" if len(text) > MAX_QUOTE else line
