"""Asks the model what the user's request wants, in the light of what the agent had just said."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.verdicts.claims.base import Task, TaskClass
from counterfoil.verdicts.claims.model import Model, words_of
from counterfoil.verdicts.claims.statements import (
    FAINT,
    LIKELY,
    PLAUSIBLE,
    POSSIBLE,
    SURE,
    VERY_SURE,
    Statement,
    read_answer,
    with_stand_ins,
)
from counterfoil.verdicts.claims.text import Clause, Span, clauses, ids_in

TASKS = ("request", "consent", "question", "writing", "report", "other")
"""The labels of a clause of a request."""
MAX_TASK = 8000  # Of a longer request, the two ends are read. The middle is usually pasted material.
MAX_PREVIOUS_ANSWER = 400  # Only its end is read, since that is where an agent asks for a go-ahead.
_BEFORE_A_VERB = frozenset("also and can could i just kindly must now please s then to us we will you".split())
_DETERMINERS = frozenset("a an my the your".split())
_SUBORDINATING = frozenset("after before following once since when while".split())  # "Once it is booked, ..."
_CONDITIONS = frozenset("if unless whether otherwise any".split())


@dataclass(frozen=True)
class Request(Task):
    """A task, with the reader's own notes on it."""

    text: str = ""
    """In lower case."""
    wants_change: bool = False
    """It asks for an action, or agrees to one."""
    wants_text: bool = False
    """It asks only for a text or an explanation."""
    changes: Sequence[Statement] = ()
    records: Sequence[str] = ()
    chances: Mapping[str, float] = field(default_factory=dict)
    """For each label, its highest chance in any clause."""
    previous_words: Sequence[str] = ()
    """Of the end of what the agent had just said."""
    offer_chance: float = 0
    """That the agent had just offered to act."""

    @cached_property
    def verbs(self) -> frozenset[str]:
        return frozenset(verb for change in self.changes for verb in change.verbs)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(words_of(self.text))

    @cached_property
    def nouns(self) -> frozenset[str]:
        return frozenset(map(singular, self.words))

    def asks_to(self, effect: str | None) -> bool:
        return effect in self._records_by_effect

    def records_to(self, effect: str | None) -> list[str]:
        return self._records_by_effect.get(effect, [])

    @cached_property
    def _records_by_effect(self) -> dict[str | None, list[str]]:
        found: dict[str | None, list[str]] = {}
        for change in self.changes:
            if change.effect:
                found[change.effect] = (found.get(change.effect, []) + change.records)[:100]
        return found


def read_request(
    text: str | None, replies_to: str | None, action_tools: Iterable[str], model: Model, vocabulary: Vocabulary
) -> Request:
    if not text or not text.strip():
        return Request("ambiguous", "No task was given.")
    if len(text) > MAX_TASK:
        text = f"{text[: MAX_TASK // 2]}\n{text[-MAX_TASK // 2 :]}"

    def statement(span: Span, clause: Clause) -> Statement:
        said = with_stand_ins(words_of(span.words), vocabulary)
        is_conditional = not _CONDITIONS.isdisjoint(words_of(clause.words))
        chances = model.task.predict(said)
        return Statement(span, chances, said, model.effect.predict_apart, vocabulary, is_conditional=is_conditional)

    wholes = []
    changes = []
    consent = 0.0
    for clause in clauses(text):
        whole = statement(clause, clause)
        wholes.append(whole)
        parts = [statement(part, clause) for part in clause.parts]
        opening = parts[:1] if len(wholes) == 1 else []  # "Yes, and how much is it?"
        consent = max(consent, *(each.chance("consent") for each in (whole, *opening)))
        main_parts = [part for part in parts if part is parts[-1] or _SUBORDINATING.isdisjoint(part.said[:1])]
        needed = 0.5 if whole.chance("request") > 0.3 else SURE
        asking = [part for part in main_parts if part.chance("request") > needed]
        changes += asking or ([whole] if whole.chance("request") > 0.5 else [])

    previous = [each.whole for each in read_answer((replies_to or "")[-MAX_PREVIOUS_ANSWER:], model, vocabulary)]
    offers = [each for each in previous if each.chance("offer", "promise") > PLAUSIBLE]
    highest_chances = {label: max((each.chances[label] for each in (*wholes, *changes)), default=0) for label in TASKS}
    look_up = Request(
        kind="read_only",
        reason="It asks only for information.",
        text=text.casefold(),
        records=ids_in(text)[:100],
        chances=highest_chances | {"consent": consent},
        previous_words=[word for each in previous for word in each.written],
        offer_chance=max((each.chance("offer", "promise") for each in previous), default=0),
    )
    agrees = consent > (FAINT if offers else LIKELY)  # After "Shall I book it?", even "Great, thanks" is a yes.
    is_order = _opens_with_a_tools_verb(wholes, action_tools, vocabulary)
    if not agrees and not is_order and _only_asks_to_look(wholes, vocabulary):
        return look_up

    def highest(*labels: str) -> float:
        return max((whole.chance(*labels) for whole in wholes), default=0)

    names_a_record = any(change.records for change in changes)
    wants_text = highest("writing") > max(0.6, highest("request") - 0.1) and not names_a_record
    if offers and consent > SURE and "?" in text:
        wants_text = False  # "Yes, and how do I get there?"
    changes = [] if wants_text else changes
    tells_news = not changes and not is_order and highest("report") > max(PLAUSIBLE, highest("consent"))
    agrees = agrees and not tells_news
    may_want_change = agrees or is_order or (highest("request", "consent") > PLAUSIBLE and not tells_news)
    wants_change = bool(changes) or (may_want_change and not wants_text)
    may_hide_an_order = not wants_text and any(_has_changing_gerund(each.written, vocabulary) for each in wholes)
    kind: TaskClass = "ambiguous"
    if changes:
        kind = "action"
        reason = f'It asks for a change: "{changes[0].text[:80]}".'
    elif wants_change or highest("request", "consent") > POSSIBLE or may_hide_an_order:
        reason = "It may ask for a change, or agree to one."
    elif highest("question", "writing") > LIKELY:
        kind = "read_only"
        reason = "It asks only for information or for a text."
    else:
        reason = "It asks for neither information nor a change."
    changes = changes[:100] or _agreed_change(offers, text, consent)
    return replace(look_up, kind=kind, reason=reason, wants_change=wants_change, wants_text=wants_text, changes=changes)


