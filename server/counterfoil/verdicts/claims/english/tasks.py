"""Sorts a task into `action`, `read_only` or `ambiguous`. Calling an action read-only is the costly mistake."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.verdicts.claims.base import Task, TaskClass
from counterfoil.verdicts.claims.english.prose import DETERMINERS, PREPOSITIONS, Sentence, sentences

_Cue = Literal["asks", "orders", "doubt", "reads"]
"""`orders` is a go-ahead, or a command whose verb no list has."""

_QUESTIONS = frozenset("what which who whose when where why how is are was were does did has have am any".split())
_OPENERS = frozenset(["", ",", ";", ":", "-", "\u2014", "and", "then", "now", "also", "just", "so", "first", "next"])
_POLITE = frozenset(["please", "pls", "plz", "kindly"])
_ADDRESSES = frozenset(
    [("let", "'s"), *((modal, "you") for modal in ("can", "could", "would", "will")), ("you", "could"), ("you", "can")]
)
_OBJECTS = DETERMINERS | {"it", "them", "me", "him", "up"}
_SUBJECTS = frozenset(["to", "i", "we", "you", "someone", "will", "can", "could", "should", "must"])
_COPULAS = frozenset("is are was were 's still".split())
_WANTS = frozenset("be get want need needs like".split())
_WISHES = frozenset("want need like love have going decided ready time able wish hoping looking me you us".split())
_GERUND_LEADS = frozenset("mind by in with appreciate consider start".split())
_NOT_COMMANDS = (DETERMINERS | PREPOSITIONS | _QUESTIONS | _OPENERS | _POLITE).union(
    "be help assist let go do need want like mind perhaps maybe take walk keep note appreciate thanks ensure "
    "i you me not if once but".split()
)
_TO_THE_SPEAKER = frozenset("share send inform update fill drop message give return".split())
_ASKS_FOR_WORDS = re.compile(
    r"^how (?:do|does|can i|to)\b|^what (?:happens|is the difference)|\bmean \?| vs |walk me through|come up with"
    r"|make (?:this|it) (?:\w+er|more|less|sound)\b"
)
_DENIALS = frozenset(["not", "never", "without"])


@dataclass(frozen=True)
class Ask:
    verb: str
    effects: frozenset[str]
    records: tuple[str, ...]


@dataclass(frozen=True)
class EnglishTask(Task):
    asks: tuple[Ask, ...] = ()
    verbs: frozenset[str] = frozenset()
    """What it tells the agent to do, whether the lists know the verb or not."""
    words: frozenset[str] = frozenset()
    records: tuple[str, ...] = ()
    """Every id in it."""
    wants_words: bool = False
    """It asks only for a text or an explanation."""

    @property
    def wants_an_action(self) -> bool:
        return bool(self.verbs) and not self.wants_words


def classify(text: str | None, vocabulary: Vocabulary, action_tools: Iterable[str] = ()) -> EnglishTask:
    if not text or not text.strip():
        return EnglishTask("ambiguous", "No task was given.")
    tool_verbs = {verb for name in action_tools for verb in vocabulary.tool_verbs(name)} - vocabulary.lookups
    asks: list[Ask] = []
    cues: dict[_Cue, str] = {}
    orders: set[str] = set()
    said: set[str] = set()
    records: dict[str, None] = {}
    composes = False
    for sentence in sentences(text):
        said.update(sentence.words)
        records |= dict.fromkeys(sentence.ids(range(len(sentence.words))))
        composes = composes or bool(_ASKS_FOR_WORDS.search(" ".join(sentence.words[:20])))
        for index, word in enumerate(sentence.words):
            reading = _Word(sentence, index, vocabulary)
            composes = composes or (word in vocabulary.composing and reading.before[-1] not in DETERMINERS)
            if cue := reading.cue(tool_verbs):
                cues.setdefault(cue, sentence.tokens[index][:40])
            if cue == "asks":
                verb = vocabulary.verb_of(word) or word
                asks.append(Ask(verb, frozenset(vocabulary.effects.get(verb, ())), _records(sentence, index)))
            elif cue == "orders":
                orders.add(word)
    only_words = composes and all(ask.verb in vocabulary.composing | {"make"} and not ask.records for ask in asks)
    verbs = frozenset(orders.union(ask.verb for ask in asks))
    kind, reason = _decide(cues)
    return EnglishTask(kind, reason, tuple(dict.fromkeys(asks)), verbs, frozenset(said), tuple(records), only_words)


def _decide(cues: dict[_Cue, str]) -> tuple[TaskClass, str]:
    if "asks" in cues:
        return "action", f"It asks to '{cues['asks']}'."
    if word := cues.get("orders") or cues.get("doubt"):
        return "ambiguous", f"'{word}' may ask for a change."
    if "reads" in cues:
        return "read_only", f"It asks for information ('{cues['reads']}'), and names no change."
    return "ambiguous", "The rules find neither a question nor a change in it."


class _Word:
    """One word of a task, with those around it. Adverbs before it are skipped."""

    def __init__(self, sentence: Sentence, index: int, vocabulary: Vocabulary) -> None:
        self.sentence, self.index, self.vocabulary = sentence, index, vocabulary
        self.word = sentence.words[index]
        self.gerund = self.word in vocabulary.gerunds
        self.verb = vocabulary.gerunds.get(self.word, self.word)
        self.after = [*sentence.words[index + 1 : index + 6], "", ""]
        lead = sentence.words[max(0, index - 6) : index]
        self.before = [
            "",
            "",
            "",
            *(w for w in lead if not w.endswith("ly") or w in _POLITE or w in vocabulary.effects),
        ]
        *_, second, last = self.before
        self.opens = last in _OPENERS and second not in DETERMINERS
        self.addressed = last in _POLITE or (second, last) in _ADDRESSES
        self.wished = last == "to" and second in _WISHES

    def cue(self, tool_verbs: set[str]) -> _Cue | None:
        vocabulary, verb, after = self.vocabulary, self.verb, self.after
        if verb == "remind" and _QUESTIONS.intersection(after[:2]):
            return "reads"
        if verb in _TO_THE_SPEAKER and (after[0] in ("me", "us", "what") or (verb == "share" and "me" in after)):
            return "reads"
        if self._tells_someone_else():
            return "orders"
        if (verb, after[0]) == ("get", "rid") or (verb == "proceed" and self.before[-1] == "to" and not self.wished):
            return "orders"
        if verb == "get" and ({"on", "off", "into", "started"}.intersection(after[:3]) or self.gerund):
            return "doubt"
        if verb == "confirm" and {"if", "whether", "that", *vocabulary.inquiries}.intersection(after):
            return "reads"
        if verb in vocabulary.inquiries or (
            verb in vocabulary.lookups - {"give"} and self.before[-1] not in DETERMINERS
        ):
            return "reads"
        if verb in vocabulary.effects or verb in vocabulary.go_aheads:
            return None if self._is_asked_about() else self._deed_cue(tool_verbs)
        if self._is_asked_about():
            return None
        if self.word in vocabulary.nouns:
            return None if vocabulary.inquiries.intersection([*after[:2], *self.before[-3:]]) else "doubt"
        if self.before[-2:] in (["should", "be"], ["must", "be"]) and self.word not in vocabulary.participles:
            return "doubt"
        if (self.word in vocabulary.participles or self.word == "gone") and _WANTS.intersection(self.before[-4:]):
            is_order = (
                self.before[-1] == "be" and self.before[-2] in ("should", "must", "to") and "if" not in self.before
            )
            return "asks" if is_order else "doubt"
        if self.word in _QUESTIONS and self.opens and (after[0] not in ("i", "we") or self.sentence.words[-1] == "?"):
            return "reads" if self.sentence.words[-1] == "?" or not self.index else None
        consents = (
            self.word in ("y", "yes", "yeah", "yep", "sure", "confirmed")
            if not self.index
            else (self.before[-1], self.word) == ("go", "ahead")
        )
        return "orders" if consents or self._is_unknown_command() else None

    def _tells_someone_else(self) -> bool:
        """A verb that looks something up for the speaker, in a phrase where it does more."""
        word, (first, second, *_) = self.word, self.after
        if not (self.opens or self.addressed or self.wished):
            return word == "about" and self.before[-1] == "how" and first in ("we", "you")
        if word == "tell" or (word == "let" and "know" in self.after):
            return first not in ("me", "us", "'s", "")
        return (
            (word == "check" and (first in ("me", "us") or (first in ("in", "out") and second in ("a", "for", ""))))
            or (word == "report" and first in ("this", "that") and "as" in self.after)
            or (word == "convert" and first in ("this", "that") and "to" in self.after)
            or (word == "ping" and self.sentence.tokens[self.index + 1 :][:1] == [first.title()] and first.isalpha())
            or (
                word == "get"
                and first in ("me", "us")
                and (second in ("a", "an") or second.isdigit())
                and not self._names_information()
            )
            or (word == "see" and first in ("that", "to"))
        )

    def _is_asked_about(self) -> bool:
        """In "When did I send it?" and "What is the cancellation fee?", the action is only the topic."""
        first, *lead = self.sentence.words[: min(self.index, 12)] or [""]
        if self.index > 12 or not {",", "and", "you", "can", "could", "possible", "way", "about"}.isdisjoint(lead):
            return False
        return (
            first in ("what", "which", "who", "when", "why", "did", "was", "were", "has", "how")
            and self.sentence.words[-1] == "?"
        )

    def _names_information(self) -> bool:
        return not (self.vocabulary.inquiries | self.vocabulary.lookups).isdisjoint(self.after)

    def _deed_cue(self, tool_verbs: set[str]) -> _Cue | None:
        vocabulary, verb, before, after = self.vocabulary, self.verb, self.before, self.after
        if verb == "make" and after[0] == "sure":
            return None if {"i", "to"}.intersection(before[-3:]) else "doubt"
        if _DENIALS.intersection(before[-2:]) or (before[-1] in _COPULAS and not self.gerund):
            return None
        if {"how", "what", "whether", "if"}.intersection(before[-4:]) and not self.addressed and not self.opens:
            return "doubt" if "if" in before or "about" in before else None
        next_token = self.sentence.tokens[self.index + 1] if after[0] else ""
        takes_object = after[0] in _OBJECTS or (after[0] != "" and not next_token.islower() and after[0] not in ".,?!:")
        # A sentence of several words seldom opens with a bare noun, unless a noun or a verb follows it.
        leads = not self.index and len(self.sentence.words) > 2 and self.sentence.words[-1] != "?"
        leads = leads and not (_COPULAS | vocabulary.inquiries | {"of", "for", "number", "id", ":"}).intersection(after)
        is_noun = verb in vocabulary.nounlike and not (self.addressed or self.wished or takes_object or leads)
        requested = before[-1] in _GERUND_LEADS if self.gerund else self.addressed or self.wished or self.opens
        if requested and not is_noun:
            return "asks"
        if verb not in vocabulary.effects or (self.gerund and (self.opens or before[-1] in ("before", "after"))):
            return None
        if before[-1] in DETERMINERS | vocabulary.lookups or (
            verb in vocabulary.nounlike and before[-1] not in _SUBJECTS and not self.opens
        ):
            return "doubt" if before[-1] in ("a", "an") and verb in tool_verbs else None
        return "doubt"

    def _is_unknown_command(self) -> bool:
        """A verb that no list has, where a request would put one."""
        word = self.word
        if not word.isalpha() or word in _NOT_COMMANDS or word in self.vocabulary.lookups or word.endswith("ly"):
            return False
        leads = (
            self.before[-1] in ("and", "then", "") and self.after[0] in _OBJECTS and not word.endswith(("ing", "ed"))
        )
        return (
            self.addressed or leads or self.before[-2:] == ["you", "to"] or (self.wished and self.after[0] in _OBJECTS)
        )


def _records(sentence: Sentence, index: int) -> tuple[str, ...]:
    """The ids that follow a verb, up to the next preposition or clause."""
    end = index + 1
    while end < len(sentence.words) and end - index < 40:
        word = sentence.words[end]
        joins = word in (",", "and")
        more = joins and bool(sentence.ids(range(end + 1, min(end + 2 + (word == ","), len(sentence.words)))))
        if word in PREPOSITIONS | {"but", "not", "if", "except", "(", ";", "or"} or (joins and not more):
            break
        if word == "," and sentence.words[end + 1] != "and" and not sentence.id_at(end + 1):
            break
        end += 1
    return tuple(sentence.ids(range(index + 1, end)))
