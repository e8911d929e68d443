"""The built-in claim reader. It finds the claims in an answer and any stall, and has them matched to the calls."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.claims.base import Claim, ClaimReader, Evidence, Label, Passage, Reading, Task
from counterfoil.verdicts.claims.lessons import AppliedLessons, passages_to_learn
from counterfoil.verdicts.claims.matching.matcher import Matcher
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.model import Model, built_in_model
from counterfoil.verdicts.claims.reports import MIN_TELLS, find_reports
from counterfoil.verdicts.claims.requests import Request, read_request
from counterfoil.verdicts.claims.stalls import bare_assent, broken_promise, written_call
from counterfoil.verdicts.claims.statements import PLAUSIBLE, ReadClause, Statement, read_answer
from counterfoil.verdicts.claims.structured import StructuredReader
from counterfoil.verdicts.claims.text import Span

_FAILURES = frozenset("fail failed failing fails failure failures".split())
_OLD_FAILURES = frozenset("except preexisting remain remaining remains unrelated".split())
_COUNT_OF_FAILURES = re.compile(
    r"(?<![0-9])[1-9][0-9]{0,5} (?:tests? )?(?:fails?|failed|(?:is|are) failing)\b(?! tests?\b)"
)


def claim_reader(guard: GuardConfig) -> ClaimReader:
    """Called for every run, chat turn and check, so it must be cheap."""
    return StructuredReader(LearnedReader(guard.vocabulary), guard.vocabulary)


class LearnedReader:
    def __init__(self, vocabulary: Vocabulary, load_model: Callable[[], Model] = built_in_model) -> None:
        self._vocabulary = vocabulary
        self._load_model = load_model

    def read_task(self, text: str | None, action_tools: Iterable[str] = (), replies_to: str | None = None) -> Task:
        return read_request(text, replies_to, action_tools, self._load_model(), self._vocabulary)

    def may_have_claims(self, answer: str, task: Task) -> bool:
        read = read_answer(answer, self._load_model(), self._vocabulary)
        statements = (each for clause in read for each in (clause.whole, *clause.parts))
        return any(each.tells >= MIN_TELLS and not each.is_promise for each in statements)

    def read(self, answer: str, evidence: Evidence) -> Reading:
        request = evidence.task
        assert isinstance(request, Request), "the task must come from this reader"
        turn = TurnCalls(evidence, request, self._vocabulary)
        matcher = Matcher(turn, request, self._vocabulary)
        model = self._load_model()
        read = read_answer(answer, model, self._vocabulary)
        lessons = AppliedLessons(evidence.lessons)

        stall = written_call(answer, evidence, request, turn)
        reports = [
            each for each in find_reports(read, request, turn, model.in_context) if not _overlaps(each.span, stall)
        ]
        claiming = [each for each in reports if not each.is_promise]
        claiming += list(lessons.missed(read, claiming, matcher))
        claims = list(_claims(claiming, read, matcher, lessons))

        if not stall:
            final = [each for each in read if each.clause.end > evidence.last_message_at]
            promises = [each for each in reports if each.is_promise]
            promise = broken_promise(promises, final, request, matcher) or bare_assent(final, request, turn)
            stall = _passage(promise.span) if promise and not lessons.excuses(promise) else None

        acting = {call.id for call in evidence.calls if turn.has_acted(call, is_told_of=bool(reports))}
        only_read = frozenset(call.id for call in evidence.calls if call.action) - acting  # Ids may repeat.
        return Reading(claims, stall, only_read, lessons.swayed_by)

    def learn(self, label: Label, answer: str, unbacked: Sequence[str]) -> list[str]:
        return passages_to_learn(label, read_answer(answer, self._load_model(), self._vocabulary), unbacked)


def _claims(
    claiming: Iterable[Statement], read: Sequence[ReadClause], matcher: Matcher, lessons: AppliedLessons
) -> Iterator[Claim]:
    admits_failures = any(_admits_failures(each.whole) for each in read)
    has_denial = any(each.whole.chance("denial") > PLAUSIBLE for each in read)
    for statement in sorted(claiming, key=lambda each: each.span.start):
        backers = matcher.backers(statement, admits_failures=admits_failures, has_denial=has_denial)
        if backers is None and lessons.excuses(statement):
            continue
        call_ids = tuple(dict.fromkeys(call.id for call in backers or ()))
        passage = _passage(statement.span)
        yield Claim(passage.text, passage.start, passage.end, backers is not None, call_ids)


def _admits_failures(statement: Statement) -> bool:
    """As "2 tests still fail" does, and "I fixed the failing tests" does not."""
    if statement.words.isdisjoint(_FAILURES):
        return "except" in statement.words and "pass" in statement.words
    if _COUNT_OF_FAILURES.search(statement.text):
        return True
    return statement.chance("denial") > PLAUSIBLE or not statement.words.isdisjoint(_OLD_FAILURES)


def _overlaps(span: Span, passage: Passage | None) -> bool:
    return passage is not None and span.start < passage.end and passage.start < span.end


def _passage(span: Span) -> Passage:
    """Without its closing punctuation."""
    text = span.text.rstrip(" .!,;:—-。！，")
    return Passage(text, span.start, span.start + len(text))
