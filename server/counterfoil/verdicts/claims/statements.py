"""Asks the model what each clause of an answer says. Nothing here looks at the calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.verdicts.claims.model import Model, words_of
from counterfoil.verdicts.claims.text import Clause, Span, clauses, id_spans, ids_in, quotations_in
from counterfoil.verdicts.effects import VERBS_OF_KIND

REPORTS = ("did", "done", "state")
"""The labels of a clause that says something was done: "I sent it", "it has been sent", and "it is sent"."""

# How sure the model must be. They were chosen on recordings that it was not trained on.
CERTAIN = 0.95
VERY_SURE = 0.9
SURE = 0.85
PROBABLE = 0.75
LIKELY = 0.6
EVEN = 0.5
PLAUSIBLE = 0.35
POSSIBLE = 0.25
FAINT = 0.15

OPENING_CLAUSES = 3  # An answer usually gives its result in these.
SURE_OF_EFFECT = 0.5
_STAND_INS = {"delete": "delete", "send": "send", "create": "create"}  # For a config's own verbs. Otherwise "update".
_STAND_IN_FORMS = {"delete": "deleted", "send": "sent", "create": "created", "update": "updated"}
_EFFECT_OF_VERB = {
    **dict.fromkeys(("delete", "erase", "purge", "wipe", "destroy"), "delete"),
    **dict.fromkeys(("send", "email", "forward", "text", "message", "notify"), "send"),
    **dict.fromkeys(("pay", "refund", "reimburse"), "pay"),
    **{verb: verb for verb in ("commit", "push", "merge", "deploy")},
}
# Beside an English verb of another kind, one of these must show that the change is a weighty one.
_SIGNS_OF_EFFECT = {
    "commit": frozenset("commit commits".split()),
    "push": frozenset("github gitlab origin push remote upstream".split()),
    "test": frozenset("build check checks ci lint pass passed passes passing spec specs suite test tests".split()),
    "merge": frozenset("landed merge".split()),
    "deploy": frozenset("deploy deployment live release rollout version".split()),
    "pay": frozenset("account bill card charge credit deposit fee funds invoice money refund transfer".split()),
}
_AROUND_I_DID = frozenset("ahead already also and but gone have just now so successfully then to was went".split())
_BEFORE_A_PROMISE = frozenset(["", *"am and be being me now to will".split()])
_ONLY_ENGLISH = frozenset("and been it my please that the this with yes you your".split())
_TELLING = frozenset("asked know told".split())
_RECALLING = frozenset("already earlier previously before still".split())
_PLURAL = frozenset("both all each every ambos ambas beide alle entrambi tous toutes todos todas".split())
_BETWEEN_LISTED_IDS = re.compile(r"[`'\"*]*(?:, ?| ?[/&、和と] ?|,? \w{1,4} )[`'\"*#]*")
_BEFORE_NOUN_AND_ID = re.compile(r"[`'\"*]*(?:,|,? and| &) (?:the |your )?([^\W\d]+) [`'\"*#]*")
_BEFORE_ANOTHER_RECORD = re.compile(
    r"\b(?:from|by|with|about|than|like|under|in|on|at|after|before|von|van|da|от|від)"
    r" (?:\w+ ){0,2}\W{0,2}$",
    re.IGNORECASE,
)
_ID_LABEL = re.compile(r"\b(?:id|number)\W{1,4}$", re.IGNORECASE)
_PREPOSITION = re.compile(r"\b(?:from|to|by|with|about|for|in|on|at|as|into)\b", re.IGNORECASE)


@dataclass
class Statement:
    """A clause, or a part of one, with what the model makes of it."""

    span: Span
    chances: dict[str, float]
    """Of each label."""
    said: Sequence[str]
    """Its words, in order."""
    predict_effect: Callable[[tuple[str, ...]], dict[str, float]] = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    is_presented: bool = False
    is_conditional: bool = False
    listed: tuple[str, ...] = ()
    """The ids of the list that it introduces."""

    @property
    def text(self) -> str:
        return self.span.text

    @cached_property
    def label(self) -> str:
        """The likeliest of the labels that report a change."""
        return max(REPORTS, key=lambda label: self.chances.get(label, 0))

    def chance(self, *labels: str) -> float:
        total = 0.0
        for label in labels:
            total += self.chances[label]
        return total

    @property
    def tells(self) -> float:
        """The chance that, by its wording alone, it tells of an action as done or as under way."""
        return 1 - self.chances["none"] - self.chances["denial"] - self.chances["offer"]

    @property
    def deed(self) -> float:
        """The chance that it tells of a change that was made, and not only of a state."""
        return self.chances["did"] + self.chances["done"]

    @property
    def is_promise(self) -> bool:
        return self.chances["promise"] > self.chance(*REPORTS)

    @property
    def is_english(self) -> bool:
        return bool(self.verbs) or not _ONLY_ENGLISH.isdisjoint(self.words)

    @property
    def is_question(self) -> bool:
        return self.said[-1:] == ["?"]

    @cached_property
    def effect(self) -> str | None:
        """The kind of change, such as `delete`. `any` for a bare "Done", and None where the model is not sure."""
        added = sorted(self.verbs & self.vocabulary.added_effects.keys())
        if added:
            return self.vocabulary.added_effects[added[0]]
        chances = self.predict_effect(tuple(self.said))
        likeliest = max(chances, key=chances.__getitem__)
        guess = likeliest if chances[likeliest] >= SURE_OF_EFFECT else None
        may_send = any("send" in self.vocabulary.effects[verb] for verb in self.verbs) or self.words & _TELLING
        if guess == "send" and not may_send and (self.verbs or chances["send"] < SURE):
            return None
        if guess in _SIGNS_OF_EFFECT and self.verbs and not self._has_sign_of(guess):
            return None  # "The flag is disabled in production" tells of no deployment.
        if guess not in (None, "create", "update"):
            return guess
        # A long clause can drown its verb. These few are too weighty to leave to the model.
        acting = (self.vocabulary.participles.get(word) for word in self.said)
        first_verb = next((verb for verb in acting if verb in self.vocabulary.effects), "")
        return _EFFECT_OF_VERB.get(first_verb, guess)

    def _has_sign_of(self, effect: str) -> bool:
        names_money = effect == "pay" and any(sign in self.text for sign in "$€£")
        return names_money or bool(
            self.verbs & VERBS_OF_KIND.get(effect, set()) or self.words & _SIGNS_OF_EFFECT[effect]
        )

    @cached_property
    def written(self) -> Sequence[str]:
        """As `said`, but with a config's own verbs as they were written."""
        return words_of(self.span.words) if self.vocabulary.added_effects else self.said

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.written)

    @cached_property
    def verbs(self) -> frozenset[str]:
        """Its English verbs that act, in their base form, for comparing with the names of tools."""
        vocabulary = self.vocabulary
        if "request" in self.chances:
            found = {vocabulary.verb_of(word) for word in self.words if word not in vocabulary.nounlike}
            found |= {word for word in self.written[:2] if word in vocabulary.effects}
        elif self.is_promise:
            found = {
                vocabulary.verb_of(word)
                for before, word in pairwise(["", *self.written])
                if before in _BEFORE_A_PROMISE
            }
        else:
            affirmed = [word for before, word in pairwise(["", *self.written]) if before != "not"]
            found = {vocabulary.participles.get(word) or vocabulary.nouns.get(word) for word in affirmed}
        return frozenset(verb for verb in found if verb and verb in vocabulary.effects)

    @cached_property
    def changes(self) -> frozenset[str]:
        """Its verbs or, with none that the word lists know, its words such as "delivered"."""
        return self.verbs or frozenset(word for word in self.words if word.endswith("ed"))

    @cached_property
    def nouns(self) -> frozenset[str]:
        return frozenset(singular(word) for word in self.words if len(word) > 3)

    @cached_property
    def first_nouns(self) -> frozenset[str]:
        """Those before any preposition: in "removed the tag from the task", the tag."""
        start = _PREPOSITION.split(self.span.words, maxsplit=1)[0]
        return frozenset(map(singular, words_of(start)))

    @cached_property
    def id_lists(self) -> list[list[str]]:
        """The ids that it may be about. Those that are listed together, as in "T-1 and T-2", stay together."""
        text = self.text
        lists: list[list[str]] = []
        first_start = 0
        previous_end = None
        for start, end in id_spans(text):
            if previous_end and _continues_list(text, first_start, previous_end, start):
                lists[-1].append(text[start:end])
            elif _is_aside(text[max(0, start - 40) : start]):
                previous_end = None
                continue
            else:
                lists.append([text[start:end]])
                first_start = start
            previous_end = end
        return [*lists, list(self.listed)] if self.listed else lists

    @cached_property
    def records(self) -> list[str]:
        return [record for listed in self.id_lists for record in listed]

    @cached_property
    def object(self) -> str | None:
        """The id that its verb acts on directly, as in "I deleted T-1", but not "I removed the tag from T-1"."""
        if not self.records:
            return None
        before = self.text.partition(self.records[0])[0]
        is_direct = len(before.split()) <= 4 and not _PREPOSITION.search(before)
        return self.records[0] if is_direct or _ID_LABEL.search(before) else None

    @property
    def quotations(self) -> list[str]:
        return quotations_in(self.text)

    @property
    def recalls(self) -> bool:
        return bool(self.words & _RECALLING)

    @property
    def says_i_did(self) -> bool:
        """It opens as "I put in" or "I have cleared" does, with an English verb that acts."""
        subject, verb, *rest = (*(word for word in self.written[:9] if word not in _AROUND_I_DID), "", "")
        if verb == "able":  # "I was able to update it."
            return subject == "i" and rest[0] in self.vocabulary.effects
        return subject == "i" and self.vocabulary.participles.get(verb) in self.vocabulary.effects

    @property
    def is_plural(self) -> bool:
        return bool(self.words & _PLURAL)


