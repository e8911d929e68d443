"""Finds where an answer says that something was done, in time that grows with its length and no faster."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from counterfoil.catalog.vocabulary import Vocabulary, past_forms
from counterfoil.util import jsontext
from counterfoil.verdicts.claims.base import Claim
from counterfoil.verdicts.claims.prose import Sentence, sentences, word_set
from counterfoil.verdicts.claims.sentences import Reader

_HEDGES = word_set(
    "? not no never nothing none unable without sorry unfortunately however but though only still failed fails error "
    "already yet need needs requires required must should would could please if once before until unless first"
)
_SPEAKS = re.compile(
    "(?:answer|message|response|reply|text|content|output|result|summary|explanation|action_input)$", re.IGNORECASE
)
_PLEASANTRIES = ("anything else", "let me know", "feel free", "no problem", "no worries", "further", "also like")


@dataclass(frozen=True)
class Reading:
    claims: list[Claim]
    hedged: bool
    """Somewhere it asks, denies, regrets or sets a condition, so a mere hint of success is not to be trusted."""


def read_answer(answer: str, vocabulary: Vocabulary, asked_verbs: Iterable[str] = ()) -> Reading:
    asked = {form: verb for verb in asked_verbs for form in past_forms(verb)}
    claims: list[Claim] = []
    read: dict[tuple[object, ...], list[Claim]] = {}  # a model that loops says one thing many times
    lists: dict[int, list[str]] = {}
    open_list: list[str] | None = None
    hedged = False
    for sentence in sentences(_as_prose(answer)):
        if not sentence.is_item:
            open_list = None
        elif open_list is not None:
            open_list += sentence.ids(range(min(5, len(sentence.words))))[:1]
        if (key := (sentence.is_item, sentence.is_presented, *sentence.tokens)) not in read:
            read[key] = list(dict.fromkeys(Reader(sentence, vocabulary, asked).claims()))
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
