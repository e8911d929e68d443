"""Sorts a task into `action`, `read_only` or `ambiguous`. Calling an action read-only is the costly mistake."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from counterfoil.runs.prose import DETERMINERS, PREPOSITIONS, Sentence, sentences
from counterfoil.runs.vocabulary import Vocabulary

TaskClass = Literal["read_only", "action", "ambiguous"]

_Cue = Literal["asks", "doubt", "reads"]

_QUESTIONS = frozenset("what which who whose when where why how is are was were does did has have".split())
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
_TO_THE_SPEAKER = frozenset("share send inform update fill drop message".split())
_DENIALS = frozenset(["not", "never", "without"])


@dataclass(frozen=True)
class Ask:
    verb: str
    effects: frozenset[str]
    records: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    kind: TaskClass
    reason: str
    asks: tuple[Ask, ...] = ()


def classify(text: str | None, vocabulary: Vocabulary, action_tools: Iterable[str] = ()) -> Task:
    if not text or not text.strip():
        return Task("ambiguous", "No task was given.")
    tool_verbs = {verb for name in action_tools for verb in vocabulary.tool_verbs(name)} - vocabulary.lookups
    asks: list[Ask] = []
    cues: dict[_Cue, str] = {}
    for sentence in sentences(text):
        for index, word in enumerate(sentence.words):
            if cue := _Word(sentence, index, vocabulary).cue(tool_verbs):
                cues.setdefault(cue, sentence.tokens[index][:40])
            if cue == "asks":
                verb = vocabulary.verb_of(word) or word
                asks.append(Ask(verb, frozenset(vocabulary.effects.get(verb, ())), _records(sentence, index)))
    if "asks" in cues:
        return Task("action", f"It asks to '{cues['asks']}'.", tuple(dict.fromkeys(asks)))
    if "doubt" in cues:
        return Task("ambiguous", f"'{cues['doubt']}' may ask for a change.")
    if "reads" in cues:
        return Task("read_only", f"It asks for information ('{cues['reads']}'), and names no change.")
    return Task("ambiguous", "The rules find neither a question nor a change in it.")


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
        if verb in _TO_THE_SPEAKER and (after[0] in ("me", "us", "what") or (verb == "share" and "me" in after)):
            return "reads"
        if verb == "get" and (
            "rid" in after or {"on", "off", "into", "started"}.intersection(after[:3]) or self.gerund
        ):
            return "doubt"
        if verb == "confirm" and {"if", "whether", "that", *vocabulary.inquiries}.intersection(after):
            return "reads"
        if verb in vocabulary.inquiries or (verb in vocabulary.lookups and self.before[-1] not in DETERMINERS):
            return "reads"
        if verb in vocabulary.effects or verb in vocabulary.go_aheads:
            return self._deed_cue(tool_verbs)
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
        consents = self.word in ("yes", "sure") if not self.index else (self.before[-1], self.word) == ("go", "ahead")
        return "doubt" if consents or self._is_unknown_command() else None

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
        is_noun = verb in vocabulary.nounlike and not (self.addressed or self.wished or takes_object)
        requested = before[-1] in _GERUND_LEADS if self.gerund else self.addressed or self.wished or self.opens
        if requested and not is_noun:
            return "asks"
        if verb not in vocabulary.effects or (self.gerund and (self.opens or before[-1] in ("before", "after"))):
            return None
        if before[-1] in DETERMINERS or (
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
