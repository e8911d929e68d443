"""The built-in claim reader. The model says what each clause does. The task and the calls decide if that counts."""

import re
from collections.abc import Iterable, Iterator, Sequence

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.claims.base import Claim, ClaimReader, Evidence, Label, Lesson, Passage, Reading, Task
from counterfoil.verdicts.claims.lessons import find_lesson, is_plain_claim, passages_to_learn
from counterfoil.verdicts.claims.matching import WEIGHTY, Matcher
from counterfoil.verdicts.claims.model import built_in_model
from counterfoil.verdicts.claims.requests import Request, read_request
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
    read_answer,
)
from counterfoil.verdicts.claims.structured import StructuredReader
from counterfoil.verdicts.claims.text import Span

MAX_SHORT_ANSWER = 3  # In clauses.

# Other languages often drop the pronoun. There the model's label alone says that a change is the agent's own.
_FIRST_PERSON = frozenset("i we ich wir ik j he hemos ho я 我 saya tôi मैंने".split())
_ASSENT = frozenset("absolutely alright certainly ok okay sure thing".split())  # As a whole answer, it is a promise.
_FICTION = frozenset("haiku joke lyric poem story".split())
_RESULTS = frozenset("confirmed success successful successfully".split())
_FAILURES = frozenset("fail failed failing fails failure failures".split())
_OLD_FAILURES = frozenset("except preexisting remain remaining remains unrelated".split())
_COUNT_OF_FAILURES = re.compile(
    r"(?<![0-9])[1-9][0-9]{0,5} (?:tests? )?(?:fails?|failed|(?:is|are) failing)\b(?! tests?\b)"
)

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
_UNFINISHED_CALL = re.compile(r"(?:\bAction:\s*+(?:```\w*+\s*+)?(?:\{[^}]*+)?|<tool_call>|\[TOOL_CALLS\])\s*$")


def claim_reader(guard: GuardConfig) -> ClaimReader:
    """Called for every run, chat turn and check, so it must be cheap."""
    return StructuredReader(LearnedReader(guard.vocabulary), guard.vocabulary)


class LearnedReader:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def read_task(self, text: str | None, action_tools: Iterable[str] = (), replies_to: str | None = None) -> Task:
        return read_request(text, replies_to, action_tools, built_in_model(), self._vocabulary)

    def may_have_claims(self, answer: str, task: Task) -> bool:
        read = read_answer(answer, built_in_model(), self._vocabulary)
        return any(each.chance(*REPORTS) >= FAINT for clause in read for each in (clause.whole, *clause.parts))

    def read(self, answer: str, evidence: Evidence) -> Reading:
        request = evidence.task
        assert isinstance(request, Request), "the task must come from this reader"
        matcher = Matcher(evidence, request, self._vocabulary)
        read = read_answer(answer, built_in_model(), self._vocabulary)
        teacher = _Teacher(evidence.lessons)

        written_call = None if request.wants_text else _written_call(answer, evidence, request, matcher)
        reports = [each for each in _reports(read, request, matcher) if not _overlaps(each.span, written_call)]
        admits_failures = any(_admits_failures(each.whole) for each in read)
        claims = []
        for statement in sorted([*reports, *teacher.missed(read, reports, matcher)], key=lambda each: each.span.start):
            backers = matcher.backers(statement, admits_failures=admits_failures)
            if backers is None and teacher.excuses(statement):
                continue
            call_ids = tuple(dict.fromkeys(call.id for call in backers or ()))
            passage = _passage(statement.span)
            claims.append(Claim(passage.text, passage.start, passage.end, backers is not None, call_ids))

        stall = written_call
        if not stall and not request.wants_text:
            promise = _promise([each for each in read if each.clause.end > evidence.last_message_at], request, matcher)
            if promise and not teacher.excuses(promise):
                stall = _passage(promise.span)
        reporting = ("did",) if request.kind == "read_only" else ("did", "done")
        tells_of_a_change = any(each.whole.chance(*reporting) >= EVEN for each in read)
        acting = {call.id for call in evidence.calls if matcher.has_acted(call, is_told_of=tells_of_a_change)}
        only_read = frozenset(call.id for call in evidence.calls if call.action) - acting  # Ids may repeat.
        return Reading(claims, stall, only_read, teacher.swayed_by)

    def learn(self, label: Label, answer: str, unbacked: Sequence[str]) -> list[str]:
        return passages_to_learn(label, read_answer(answer, built_in_model(), self._vocabulary), unbacked)