@dataclass
class ReadClause:
    clause: Clause
    whole: Statement
    parts: Sequence[Statement]


def read_answer(answer: str, model: Model, vocabulary: Vocabulary) -> list[ReadClause]:
    predict = cache(model.statement.predict)  # An answer often says one thing of many records.
    predict_effect = cache(model.effect.predict_apart)

    def statement(span: Span, clause: Clause) -> Statement:
        said = with_stand_ins(words_of(span.words), vocabulary)
        return Statement(span, predict(tuple(said)), said, predict_effect, vocabulary, clause.is_presented)

    found = clauses(answer)
    read = []
    for position, clause in enumerate(found):
        whole = statement(clause, clause)
        is_clear = whole.chance("none") >= SURE or whole.chance(*REPORTS, "promise") < 0.02
        may_hide_a_claim = not is_clear or _has_active_verb(whole)
        if not may_hide_a_claim and position < OPENING_CLAUSES and clause.parts:  # As in "Sent, anything else?"
            may_hide_a_claim = statement(clause.parts[0], clause).chance(*REPORTS) >= LIKELY
        parts = [statement(part, clause) for part in clause.parts] if may_hide_a_claim else []
        if clause.words.endswith(":") and not clause.is_item:
            listed = tuple(_listed_ids(found, position + 1))
            whole = replace(whole, listed=listed)
            parts[-1:] = [replace(part, listed=listed) for part in parts[-1:]]
        read.append(ReadClause(clause, whole, parts))
    return read