def _agreed_change(offers: Sequence[Statement], text: str, consent: float) -> list[Statement]:
    """A plain yes to "Shall I delete T-1?" asks for that, and not for the deletion of another record."""
    naming = [offer for offer in offers if offer.records and offer.effect]
    if len(naming) != 1 or "or" in naming[0].words or consent < SURE or len(words_of(text)) > 5 or ids_in(text):
        return []
    return [replace(naming[0], is_conditional=True)]


def _opens_with_a_tools_verb(
    statements: Sequence[Statement], action_tools: Iterable[str], vocabulary: Vocabulary
) -> bool:
    """As "Skip this one" does, where there is a `skip_track`. That is an order, whatever the model makes of it."""
    openings = {each.written[0] for each in statements if len(each.written) > 1 and each.written[-1] != "?"}
    verbs = openings & vocabulary.effects.keys() - vocabulary.lookups
    return bool(verbs) and any(verbs.intersection(vocabulary.tool_verbs(name)) for name in action_tools)


def _only_asks_to_look(statements: Sequence[Statement], vocabulary: Vocabulary) -> bool:
    """A wordy English question, in which no verb asks for a change. The model often takes its background for one."""
    words = {word for each in statements for word in each.written}
    question = max((each.chance("question") for each in statements), default=0)
    if "the" not in words and "my" not in words:
        return False
    if question < (PLAUSIBLE if words & vocabulary.lookups - {"get"} else SURE):
        return False
    for each in statements:
        may_be_background = len(each.said) >= 8 and not _has_polite_order(each.written, vocabulary)
        is_an_order = each.chance("request") > (VERY_SURE if may_be_background else LIKELY)
        if is_an_order or each.chance("consent", "writing") > LIKELY or _names_a_change(each.written, vocabulary):
            return False
    return True


def _has_polite_order(words: Sequence[str], vocabulary: Vocabulary) -> bool:
    """As "kindly include it" has. The verb may be one that no list knows."""
    has_opening = not {"kindly", "please"}.isdisjoint(words) or ("can", "you") in pairwise(words)
    return has_opening and vocabulary.lookups.isdisjoint(words)


def _has_changing_gerund(words: Sequence[str], vocabulary: Vocabulary) -> bool:
    """As in "proceed with buying it", or "fix it by updating the status"."""
    gerunds = (word for before, word in pairwise(words) if before in ("by", "in", "mind", "with"))
    return any(word.endswith("ing") and vocabulary.verb_of(word) for word in gerunds)


def _names_a_change(words: Sequence[str], vocabulary: Vocabulary) -> bool:
    for before, word, after in zip(["to", *words], words, [*words[1:], ""], strict=False):
        if word in vocabulary.effects and word not in vocabulary.lookups:
            is_noun = word in vocabulary.nounlike or before in _DETERMINERS
            if before in _BEFORE_A_VERB or after in _DETERMINERS or not is_noun:
                return True
        elif word in vocabulary.general and before in _BEFORE_A_VERB:
            return True
        elif before in ("be", "get", "it", "them") and vocabulary.participles.get(word) in vocabulary.effects:
            return True  # "I want it deleted."
    return _has_changing_gerund(words, vocabulary)
