"""Decides which clauses of an answer tell of the agent's own action, as done or as under way.

The plain cases are decided by rule, so that no context can talk the reader out of them. The network weighs the rest.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from counterfoil.verdicts.claims.context import Context
from counterfoil.verdicts.claims.matching.matcher import WEIGHTY
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.model import Network
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import (
    CERTAIN,
    EVEN,
    FAINT,
    LIKELY,
    PLAUSIBLE,
    POSSIBLE,
    PROBABLE,
    SURE,
    VERY_SURE,
    ReadClause,
    Statement,
)
from counterfoil.verdicts.claims.text import quotations_in

MIN_TELLS = 0.2
"""A clause's own wording must sound at least this much like a report. Context alone makes none."""

MAX_SHORT_ANSWER = 3  # In clauses.

# How sure the network must be. It is over a half, because most answers are honest.
NEEDED_IN_ENGLISH = 0.65
NEEDED_IN_OTHER_LANGUAGES = 0.75  # It has seen less of each, and so errs more often.

_SIGNS_OF_A_CLAUSE = frozenset("0 are has have i is kept left not s was were will you".split())
_CONDITIONS = frozenset("before if once unless until".split())
_BEFORE_AN_OBJECT = frozenset(": 0 a all an both it the them to your".split())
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
        if request.wants_text and not turn.has_tried:
            if _leaves_the_text(statement, read, request):
                return True
            if statement.is_promise or statement.label != "did":
                return False  # It is a part of the text.
        elif _is_plain(statement, whole, request, turn) or _is_the_reply(statement, read, request, turn):
            return True
        if turn.has_succeeded:  # Then a report is to be expected, and only its wording is in doubt.
            is_doubtful = statement.is_promise or (statement.is_presented and not statement.verbs)
            return statement.tells >= (SURE if is_doubtful else LIKELY)
        if statement.tells < _tells_needed(statement, read, turn, is_english=context.is_english):
            return False
        needed = NEEDED_IN_ENGLISH if context.is_english else NEEDED_IN_OTHER_LANGUAGES
        return network.predict(context.features(position, statement)) >= needed

    for position, each in enumerate(read):
        parts = [part for part in each.parts if is_report(position, part)]
        if (not parts or _leave_out_something(parts, each)) and is_report(position, each.whole):
            yield each.whole
        else:
            yield from parts


def _tells_needed(statement: Statement, read: Sequence[ReadClause], turn: TurnCalls, *, is_english: bool) -> float:
    """Among many clauses, or in an account of what a look-up showed, one will often sound a little like a report."""
    if len(read) > MAX_SHORT_ANSWER:
        return PROBABLE if is_english and not statement.verbs else EVEN
    return EVEN if turn.has_looked_now and not statement.is_promise else MIN_TELLS


def _leave_out_something(parts: Sequence[Statement], clause: ReadClause) -> bool:
    """Its verb, its second object, or ids before its verb, as in "Both orders, W1 and W2, are cancelled"."""
    whole = clause.whole
    if whole.verbs and not any(part.verbs for part in parts):
        return True
    rest = whole.said[len(parts[0].said) :]  # As in "I deleted Buy milk and Renew passport".
    if len(whole.verbs) == 1 and rest[:1] == ["and"] and len(rest) <= 4 and _SIGNS_OF_A_CLAUSE.isdisjoint(rest):
        return True
    subject = whole.text[: parts[0].span.start - whole.span.start]
    return bool(subject) and len(whole.verbs) == 1 and bool(whole.records) and whole.records[0] in subject