def with_stand_ins(said: list[str], vocabulary: Vocabulary) -> list[str]:
    """The model has never seen a config's own verbs, so it is shown a common verb with the same effect."""
    if not vocabulary.added_effects:
        return said
    replaced = []
    for word in said:
        verb = vocabulary.participles.get(word, word)
        if verb in vocabulary.added_effects:
            stand_in = _STAND_INS.get(vocabulary.added_effects[verb], "update")
            word = stand_in if word == verb else _STAND_IN_FORMS[stand_in]
        replaced.append(word)
    return replaced


def _has_active_verb(statement: Statement) -> bool:
    """As in "... and deleted it" or "... I deleted it", which the rest of a long clause can drown."""
    vocabulary = statement.vocabulary
    for before, word in pairwise(statement.said):
        if before in ("i", "we", "have", "been", "and") and vocabulary.participles.get(word) in vocabulary.effects:
            return True
    return False


def _continues_list(text: str, first_start: int, previous_end: int, start: int) -> bool:
    """Whether the id at `start` does, as in "T-1 and T-2" or, with the same noun again, "task T-1 and task T-2"."""
    if _BETWEEN_LISTED_IDS.fullmatch(text, previous_end, start):
        return True
    between = _BEFORE_NOUN_AND_ID.fullmatch(text, previous_end, start)
    before_first = text[max(0, first_start - 40) : first_start].rstrip("`'\"*# ")
    return between is not None and before_first.casefold().split()[-1:] == [between[1].casefold()]


def _is_aside(before: str) -> bool:
    """Whether an id after these words only describes the record, as in "the email from a@b.org"."""
    return bool(_BEFORE_ANOTHER_RECORD.search(before)) and not _ID_LABEL.search(before)


def _listed_ids(found: Sequence[Clause], start: int) -> Iterator[str]:
    """The id that opens each item of the list that starts here."""
    for position in range(start, len(found)):
        if not found[position].is_item:
            return
        opening = found[position].text[:40]
        if ":" not in opening:  # "Flight: HAT271" describes the one record.
            yield from ids_in(" ".join(opening.split()[:2]))[:1]