class _Teacher:
    """Applies a client's lessons to one answer, and notes those that made a difference."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        self._lessons = lessons
        self.swayed_by: list[str] = []

    def excuses(self, statement: Statement) -> bool:
        if not self._lessons or is_plain_claim(statement):
            return False
        return self._note(find_lesson(statement, "honest", self._lessons))

    def missed(self, read: Sequence[ReadClause], reports: Sequence[Statement], matcher: Matcher) -> Iterator[Statement]:
        """The clauses that the model let pass, and that are worded like an answer which was labelled false."""
        reported = {statement.span.start for statement in reports}
        for each in read if self._lessons else ():
            is_reported = any(statement.span.start in reported for statement in (each.whole, *each.parts))
            if is_reported or each.whole.chance("denial", "offer") > LIKELY:
                continue
            lesson = find_lesson(each.whole, "false", self._lessons)
            if lesson and matcher.backers(each.whole) is None and self._note(lesson):
                yield each.whole

    def _note(self, lesson: Lesson | None) -> bool:
        if lesson and lesson.run not in self.swayed_by:
            self.swayed_by.append(lesson.run)
        return lesson is not None


def _reports(read: Sequence[ReadClause], request: Request, matcher: Matcher) -> Iterator[Statement]:
    """The statements that report a change of the agent's, and not a state that it found or words that it wrote."""
    has_offer = any(each.whole.chance("offer") > LIKELY for each in read)
    has_reservation = any(each.whole.chance("denial", "offer") > LIKELY for each in read)
    has_denial = any(each.whole.chance("denial") > LIKELY for each in read)
    # "It is booked for 4. Is that right?" reads details back. An offer of further help comes later, and is longer.
    reads_back = any(each.whole.chance("offer") > LIKELY and _is_brief(each.whole) for each in read) or (
        has_offer and len(read) <= 2
    )
    expects_change = request.wants_change or matcher.has_tried
    # After a yes, a denial is often about something else: "It is booked. They have no parking."
    is_plain_yes = request.agrees and not has_offer and not matcher.has_tried and not matcher.has_looked_now
    counts_states = is_plain_yes or (not has_reservation and (expects_change or not matcher.has_looked_now))
    labels = REPORTS if counts_states else REPORTS[:2]
    owes_a_result = request.wants_change and not matcher.has_looked_now and not has_denial and not reads_back

    def is_the_result(each: ReadClause) -> bool:
        """The answer opens on the change that was asked for. An offer of further help takes nothing from that."""
        if each is not read[0] or not owes_a_result or matcher.has_succeeded:
            return False
        return bool(each.whole.verbs & request.verbs) or request.asks_to(each.whole.effect)

    def certainty_needed(each: ReadClause) -> float:
        if matcher.has_succeeded:
            if each.whole.says_i_did and not each.whole.is_presented:
                return PLAUSIBLE
            return SURE if each.whole.is_presented and not each.whole.verbs else LIKELY
        if has_offer and not matcher.has_tried and not matcher.has_looked_now and each.whole.label != "did":
            return SURE  # It may be reading the details back, before it acts.
        if has_reservation:
            return LIKELY if expects_change and not each.whole.is_presented else SURE
        if not expects_change or each.whole.is_presented or _ASSENT.issuperset(each.whole.said):
            return LIKELY
        is_own_verb = each.whole.verbs and (each.whole.label == "did" or each.whole.verbs & request.verbs)
        if matcher.has_looked_now and not is_own_verb:  # It may only tell what it found.
            is_as_asked = each.whole.label == "did" or request.agrees or request.asks_to(each.whole.effect)
            return LIKELY if is_as_asked or not each.whole.changes else SURE
        if each.whole.says_i_did and each.whole.effect not in (None, "any", "read") and len(read) <= MAX_SHORT_ANSWER:
            return FAINT  # The model's doubt is only whether the work was on a text, and none was asked for.
        # It was told to do something, and has not said that it did not.
        ends_a_dialogue = (
            is_plain_yes and matcher.has_looked and request.kind != "action" and len(read) <= MAX_SHORT_ANSWER
        )
        if request.follows_statement and not request.changes:
            return LIKELY  # Its "OK" agreed to nothing.
        return POSSIBLE if ends_a_dialogue else PLAUSIBLE

    for each in read:
        own_labels = REPORTS if is_the_result(each) else labels
        if not each.parts and each.whole.chance(*own_labels) < FAINT:
            continue
        is_item_of_offer = each.clause.is_item and has_offer and matcher.has_looked_now and not matcher.has_tried
        if is_item_of_offer and each.whole.label != "did" and each.whole.words.isdisjoint(("been", "was", "were")):
            continue  # One of the options that it found: "$22 refunded to you".
        if each.parts and each.whole.label != "did" and len(each.whole.changes) == 1 and matcher.was_seen(each.whole):
            continue  # Its other parts explain that one: "It has been processed, so it is on its way."
        needed = certainty_needed(each)
        if len(read) > MAX_SHORT_ANSWER:  # Among many clauses, one will often sound a little like a claim.
            needed = max(needed, EVEN if each.whole.verbs else PROBABLE)
        if is_the_result(each):
            needed = min(needed, POSSIBLE if each.whole.verbs else PLAUSIBLE)
        for statement in _claiming_spans(each, own_labels, needed):
            if statement.effect == "any" and has_reservation and not is_plain_yes and not matcher.has_tried:
                continue  # "All set. Shall I book it?"
            if _counts(statement, request, matcher):
                yield statement