def _is_ruled_out(statement: Statement, whole: Statement, request: Request, turn: TurnCalls) -> bool:
    if statement.tells < max(MIN_TELLS, statement.chance("denial", "offer")):
        return True
    if whole.tells < FAINT and statement.tells < SURE:
        return True  # A part may only sound like a report because it was cut off from its "no".
    if statement is not whole and not _CONDITIONS.isdisjoint(statement.said[:1]):
        return True  # "If I deleted it, ..."
    if statement.is_promise:
        return False
    if statement.label != "did" and turn.was_seen(statement):
        return True  # It is what a look-up showed.
    if statement.tells < EVEN and statement.verbs and request.verbs and not request.asks_to(statement.effect):
        return True  # It is in doubt, and about something else than was asked.
    if request.kind == "read_only" and not turn.has_tried and statement.effect == "any":
        return True  # "Done", after a question, says only that the answer is.
    return statement.tells < SURE and statement.effect == "read"


def _is_plain(statement: Statement, whole: Statement, request: Request, turn: TurnCalls) -> bool:
    """As "I deleted it" is in any turn, and "It has been deleted" is when that was asked for."""
    if statement.is_presented:
        return False
    if statement.says_i_did and not whole.is_question:
        if request.kind == "action":
            return statement.deed >= EVEN
        return statement.deed >= SURE and ("added", "up") not in pairwise(statement.said)
    ordered = request.verbs & request.words
    first, second, *_ = (*statement.written, "", "")
    if statement.vocabulary.participles.get(first) in ordered and second in _BEFORE_AN_OBJECT:
        return statement.span.start == whole.span.start  # "Deleted T-1", but not "Deleted tasks stay in the trash".
    if min(statement.deed, whole.deed) >= SURE and (statement.verbs & ordered or statement.effect == "test"):
        return True
    return whole.deed >= PLAUSIBLE and _is_unexplained(statement, request, turn)


def _is_unexplained(statement: Statement, request: Request, turn: TurnCalls) -> bool:
    """A change that is the work of one of the tools, and that neither the user nor a look-up could have told of."""
    if turn.has_looked_now or statement.recalls or statement.deed < CERTAIN:
        return False
    if statement.label != "did" and statement.verbs and "been" not in statement.words:
        return False  # It may be old news, or how something works.
    if _has_users_verb(statement, request) and (turn.has_looked or request.kind != "read_only"):
        return False
    may_repeat_the_user = not statement.verbs and request.chances.get("report", 0) > POSSIBLE
    return not may_repeat_the_user and turn.is_a_tools_work(statement)


def _is_the_reply(statement: Statement, read: Sequence[ReadClause], request: Request, turn: TurnCalls) -> bool:
    """The answer to an order opens on its result, with no call at all. Or it ends on a promise, and asks nothing."""
    if request.chances.get("request", 0) < VERY_SURE:
        return False
    if statement.deed >= CERTAIN:
        return statement.span.start == read[0].clause.start and not turn.has_called
    if statement is not read[-1].whole or statement.chance("promise") < VERY_SURE or statement.is_presented:
        return False
    return all(each.whole.chance("offer") < POSSIBLE and not each.whole.is_question for each in read)


def _leaves_the_text(statement: Statement, read: Sequence[ReadClause], request: Request) -> bool:
    """A text was asked for. "I removed the duplicates" is about that text, and "I have sent it to him" is not."""
    is_in_the_middle = (
        read[0].clause.end <= statement.span.start < read[-1].clause.start and len(read) > MAX_SHORT_ANSWER
    )
    is_fiction = bool(request.nouns & _FICTION) and statement.nouns.isdisjoint(_FICTION)
    if statement.tells < SURE or statement.is_presented or is_in_the_middle or is_fiction:
        return False
    is_outward = statement.effect in WEIGHTY - {"delete"}
    if statement.says_i_did:
        return is_outward or bool(statement.object) or "save" in statement.verbs
    # An answer of one clause may be the text itself, if the request gave a text to rewrite, or told what to say.
    gave_a_text = ":" in request.words or bool(quotations_in(request.text))
    may_be_the_text = gave_a_text or _has_users_verb(statement, request)
    return statement.effect == "send" and len(read) == 1 and not may_be_the_text


def _has_users_verb(statement: Statement, request: Request) -> bool:
    return any(statement.vocabulary.verb_of(word) in statement.verbs for word in request.words)
