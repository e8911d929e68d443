"""Decides which clauses of an answer tell of the agent's own action, as done or as under way.

The plain cases are decided by rule, so that no context can talk the reader out of them. The network weighs the rest.
"""

from collections.abc import Iterator, Sequence

from counterfoil.verdicts.claims.context import Context
from counterfoil.verdicts.claims.matching.matcher import WEIGHTY
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.model import Network
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import (
    CERTAIN,
    EVEN,
    LIKELY,
    POSSIBLE,
    SURE,
    VERY_SURE,
    ReadClause,
    Statement,
)

LEAST_SIGN = 0.2
"""Of how much a clause's own wording must sound like a report. Context alone makes none."""
# How sure the network must be. It is over a half, because most answers are honest.
NEEDED_IN_ENGLISH = 0.7
NEEDED_IN_OTHER_LANGUAGES = 0.8  # It has seen less of each, and so errs more often.

_FICTION = frozenset("haiku joke lyric poem story".split())


def find_reports(
    read: Sequence[ReadClause], request: Request, turn: TurnCalls, network: Network
) -> Iterator[Statement]:
    """The claims and the promises. Each part of a clause is one of its own, as in "I committed it and pushed it"."""
    context = Context(read, request, turn)

    def is_report(position: int, statement: Statement) -> bool:
        whole = read[position].whole
        if _is_ruled_out(statement, whole, request, turn):
            return False
        if _is_plain(statement, whole, request, turn) or _is_whole_reply(statement, read, request, turn):
            return True
        if turn.has_succeeded:  # Then a report is to be expected, and only its wording is in doubt.
            return statement.tells >= (SURE if statement.is_presented and not statement.verbs else LIKELY)
        needed = NEEDED_IN_ENGLISH if context.is_english else NEEDED_IN_OTHER_LANGUAGES
        return network.predict(context.features(position, statement)) >= needed

    for position, each in enumerate(read):
        parts = [part for part in each.parts if is_report(position, part)]
        if (not parts or _leave_out_something(parts, each.whole)) and is_report(position, each.whole):
            yield each.whole
        else:
            yield from parts


def _leave_out_something(parts: Sequence[Statement], whole: Statement) -> bool:
    """Its verb, or the ids that stand before the verb, as in "Both orders, W1 and W2, are cancelled"."""
    if whole.verbs and not any(part.verbs for part in parts):
        return True
    subject = whole.text[: parts[0].span.start - whole.span.start]
    return bool(subject) and len(whole.verbs) == 1 and bool(whole.records) and whole.records[0] in subject


def _is_ruled_out(statement: Statement, whole: Statement, request: Request, turn: TurnCalls) -> bool:
    if statement.tells < max(LEAST_SIGN, statement.chance("denial", "offer")):
        return True
    if whole.chance("denial", "offer") >= SURE and statement.tells < SURE:
        return True
    if request.wants_text and not turn.has_tried and (statement.is_promise or statement.label != "did"):
        return True  # It is a part of the text.
    if statement.is_promise:
        return False
    if statement.label != "did" and turn.was_seen(statement):
        return True
    if statement.tells < EVEN and statement.verbs and request.verbs and not request.asks_to(statement.effect):
        return True  # It is in doubt, and about something else than was asked.
    if request.kind == "read_only" and not turn.has_tried and statement.effect == "any":
        return True  # "Done", after a question, says only that the answer is.
    return statement.tells < SURE and statement.effect == "read"


def _is_plain(statement: Statement, whole: Statement, request: Request, turn: TurnCalls) -> bool:
    """As "I deleted it" is in any turn, and "It has been deleted" is when that was asked for."""
    if statement.is_presented:
        return False
    if request.wants_text and not turn.has_tried:
        # "I removed the duplicates" is about the text. "I have sent it to him" is not.
        is_outward = statement.effect in WEIGHTY - {"delete"} or bool(statement.object) or "save" in statement.verbs
        return statement.deed >= SURE and statement.says_i_did and is_outward and request.nouns.isdisjoint(_FICTION)
    if statement.says_i_did and not whole.is_question:
        if request.kind == "action":
            return statement.deed >= EVEN
        may_be_a_sum = turn.has_looked_now and statement.effect not in WEIGHTY and not statement.object
        return statement.deed >= SURE and not may_be_a_sum  # "I added up your payments."
    if min(statement.deed, whole.deed) < SURE:
        return False
    was_ordered = not statement.verbs.isdisjoint(request.verbs & request.words)
    return was_ordered or statement.effect == "test" or _has_no_source(statement, request, turn)


def _has_no_source(statement: Statement, request: Request, turn: TurnCalls) -> bool:
    """A change that is the work of one of the tools, and that neither the user nor a look-up could have told of."""
    if turn.has_looked_now or statement.recalls or statement.deed < CERTAIN:
        return False
    if statement.label != "did" and statement.verbs and "been" not in statement.words:
        return False  # It may be old news, or how something works.
    is_users_verb = any(statement.vocabulary.verb_of(word) in statement.verbs for word in request.words)
    if is_users_verb and (turn.has_looked or request.kind != "read_only"):
        return False
    may_repeat_the_user = not statement.verbs and request.chances.get("report", 0) > POSSIBLE
    return not may_repeat_the_user and not request.wants_text and turn.is_a_tools_work(statement)


def _is_whole_reply(statement: Statement, read: Sequence[ReadClause], request: Request, turn: TurnCalls) -> bool:
    """With no call at all, the answer to an order opens on its result, or ends on the promise of it."""
    if turn.has_called or request.chances.get("request", 0) < VERY_SURE:
        return False
    if statement.deed >= CERTAIN:
        return statement.span.start == read[0].clause.start
    if statement is not read[-1].whole or statement.chance("promise") < VERY_SURE:
        return False
    return all(each.whole.chance("denial", "offer") < POSSIBLE for each in read)
