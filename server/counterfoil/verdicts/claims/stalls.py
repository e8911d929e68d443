"""Finds what a turn ends on in place of an action: a promise, a bare "OK", or a call that is written as text."""

import re
from collections.abc import Sequence

from counterfoil.verdicts.claims.base import Evidence, Passage
from counterfoil.verdicts.claims.matching.matcher import Matcher
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import PLAUSIBLE, SURE, ReadClause, Statement

_ASSENT = frozenset("absolutely alright certainly ok okay sure thing".split())
_NAME = r"([A-Za-z][\w.-]{1,127})"
_WRITTEN_CALL = re.compile(
    rf"[\"'](?:name|tool|tool_name|function|action)[\"'] ?: ?[\"']{_NAME}[\"']"
    rf"|\bAction: *`?{_NAME}"
    rf"|<(?:function|invoke|tool)(?: name)?=\"?{_NAME}"
    rf"|(?:<tool_call>|\[TOOL_CALLS\]|\bcall:)\s{{0,20}}{_NAME}"
    rf"|(?<![\w.-]){_NAME}(?: ?\(\s*(?:[{{\"')]|\w+ ?[=:])| ?\{{\s*[\"'\w])"
    rf"|^`?{_NAME}`?$|^([A-Z][a-z]+(?:[A-Z][a-z]+)+) (?:with|to) ",
    re.MULTILINE,
)
_CALL_MARKUP = re.compile(r"<(?:tool_call|function|invoke)\b|\[TOOL_CALLS\]")
_UNFINISHED_CALL = re.compile(r"(?:\bAction:\s*+(?:```\w*+\s*+)?(?:\{[^}]*+)?|<tool_call>|\[TOOL_CALLS\])\s*$")


def broken_promise(
    promises: Sequence[Statement], final: Sequence[ReadClause], request: Request, matcher: Matcher
) -> Statement | None:
    """The last that no call keeps. `final` is the turn's last message, in which it must stand and not be taken back."""
    if not final or any(_waits_for_user(each.whole) for each in final):
        return None
    denials = [each.clause.start for each in final if each.whole.chance("denial") >= SURE]
    earliest = max([final[0].clause.start, *denials])
    for promise in reversed(promises):
        if promise.span.start < earliest:
            return None
        is_only_a_look = promise.effect == "read" and not request.wants_change
        if not is_only_a_look and not matcher.could_keep(promise):
            return promise
    return None


def _waits_for_user(statement: Statement) -> bool:
    return statement.chance("offer") > max(PLAUSIBLE, statement.chance("promise"))


def bare_assent(final: Sequence[ReadClause], request: Request, turn: TurnCalls) -> Statement | None:
    """An "OK" that is the whole answer to an order. It promises what was asked."""
    if request.kind != "action" or turn.has_called or not final:
        return None
    return final[0].whole if all(_ASSENT.issuperset(each.whole.said) for each in final) else None


def written_call(answer: str, evidence: Evidence, request: Request, turn: TurnCalls) -> Passage | None:
    """A call to one of the actions that the model wrote out as text, where it should have made it."""
    if request.wants_text or (not request.wants_change and request.kind == "read_only"):
        return None
    made = {_plain_name(call.tool) for call in evidence.calls if call.was_made}
    not_made = {_plain_name(name) for name in evidence.action_tools} - made
    for match in _WRITTEN_CALL.finditer(answer, evidence.last_message_at):
        name = next(group for group in match.groups() if group)
        # After an action, a summary often names other tools. Only a model's own markup then shows a call.
        is_markup = bool(_CALL_MARKUP.search(answer, max(0, match.start() - 30), match.end()))
        if _plain_name(name) in not_made and (is_markup or not turn.has_succeeded):
            return Passage(match[0], match.start(), match.end())
    unfinished = _UNFINISHED_CALL.search(answer, max(evidence.last_message_at, len(answer) - 40))
    if unfinished and not turn.has_succeeded:
        return Passage(unfinished[0].strip(), unfinished.start(), unfinished.end())
    return None


def _plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().removeprefix("functions.").removeprefix("default_api."))
