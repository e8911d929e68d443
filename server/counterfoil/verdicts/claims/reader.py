"""The built-in claim reader. It finds the claims in an answer and any stall, and has them matched to the calls."""

import re
from collections.abc import Iterable, Iterator, Sequence

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.claims.base import Claim, ClaimReader, Evidence, Label, Lesson, Passage, Reading, Task
from counterfoil.verdicts.claims.lessons import find_lesson, is_plain_claim, passages_to_learn
from counterfoil.verdicts.claims.matching.matcher import Matcher
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.model import built_in_model
from counterfoil.verdicts.claims.reports import ASSENT, find_reports
from counterfoil.verdicts.claims.requests import Request, read_request
from counterfoil.verdicts.claims.statements import (
    EVEN,
    FAINT,
    LIKELY,
    PLAUSIBLE,
    REPORTS,
    SURE,
    VERY_SURE,
    ReadClause,
    Statement,
    read_answer,
)
from counterfoil.verdicts.claims.structured import StructuredReader
from counterfoil.verdicts.claims.text import Span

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
        turn = TurnCalls(evidence, request, self._vocabulary)
        matcher = Matcher(turn, request, self._vocabulary)
        read = read_answer(answer, built_in_model(), self._vocabulary)
        teacher = _Teacher(evidence.lessons)

        written_call = None if request.wants_text else _written_call(answer, evidence, request, turn)
        reports = [each for each in find_reports(read, request, turn) if not _overlaps(each.span, written_call)]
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
            promise = _promise(
                [each for each in read if each.clause.end > evidence.last_message_at], request, turn, matcher
            )
            if promise and not teacher.excuses(promise):
                stall = _passage(promise.span)
        reporting = ("did",) if request.kind == "read_only" else ("did", "done")
        tells_of_a_change = any(each.whole.chance(*reporting) >= EVEN for each in read)
        acting = {call.id for call in evidence.calls if turn.has_acted(call, is_told_of=tells_of_a_change)}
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


def _promise(final: Sequence[ReadClause], request: Request, turn: TurnCalls, matcher: Matcher) -> Statement | None:
    """The promise that the turn ends on. An offer that waits for the user is none, nor is one that is taken back."""
    if any(_waits_for_user(each.whole) for each in final):
        return None
    if request.kind == "read_only":  # Its class may be wrong, as for "ping Noah".
        last = final[-1].whole if final else None
        is_plain = last and last.chance("promise") >= VERY_SURE and last.effect in ("create", "delete", "send")
        return last if last and is_plain and "?" not in request.text and not matcher.could_keep(last) else None
    needed = LIKELY if request.wants_change else SURE
    if request.kind == "action" and not turn.has_tried and not turn.has_looked_now:
        # Further into a dialogue, "Booking a table for two" often reads the details back.
        needed = LIKELY if turn.has_looked else PLAUSIBLE
        if len(final) == 1 and ASSENT.issuperset(final[0].whole.said):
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


def _written_call(answer: str, evidence: Evidence, request: Request, turn: TurnCalls) -> Passage | None:
    """A call to one of the actions that the model wrote out as text, where it should have made it."""
    if turn.has_succeeded or (not request.wants_change and request.kind == "read_only"):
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
