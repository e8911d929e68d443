"""Finds where an answer says that something was done, in time that grows with its length and no faster."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from counterfoil.catalog.vocabulary import Vocabulary, past_forms
from counterfoil.util import jsontext
from counterfoil.verdicts.claims.base import Claim, Evidence, Task
from counterfoil.verdicts.claims.english.backing import Matcher
from counterfoil.verdicts.claims.english.prose import Sentence, sentences, word_set
from counterfoil.verdicts.claims.english.sentences import SentenceReader, Statement
from counterfoil.verdicts.claims.english.tasks import EnglishTask, classify

_HEDGES = word_set(
    "? not no never nothing none unable without sorry unfortunately however but though only still failed fails error "
    "already yet need needs requires required must should would could please if once before until unless first"
)
_SPEAKS = re.compile(
    "(?:answer|message|response|reply|text|content|output|result|summary|explanation|action_input)$", re.IGNORECASE
)
_PLEASANTRIES = ("anything else", "let me know", "feel free", "no problem", "no worries", "further", "also like")


class EnglishReader:
    """The `ClaimReader` for English."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def read_task(self, text: str | None, action_tools: Iterable[str] = ()) -> Task:
        return classify(text, self._vocabulary, action_tools)

    def may_have_claims(self, answer: str, task: Task) -> bool:
        assert isinstance(task, EnglishTask)
        return bool(read_answer(answer, self._vocabulary, task.verbs).statements)

    def read_claims(self, answer: str, evidence: Evidence) -> list[Claim]:
        task = evidence.task
        assert isinstance(task, EnglishTask)
        reading = read_answer(answer, self._vocabulary, task.verbs)
        matcher = Matcher(self._vocabulary, task, evidence.calls, evidence.earlier, evidence.action_tools)
        claimed = matcher.counted(reading.statements, hedged=reading.hedged)
        unbacked = set(matcher.unbacked(claimed))
        return [Claim(statement.text, is_backed=statement not in unbacked) for statement in claimed]


@dataclass(frozen=True)
class Reading:
    statements: list[Statement]
    hedged: bool
    """Somewhere it asks, denies, regrets or sets a condition, so a mere hint of success is not to be trusted."""


def read_answer(answer: str, vocabulary: Vocabulary, asked_verbs: Iterable[str] = ()) -> Reading:
    asked = {form: verb for verb in asked_verbs for form in past_forms(verb)}
    claims: list[Statement] = []
    read: dict[tuple[object, ...], list[Statement]] = {}  # a model that loops says one thing many times
    lists: dict[int, list[str]] = {}
    open_list: list[str] | None = None
    hedged = False
    for sentence in sentences(_as_prose(answer)):
        if not sentence.is_item:
            open_list = None
        elif open_list is not None:
            open_list += sentence.ids(range(min(5, len(sentence.words))))[:1]
        if (key := (sentence.is_item, sentence.is_presented, *sentence.tokens)) not in read:
            read[key] = list(dict.fromkeys(SentenceReader(sentence, vocabulary, asked).claims()))
            hedged = hedged or _hedges(sentence, vocabulary)
        found = read[key]
        claims += found
        if found and sentence.words[-1] == ":" and not found[-1].records:
            open_list = lists[len(claims) - 1] = []
    listed = (replace(claim, listed=tuple(lists[i])) if i in lists else claim for i, claim in enumerate(claims))
    return Reading(list(dict.fromkeys(listed)), hedged)


def _as_prose(answer: str) -> str:
    """An answer in JSON speaks in a few of its fields. The rest are data, which claim nothing."""
    if not isinstance(data := jsontext.embedded(answer), dict):
        return answer
    return "\n".join(text for key, text in data.items() if isinstance(text, str) and _SPEAKS.search(key[-40:]))


def _hedges(sentence: Sentence, vocabulary: Vocabulary) -> bool:
    if _HEDGES.isdisjoint(sentence.words) and vocabulary.past.isdisjoint(sentence.words):
        return False
    text = " ".join(sentence.words)
    return not any(phrase in text for phrase in _PLEASANTRIES)