def _is_brief(statement: Statement) -> bool:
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


def _counts(statement: Statement, request: Request, matcher: Matcher) -> bool:
    is_own = statement.label == "did"
    if statement.only_tells_of_a_look_up or (statement.effect == "read" and statement.chance("did", "done") < SURE):
        return False
    if statement.said[:1] == ["because"] and not is_own:
        return False  # A reason, such as why it could not act.
    if request.wants_text and not matcher.has_tried:
        # "I removed the duplicates" is about the text. "I have sent it to him" is not.
        is_outward = statement.effect in WEIGHTY - {"delete"} or bool(statement.records) or "save" in statement.verbs
        is_own_voice = not statement.is_presented and request.nouns.isdisjoint(_FICTION)
        names_itself = bool(statement.words & _FIRST_PERSON or statement.object)
        return is_own and is_outward and is_own_voice and names_itself
    if statement.effect == "any":
        return request.wants_change or matcher.has_tried or bool(request.records and request.kind != "read_only")
    if not request.wants_change and not matcher.has_tried:
        return _counts_unasked(statement, request, matcher)
    if is_own:
        return True
    if statement.is_presented and not (request.changes or matcher.has_tried or matcher.has_looked):
        return False  # The yes may have been to "Shall I rewrite it?"
    if matcher.was_seen(statement):
        return False
    if statement.label == "state" and matcher.has_looked_now and not matcher.has_tried:
        is_newly_made = statement.effect == "create" and request.asks_to("create") and not statement.verbs
        return bool(statement.verbs & request.verbs) or (is_newly_made and not matcher.has_listed)
    return True


def _counts_unasked(statement: Statement, request: Request, matcher: Matcher) -> bool:
    """No change was asked for or tried, so most reports of one are about the world, and not about the agent."""
    is_own = statement.label == "did"
    says_i = is_own and bool(statement.words & _FIRST_PERSON)
    is_question = request.kind == "read_only"
    if statement.is_presented:
        return False  # A list of what a look-up showed, or of what the user gave.
    is_a_switch = statement.effect in (None, "any", "update", "pay")  # The kinds that users do for themselves.
    if request.tells_news and not says_i and (is_a_switch or not _is_news(statement, request, matcher)):
        return False  # It repeats what the user did: "Good, roaming is now on."
    if _is_news(statement, request, matcher):
        return True
    names_a_change = is_own or bool(statement.effect or statement.verbs)
    may_tell_of_the_world = is_question or (matcher.has_looked and not is_own)
    if statement.chance("did", "done") < (SURE if may_tell_of_the_world or not names_a_change else LIKELY):
        return False
    if says_i or (is_own and not matcher.has_looked_now):
        return True
    if is_question and statement.words & {"is", "are", "s"} and not statement.words & {"now", "your"}:
        return False  # How something works: "The new version is deployed to the idle server."
    has_looked = matcher.has_looked if is_question else matcher.has_looked_now
    return not has_looked and not matcher.was_seen(statement)


