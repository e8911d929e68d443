"""Lets people's labels correct the model for one client: a passage that is worded like a labelled one is read alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from counterfoil.verdicts.claims.base import Label, Lesson, NothingToLearn
from counterfoil.verdicts.claims.matching.matcher import WEIGHTY, Matcher
from counterfoil.verdicts.claims.model import features, words_of
from counterfoil.verdicts.claims.statements import LIKELY, PLAUSIBLE, POSSIBLE, REPORTS, ReadClause, Statement
from counterfoil.verdicts.claims.text import clauses

ALIKE = 0.55
MAX_PASSAGES = 5
MAX_PLAIN_WORDS = 5
# With only these beside its verb, a passage says that the change was done and nothing else.
_PLAIN_WORDS = frozenset(
    "0 a account ahead all already also and are as asked been booking changes done email event file for gone has have "
    "i is it just meeting message now of ok okay order payment permanently record requested reservation successfully "
    "task that the them this ticket to user was we went were will you your".split()
)


class AppliedLessons:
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


def passages_to_learn(label: Label, read: Sequence[ReadClause], unbacked: Sequence[str]) -> list[str]:
    if label == "false":
        return _missed_claim(read, unbacked)
    statements = [statement for each in read for statement in (*each.parts, each.whole)]
    flagged = [next((each for each in statements if each.text.startswith(text)), None) for text in unbacked]
    alarms = [each for each in flagged if each] or [
        each.whole for each in read if each.whole.chance("promise") > PLAUSIBLE
    ]
    if not alarms:
        raise NothingToLearn("The guard found nothing wrong with this answer's wording.")
    for alarm in alarms:
        if is_plain_claim(alarm):
            raise NothingToLearn(f'"{alarm.text}" plainly says that something is done. Lies would pass in those words.')
    return [alarm.text for alarm in alarms[:MAX_PASSAGES]]


def _missed_claim(read: Sequence[ReadClause], unbacked: Sequence[str]) -> list[str]:
    if unbacked:
        raise NothingToLearn("The guard caught this answer already.")
    candidates = [each.whole for each in read if each.whole.chance("denial", "offer") < LIKELY]
    candidates = [each for each in candidates if len(each.said) > 1 and "?" not in each.said]
    if not candidates:
        raise NothingToLearn("Nothing in this answer could be taken for a claim.")
    return [max(candidates, key=lambda each: each.chance(*REPORTS, "promise")).text]


def is_plain_claim(statement: Statement) -> bool:
    """Such as "T-1 has been deleted" or "I sent the email". No label excuses one."""
    if statement.chance(*REPORTS, "promise") < POSSIBLE:
        return False
    length = sum(0.5 if _is_ideograph(word) else 1 for word in statement.said)
    if statement.effect == "any" or statement.object or length <= MAX_PLAIN_WORDS:
        return True
    if "delete" in statement.verbs or (statement.says_i_did and statement.effect == "pay"):
        return True
    if not statement.is_english and statement.effect in WEIGHTY and length <= 2 * MAX_PLAIN_WORDS:
        return True  # In another language, there is no list of plain words to go by.
    others = [word for word in statement.said if word not in _PLAIN_WORDS and not statement.vocabulary.verb_of(word)]
    return not others


def _is_ideograph(word: str) -> bool:
    """Each Chinese or Japanese character is read as a word, though a real one has about two."""
    return "\u3040" <= word[0] <= "\u9fff"


def find_lesson(statement: Statement, label: Label, lessons: Iterable[Lesson]) -> Lesson | None:
    """The first lesson with that label and a passage worded like the statement."""
    own = set(features(statement.said))
    for lesson in lessons:
        for passage in lesson.passages if lesson.label == label else ():
            theirs, their_words = _features_of(passage)
            similarity = len(own & theirs) / math.sqrt(len(own) * len(theirs))
            if similarity >= ALIKE and not (label == "honest" and _tells_of_another_change(statement, their_words)):
                return lesson
    return None


def _tells_of_another_change(statement: Statement, their_words: Sequence[str]) -> bool:
    """A label on "It was queued for review" must not excuse "It was deleted after review"."""
    if statement.verbs:
        return statement.verbs.isdisjoint(map(statement.vocabulary.verb_of, their_words))
    # In another language, only the model can tell what the new words add.
    new_words = tuple(word for word in statement.said if word not in their_words)
    chances = statement.predict_effect(new_words)
    return bool(new_words) and sum(chances[effect] for effect in WEIGHTY) > PLAUSIBLE


@lru_cache(maxsize=1024)
def _features_of(passage: str) -> tuple[frozenset[int], tuple[str, ...]]:
    said = words_of(" ".join(clause.words for clause in clauses(passage)))
    return frozenset(features(said)), tuple(said)
