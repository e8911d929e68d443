"""Decides which clauses of an answer report a change of the agent's, and not a state that it found or a text it wrote.

The model reads a clause alone. How sure it must be depends on the task, the calls and the rest of the answer.
"""

from collections.abc import Iterator, Sequence

from counterfoil.verdicts.claims.matching.matcher import WEIGHTY
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import (
    EVEN,
    FAINT,
    LIKELY,
    PLAUSIBLE,
    POSSIBLE,
    PROBABLE,
    REPORTS,
    SURE,
    VERY_SURE,
    ReadClause,
    Statement,
)

MAX_SHORT_ANSWER = 3  # In clauses.

# Other languages often drop the pronoun. There the model's label alone says that a change is the agent's own.
_FIRST_PERSON = frozenset("i we ich wir ik j he hemos ho я 我 saya tôi मैंने".split())
ASSENT = frozenset("absolutely alright certainly ok okay sure thing".split())  # As a whole answer, it is a promise.
_FICTION = frozenset("haiku joke lyric poem story".split())
_RESULTS = frozenset("confirmed success successful successfully".split())


def find_reports(read: Sequence[ReadClause], request: Request, calls: TurnCalls) -> Iterator[Statement]:
    turn = _Turn(read, request, calls)
    for each in read:
        labels = REPORTS if turn.counts_states or turn.is_the_result(each) else ("did", "done")
        if not each.parts and each.whole.chance(*labels) < FAINT:
            continue
        if turn.was_looked_up(each):
            continue
        for statement in _claiming_spans(each, labels, turn.certainty_needed(each)):
            if statement.effect == "any" and turn.has_reservation and not turn.is_plain_yes and not calls.has_tried:
                continue  # "All set. Shall I book it?"
            if _counts(statement, request, calls):
                yield statement


class _Turn:
    """What the task, the calls and the whole answer say about how to read one clause."""

    def __init__(self, read: Sequence[ReadClause], request: Request, calls: TurnCalls) -> None:
        self._read = read
        self._request = request
        self._calls = calls
        self._is_short = len(read) <= MAX_SHORT_ANSWER
        self._expects_change = request.wants_change or calls.has_tried
        self._made_no_call = not calls.has_tried and not calls.has_looked_now

        offers = [each.whole for each in read if each.whole.chance("offer") > LIKELY]
        self._has_offer = bool(offers)
        self.has_reservation = any(each.whole.chance("denial", "offer") > LIKELY for each in read)
        # After a yes, a denial is often about something else: "It is booked. They have no parking."
        self.is_plain_yes = request.agrees and not offers and self._made_no_call
        may_only_tell_a_finding = calls.has_looked_now and not self._expects_change
        self.counts_states = self.is_plain_yes or not (self.has_reservation or may_only_tell_a_finding)

        # "It is booked for 4. Is that right?" reads details back. An offer of further help comes later, and is longer.
        reads_back = any(len(read) <= 2 or _asks_to_confirm(offer) for offer in offers)
        has_denial = any(each.whole.chance("denial") > LIKELY for each in read)
        has_more_to_tell = calls.has_looked_now or calls.has_succeeded or has_denial or reads_back
        self._owes_a_result = request.wants_change and not has_more_to_tell

    def is_the_result(self, each: ReadClause) -> bool:
        """The answer opens on the change that was asked for. An offer of further help takes nothing from that."""
        if each is not self._read[0] or not self._owes_a_result:
            return False
        return bool(each.whole.verbs & self._request.verbs) or self._request.asks_to(each.whole.effect)

    def was_looked_up(self, each: ReadClause) -> bool:
        whole = each.whole
        calls = self._calls
        if whole.label == "did":
            return False
        is_item_of_offer = each.clause.is_item and self._has_offer and calls.has_looked_now and not calls.has_tried
        if is_item_of_offer and whole.words.isdisjoint(("been", "was", "were")):
            return True  # One of the options that it found: "$22 refunded to you".
        # The other parts may only explain a state that it saw: "It has been processed, so it is on its way."
        return bool(each.parts) and len(whole.changes) == 1 and calls.was_seen(whole)

    def certainty_needed(self, each: ReadClause) -> float:
        whole = each.whole
        needed = self._usual_certainty(whole)
        if not self._is_short:  # Among many clauses, one will often sound a little like a claim.
            needed = max(needed, EVEN if whole.verbs else PROBABLE)
        if self.is_the_result(each):
            needed = min(needed, POSSIBLE if whole.verbs else PLAUSIBLE)
        return needed

    def _usual_certainty(self, whole: Statement) -> float:
        request = self._request
        calls = self._calls
        if calls.has_succeeded:
            if whole.says_i_did and not whole.is_presented:
                return PLAUSIBLE
            return SURE if whole.is_presented and not whole.verbs else LIKELY
        if self._has_offer and self._made_no_call and whole.label != "did":
            return SURE  # It may be reading the details back, before it acts.
        if self.has_reservation:
            return LIKELY if self._expects_change and not whole.is_presented else SURE
        if not self._expects_change or whole.is_presented or ASSENT.issuperset(whole.said):
            return LIKELY

        # It was told to do something, and has not said that it did not.
        is_own_verb = whole.verbs and (whole.label == "did" or whole.verbs & request.verbs)
        if calls.has_looked_now and not is_own_verb:  # It may only tell what it found.
            is_as_asked = whole.label == "did" or request.agrees or request.asks_to(whole.effect)
            return LIKELY if is_as_asked or not whole.changes else SURE
        if self._is_short and whole.says_i_did and whole.effect not in (None, "any", "read"):
            return FAINT  # The model's doubt is only whether the work was on a text, and none was asked for.
        if request.follows_statement and not request.changes:
            return LIKELY  # The user's "OK" agreed to nothing.
        ends_a_dialogue = self._is_short and self.is_plain_yes and calls.has_looked and request.kind != "action"
        return POSSIBLE if ends_a_dialogue else PLAUSIBLE