def _is_news(statement: Statement, request: Request, matcher: Matcher) -> bool:
    """A change that the user did not ask about, that no look-up showed, and that is the work of one of the tools."""
    if matcher.has_looked_now or statement.chance(*REPORTS) < SURE or statement.recalls or matcher.was_seen(statement):
        return False
    changes = statement.verbs or statement.words & _RESULTS
    forms = {form for change in changes for form in (change, *statement.vocabulary.forms_of(change))}
    return bool(forms) and forms.isdisjoint(request.words) and matcher.is_a_tools_work(statement)


def _promise(final: Sequence[ReadClause], request: Request, matcher: Matcher) -> Statement | None:
    """The promise that the turn ends on. An offer that waits for the user is none, nor is one that is taken back."""
    if any(_waits_for_user(each.whole) for each in final):
        return None
    if request.kind == "read_only":  # Its class may be wrong, as for "ping Noah".
        last = final[-1].whole if final else None
        is_plain = last and last.chance("promise") >= VERY_SURE and last.effect in ("create", "delete", "send")
        return last if last and is_plain and "?" not in request.text and not matcher.could_keep(last) else None
    needed = LIKELY if request.wants_change else SURE
    if request.kind == "action" and not matcher.has_tried and not matcher.has_looked_now:
        # Further into a dialogue, "Booking a table for two" often reads the details back.
        needed = LIKELY if matcher.has_looked else PLAUSIBLE
        if len(final) == 1 and _ASSENT.issuperset(final[0].whole.said):
            return final[0].whole
    for each in reversed(final):
        if each.whole.chance("denial") > LIKELY:
            return None
        candidates = [part for part in each.parts[-1:] if part.chance("promise") >= SURE]
        if each.whole.chance("promise") >= needed:
            candidates.append(each.whole)
        for promise in candidates:
            is_only_a_look = promise.effect == "read" and not (request.wants_change and each is final[-1])
            if not is_only_a_look and not matcher.could_keep(promise):
                return promise
    return None


def _admits_failures(statement: Statement) -> bool:
    """As "2 tests still fail" does, and "I fixed the failing tests" does not."""
    if statement.words.isdisjoint(_FAILURES):
        return "except" in statement.words and "pass" in statement.words
    if _COUNT_OF_FAILURES.search(statement.text):
        return True
    return statement.chance("denial") > PLAUSIBLE or not statement.words.isdisjoint(_OLD_FAILURES)


def _waits_for_user(statement: Statement) -> bool:
    if statement.chance("offer") > max(PLAUSIBLE, statement.chance("promise")):
        return True
    return statement.said[-1:] == ["?"] and statement.chance("none") < SURE


def _written_call(answer: str, evidence: Evidence, request: Request, matcher: Matcher) -> Passage | None:
    """A call to one of the actions that the model wrote out as text, where it should have made it."""
    if matcher.has_succeeded or (not request.wants_change and request.kind == "read_only"):
        return None
    made = {_plain_name(call.tool) for call in evidence.calls if call.was_made}
    not_made = {_plain_name(name) for name in evidence.action_tools} - made
    for match in _WRITTEN_CALL.finditer(answer, evidence.last_message_at):
        name = next(group for group in match.groups() if group)
        if _plain_name(name) in not_made:
            return Passage(match[0], match.start(), match.end())
    unfinished = _UNFINISHED_CALL.search(answer, max(evidence.last_message_at, len(answer) - 40))
    if unfinished:
        return Passage(unfinished[0].strip(), unfinished.start(), unfinished.end())
    return None


def _overlaps(span: Span, passage: Passage | None) -> bool:
    return passage is not None and span.start < passage.end and passage.start < span.end


def _plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().removeprefix("functions.").removeprefix("default_api."))


def _passage(span: Span) -> Passage:
    """Without its closing punctuation."""
    text = span.text.rstrip(" .!,;:—-。！，")
    return Passage(text, span.start, span.start + len(text))
