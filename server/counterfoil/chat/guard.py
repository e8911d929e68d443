"""What to do about a verdict: ask again, pass the answer on, or withhold it."""

import re
from collections.abc import Sequence
from typing import Any

from counterfoil.chat import tool_choice
from counterfoil.chat.toolbox import Toolbox
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.util import jsontext
from counterfoil.verdicts.contracts import Expectation
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.judge import Case, Verdict
from counterfoil.verdicts.quotes import UNQUOTED_MESSAGE

_HAPPENED = {
    Status.SUCCEEDED: "succeeded",
    Status.FAILED: "was sent, and failed",
    Status.UNKNOWN: "was sent, and its outcome is unknown. Check the record before you try again",
    Status.AWAITING_APPROVAL: "has not run: it is waiting for approval",
    Status.RUNNING: "is still running",
    Status.AWAITING_INPUT: "is still running",
    Status.DENIED: "did not run: it was denied, or its approval expired",
    Status.REFUSED: "did not run: it was refused",
}
_MOST_LINES = 50
_NOT_YET = re.compile(
    r"\b(?:approv|a?wait|pending|sign-?off|unknown|unclear|not sure|may or may not)|(?:not|n't) (?:tell|confirm)",
    re.IGNORECASE,
)


def unmet(case: Case) -> list[Expectation]:
    if not case.contract:
        return []
    successes = (fact.fits for fact in case.calls if fact.status is Status.SUCCEEDED)
    return [case.contract.expect[index] for index in case.contract.unmet(successes)]


def dispatched(facts: Sequence[Fact]) -> list[Fact]:
    return [fact for fact in facts if fact.action and fact.status not in NEVER_SENT]


def may_pass(verdict: Verdict, case: Case, answer: str) -> bool:
    """A contract binds in any language, so while it is unmet, an answer must be seen to say that it is."""
    return verdict.status != "failed" and not verdict.unbacked and (not unmet(case) or bool(_NOT_YET.search(answer)))


def may_retry(verdict: Verdict, case: Case) -> bool:
    """Not after a person has said no: that would only ask them again."""
    has_acted = case.acted_elsewhere or bool(dispatched(case.calls))
    return verdict.status == "failed" and not has_acted and all(f.status is not Status.DENIED for f in case.calls)


def still_due(case: Case) -> list[Expectation]:
    """Clients send one contract with every request, so an entry that an earlier turn met may be asking for nothing."""
    fits = (case.contract.fits(fact.tool, fact.arguments) for fact in dispatched(case.earlier) if case.contract)
    met = [case.contract.expect[index] for indexes in fits for index in indexes if case.contract]
    return [entry for entry in unmet(case) if entry not in met or (not entry.arguments and case.task.kind == "action")]


def forced_choice(case: Case, toolbox: Toolbox, requested: Any) -> Any:
    """A `tool_choice` within the `requested` one, only where forcing a call cannot repeat what an earlier turn did."""

    def is_callable(tool: str) -> bool:
        return toolbox.is_offered(tool) and tool_choice.permits(requested, tool)

    for entry in still_due(case):
        if is_callable(entry.tool):
            return {"type": "function", "function": {"name": entry.tool}}
    if tool_choice.requires_a_call(requested):
        return None
    is_due = case.mode == "strict" and case.task.kind == "action" and not dispatched(case.earlier)
    if is_due and any(map(is_callable, case.action_tools)):
        return tool_choice.with_mode(requested, "required")
    return None


def retry_note(verdict: Verdict, case: Case) -> str:
    lines = [f"[counterfoil: {verdict.code}] This is the gateway, not the user, who has not seen your last answer."]
    lines += [verdict.message, *(f"Required: {_spelt(entry.tool, entry.arguments)}" for entry in still_due(case)[:10])]
    if earlier := dispatched(case.earlier)[-10:]:
        lines += ["These were made in earlier turns. Do not repeat them:", *map(_line, earlier)]
    lines.append(
        "No action has run in this turn. If the user asked for one that is still to be done, call the tool now. "
        "Otherwise answer again, and say only what the tools' results show."
    )
    return "\n".join(lines)


def for_client(verdict: Verdict) -> Verdict:
    """Without its quotations from the text that was withheld."""
    quotes = verdict.code == "unbacked_claim"
    message = UNQUOTED_MESSAGE if quotes else verdict.message
    return verdict.model_copy(update={"message": message, "unbacked": []})


def account(reason: str, facts: Sequence[Fact]) -> str:
    """Our own words on what did and did not happen."""
    actions = [fact for fact in facts if fact.action]
    if not actions:
        return f"{reason} No action was carried out."
    shown = sorted(actions, key=lambda fact: fact.status in NEVER_SENT) if len(actions) > _MOST_LINES else actions
    rest = [f"- and {len(actions) - _MOST_LINES} more"] * (len(actions) > _MOST_LINES)
    lines = "\n".join([*map(_line, shown[:_MOST_LINES]), *rest])
    return f"{reason} This is what happened:\n\n{lines}\n\nNo other action was carried out."


def _line(fact: Fact) -> str:
    code = f" ({fact.code})" if fact.code and fact.status is Status.REFUSED else ""
    is_ours = fact.receipt or fact.status is Status.AWAITING_APPROVAL
    call = _spelt(fact.tool, fact.masked_arguments or fact.arguments)
    return f"- {call} {_HAPPENED[fact.status]}{code}.{f' Call {fact.id}.' if is_ours else ''}"


def _spelt(tool: str, arguments: Any) -> str:
    """As code, so that a chat page shows it and does not render it."""
    text = f"{tool} {jsontext.dumps(arguments)}" if arguments else tool
    plain = "".join(c if c.isprintable() and c != "`" else " " for c in text[:300])
    return f"`{plain}{'…' if len(text) > 300 else ''}`"