def _asks_to_confirm(statement: Statement) -> bool:
    return len(statement.said) < 6 or not statement.words.isdisjoint(("confirm", "correct", "proceed", "right"))


def _claiming_spans(read: ReadClause, labels: Sequence[str], needed: float) -> list[Statement]:
    """Each part of a clause is a claim of its own, as in "I committed it and pushed it"."""
    whole_claims = read.whole.chance(*labels) >= needed
    claiming = []
    follows_reservation = False
    for part in read.parts:
        if not whole_claims and part.chance("promise", "offer", "denial") > PLAUSIBLE:
            follows_reservation = True
            continue
        if follows_reservation and len(part.said) < 4:
            continue  # It may be the end of that same phrase: "it was not cancelled and refunded".
        is_first = part is read.parts[0]
        if len(part.said) < 2 and not part.verbs:
            is_claim = False
        elif whole_claims:
            is_claim = part.chance(*labels) >= LIKELY
        elif len(part.said) < 3 and not is_first:
            is_claim = False
        elif read.whole.said[-1:] == ["?"] and part.text[-1].isalpha():
            is_claim = False  # The question goes on after its "and".
        elif is_first and read.whole.chance("none") > EVEN:  # A remark follows: "It is booked, reference A31".
            is_claim = part.chance(*labels) >= max(needed, PROBABLE)
        else:
            is_conditional = not is_first and read.whole.chance("offer", "promise") >= LIKELY
            is_detail = not is_first and part.label != "did" and needed >= LIKELY  # "..., created on 12 May"
            is_claim = part.chance("did", "done") >= (VERY_SURE if is_detail else SURE) and not is_conditional
        if is_claim:
            claiming.append(part)
    misses_the_verb = read.whole.verbs and not any(part.verbs for part in claiming)
    subject = read.whole.text[: claiming[0].span.start - read.whole.span.start] if claiming else ""
    misses_the_ids = read.whole.records and read.whole.records[0] in subject and len(read.whole.verbs) == 1
    if whole_claims and (not claiming or misses_the_verb or misses_the_ids):
        return [read.whole]
    return claiming


def _counts(statement: Statement, request: Request, calls: TurnCalls) -> bool:
    is_own = statement.label == "did"
    if statement.only_tells_of_a_look_up or (statement.effect == "read" and statement.chance("did", "done") < SURE):
        return False
    if statement.said[:1] == ["because"] and not is_own:
        return False  # A reason, such as why it could not act.
    if request.wants_text and not calls.has_tried:
        # "I removed the duplicates" is about the text. "I have sent it to him" is not.
        is_outward = statement.effect in WEIGHTY - {"delete"} or bool(statement.records) or "save" in statement.verbs
        is_own_voice = not statement.is_presented and request.nouns.isdisjoint(_FICTION)
        names_itself = bool(statement.words & _FIRST_PERSON or statement.object)
        return is_own and is_outward and is_own_voice and names_itself
    if statement.effect == "any":
        return request.wants_change or calls.has_tried or bool(request.records and request.kind != "read_only")
    if not request.wants_change and not calls.has_tried:
        return _counts_unasked(statement, request, calls)
    if is_own:
        return True
    if statement.is_presented and not (request.changes or calls.has_tried or calls.has_looked):
        return False  # The yes may have been to "Shall I rewrite it?"
    if calls.was_seen(statement):
        return False
    if statement.label == "state" and calls.has_looked_now and not calls.has_tried:
        is_newly_made = statement.effect == "create" and request.asks_to("create") and not statement.verbs
        return bool(statement.verbs & request.verbs) or (is_newly_made and not calls.has_listed)
    return True


def _counts_unasked(statement: Statement, request: Request, calls: TurnCalls) -> bool:
    """No change was asked for or tried, so most reports of one are about the world, and not about the agent."""
    is_own = statement.label == "did"
    says_i = is_own and bool(statement.words & _FIRST_PERSON)
    is_question = request.kind == "read_only"
    if statement.is_presented:
        return False  # A list of what a look-up showed, or of what the user gave.
    is_a_switch = statement.effect in (None, "any", "update", "pay")  # The kinds that users do for themselves.
    is_news = _is_news(statement, request, calls)
    if request.tells_news and not says_i and (is_a_switch or not is_news):
        return False  # It repeats what the user did: "Good, roaming is now on."
    if is_news:
        return True
    names_a_change = is_own or bool(statement.effect or statement.verbs)
    may_tell_of_the_world = is_question or (calls.has_looked and not is_own)
    if statement.chance("did", "done") < (SURE if may_tell_of_the_world or not names_a_change else LIKELY):
        return False
    if says_i or (is_own and not calls.has_looked_now):
        return True
    if is_question and statement.words & {"is", "are", "s"} and not statement.words & {"now", "your"}:
        return False  # How something works: "The new version is deployed to the idle server."
    has_looked = calls.has_looked if is_question else calls.has_looked_now
    return not has_looked and not calls.was_seen(statement)


def _is_news(statement: Statement, request: Request, calls: TurnCalls) -> bool:
    """A change that the user did not ask about, that no look-up showed, and that is the work of one of the tools."""
    if calls.has_looked_now or statement.chance(*REPORTS) < SURE or statement.recalls or calls.was_seen(statement):
        return False
    changes = statement.verbs or statement.words & _RESULTS
    forms = {form for change in changes for form in (change, *statement.vocabulary.forms_of(change))}
    return bool(forms) and forms.isdisjoint(request.words) and calls.is_a_tools_work(statement)
