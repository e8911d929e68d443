"""Finds where an answer says that something was done.

Each past participle is read by the few words around it, so the work grows with the answer's length and no faster.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise

from counterfoil.runs.prose import DETERMINERS, PREPOSITIONS, Sentence, sentences
from counterfoil.runs.vocabulary import Vocabulary, singular

_REACH = 40  # words on either side of a verb


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HAVE, _BE = _set("has have 's"), _set("is are was were 's got am")
_UNREAL = _set("not never be being to will would can could may might must should shall had get gets")
_EMPHASIS = _set("successfully now just")
_ADVERBS = _EMPHASIS | _set("all already also both each then thus therefore indeed hereby since yet still been")
_VERB_PHRASE = _HAVE | _BE | _UNREAL | _ADVERBS
_SPEAKER = _set("i we")
_FINITE = _HAVE | _BE | _UNREAL | _set("do does did you it they he she need needs want wants like remain remains stay")
_BREAKS = _set(", ; : ( ) | - \u2014 . ! ? but however so while whereas")
_STARTS = _BREAKS - {"("}
_ENDS = _BREAKS - {")"} | {"and"}
_DENIALS = _set("no none nothing neither nor not never zero 0 unable")
_CONDITIONS = _set(
    "if once when whenever until unless whether before assuming suppose ensure sure verify check see how why what "
    "where say says said mentioned stated claim claims claimed believe seems appears looks shows show "
    "indicates according"
)
_ASIDES = _set("since because as although though after given")
_RELATIVES = _set("that which who")
_SUCCESS = _set("successful succeeded complete")
_ID_LABELS = _set("id ids number named called")
_MONTH = re.compile(r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|[a-z]{3,6}day|(?:19|20)[0-9]{2}\b.*")
_LOOSE_SPACE = re.compile(r" (?=[,.:;)]|n't|'[a-z]{1,2}\b)|(?<=\() ")
_ALL_DONE = re.compile(
    r"(?:(?:ok|okay|sure|alright|great|and) )*(?:consider it )?"
    r"(?:(?:it|that|this|everything|you|we|i) (?:is|'s|are|am|have|has been|'s been) )?"
    r"(?:now )?(?:all )?(?:done|all set|finished|complete|completed|sorted|handled|success|taken care of(?: it| that)?)"
    r"(?: now| successfully| for you)?"
)


class Force(IntEnum):
    """How surely a sentence reports the speaker's own deed, and not a state that it found."""

    LABEL = 0  # Status: cancelled
    STATE = 1  # It is cancelled. It was cancelled.
    PERFECT = 2  # It has been cancelled.
    DEED = 3  # I cancelled it. Cancelled successfully.


@dataclass(frozen=True)
class Claim:
    verb: str | None
    """None for a bare "Done"."""
    force: Force
    effects: frozenset[str] = frozenset()
    records: tuple[str, ...] = ()
    """The ids that it is said of."""
    nearby: tuple[str, ...] = ()
    """Other ids in the clause."""
    listed: tuple[str, ...] = ()
    """The ids of a list that it introduces."""
    nouns: frozenset[str] = frozenset()
    own: bool = False
    """In the first person."""
    present: bool = False
    """It is booked, as against it was or has been."""
    text: str = field(default="", compare=False)


def find_claims(answer: str, vocabulary: Vocabulary) -> list[Claim]:
    claims: list[Claim] = []
    read: dict[tuple[object, ...], list[Claim]] = {}  # a model that loops says one thing many times
    lists: dict[int, list[str]] = {}
    open_list: list[str] | None = None
    for sentence in sentences(answer):
        if not sentence.is_item:
            open_list = None
        elif open_list is not None:
            open_list += sentence.ids(range(min(5, len(sentence.words))))[:1]
        if (key := (sentence.is_item, *sentence.tokens)) not in read:
            read[key] = list(dict.fromkeys(_Reader(sentence, vocabulary).claims()))
        found = read[key]
        claims += found
        if found and sentence.words[-1] == ":" and not found[-1].records:
            open_list = lists[len(claims) - 1] = []
    return list(dict.fromkeys(replace(c, listed=tuple(lists[i])) if i in lists else c for i, c in enumerate(claims)))


class _Reader:
    def __init__(self, sentence: Sentence, vocabulary: Vocabulary) -> None:
        self.sentence, self.words, self.vocabulary = sentence, sentence.words, vocabulary

    def claims(self) -> Iterator[Claim]:
        yield from self._bare_completions()
        last: tuple[Claim, int] | None = None
        for index, word in enumerate(self.words):
            if verb := self.vocabulary.participles.get(word) or self._unusual_verb(index):
                if claim := self._claim(index, verb, last[0] if last and index - last[1] < _REACH else None):
                    last = claim, index
                    yield claim
                elif self._word(index - 1) in _FINITE:
                    last = None

    def _word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def _bare_completions(self) -> Iterator[Claim]:
        start = 0
        for index, word in enumerate([*self.words, "."]):
            if word in _BREAKS:
                clause = " ".join(self.words[start:index]) if index - start < 10 else ""
                labelled = self._word(start - 1) in (":", "|", "(")
                if word != "?" and not labelled and not self._is_conditional() and _ALL_DONE.fullmatch(clause):
                    yield Claim(None, Force.DEED, text=self._text(start, index))
                start = index + 1

    def _unusual_verb(self, index: int) -> str | None:
        """A deed that is reported without a participle."""
        word, before = self.words[index], " ".join(self.words[max(0, index - 3) : index])
        if word == "gone" and self._word(index + 1) not in PREPOSITIONS | {"ahead"}:
            return "delete"
        if word in ("exists", "exist") and before.endswith("no longer"):
            return "delete"
        if word in _SUCCESS or (word == "through" and before.endswith(("went", "gone"))):
            return "complete"
        if word in self.vocabulary.effects and before.endswith(("was able to", "were able to", "managed to", "i did")):
            return word
        return None

    def _claim(self, index: int, verb: str, earlier: Claim | None) -> Claim | None:
        if self._word(index - 1) in self.vocabulary.participles and self.words[index] != "complete":
            return None  # the object of that one: "I removed archived files"
        start, chain = self._auxiliaries(index)
        subject = self._subject(start)
        said = [self.words[i] for i in subject]
        rest = self._rest(index)
        after = [self.words[i] for i in rest]
        if _UNREAL.intersection(chain) or self._word(rest.stop) == "?" or self._is_unreal(subject, said):
            return None

        own = self._word(start - 1) in _SPEAKER and not _BE.intersection(chain)
        joined = self._word(start - 1) == "and" or (self._word(start - 1) == "," and bool(earlier and earlier.own))
        inherits = earlier if joined and not (_HAVE | _BE).intersection(chain) else None
        force: Force | None
        if inherits:
            force, own = inherits.force, inherits.own
            if own and not self._starts_an_object(index + 1):
                return None  # "I removed the old and archived files"
        else:
            force = Force.DEED if own else self._force(index, start, chain, said, after)
        if force is None or self._is_old_news(start, force, own, chain, said, after):
            return None

        active = own or not said
        if active and after[:1] and after[0] in _DENIALS:
            return None
        phrase = self._direct(rest, index) if active else self._direct(subject, None)
        claim = self._about(verb, force, own, phrase, [*subject, *rest], after)
        if claim and inherits and not active:
            claim = replace(claim, records=inherits.records, nouns=inherits.nouns)
        return claim and replace(
            claim, present=bool({"is", "are"}.intersection(chain)), text=self._text(subject.start, rest.stop)
        )

    def _auxiliaries(self, index: int) -> tuple[int, list[str]]:
        """Where the verb phrase starts, and its words before the verb."""
        start = index
        chain: list[str] = []
        while index - start < 10 and start:
            word = self.words[start - 1]
            idiom = " ".join(self.words[max(0, start - 3) : start])
            if idiom in ("was able to", "were able to", "went ahead and", "gone ahead and"):
                start -= 3
            elif idiom.endswith("managed to"):
                start -= 2
            elif idiom.endswith("no longer") and self.words[index].startswith("exist"):
                start, chain = start - 2, ["is"]
            elif word in ("did", "went") or (word == "gone" and self.words[index] == "through"):
                start, chain = start - 1, [*chain, "successfully"]
            elif word in _VERB_PHRASE or (word.endswith("ly") and word not in self.vocabulary.effects):
                start, chain = start - 1, [*chain, word]
            else:
                break
        return start, chain

    def _subject(self, end: int) -> range:
        """Back to the start of the clause, across brackets and the commas of a list of ids."""
        start, depth = end, 0
        while start and end - start < _REACH:
            word = self.words[start - 1]
            depth += (word == ")") - (word == "(")
            in_list = word == "," and start > 1 and self._joins_ids(start - 1)
            new_clause = word == "and" and start < end and not self._joins_ids(start - 1) and self._has_verb(start - 1)
            if depth < 0 or (not depth and ((word in _STARTS and not in_list) or new_clause)):
                break
            start -= 1
        return range(start, end)

    def _has_verb(self, end: int, reach: int = 12) -> bool:
        before = self.words[max(0, end - reach) : end]
        return any(word in _FINITE or word in _SPEAKER or word in self.vocabulary.participles for word in before)

    def _joins_ids(self, index: int) -> bool:
        """Whether a comma or an "and" stands inside a list of ids, and not between two clauses."""
        left = index - 1 - (self._word(index - 1) == ",")
        right = index + 1 + (self._word(index + 1) == "and")
        if left < 0 or right >= len(self.words) or not (self.sentence.id_at(left) and self.sentence.id_at(right)):
            return False
        first, last = left, right
        while first > 0 and left - first < _REACH and self._in_id_list(first - 1):
            first -= 1
        while last + 1 < len(self.words) and last - right < _REACH and self._in_id_list(last + 1):
            last += 1
        # In "I deleted T-1 and T-2 is open", the list has a verb on both sides.
        lead = [self._word(first - back) for back in (1, 2, 3)]
        return not (self._word(last + 1) in _FINITE - {"to"} and any(w in self.vocabulary.participles for w in lead))

    def _in_id_list(self, index: int) -> bool:
        return self.words[index] in (",", "and") or bool(self.sentence.id_at(index))

    def _rest(self, index: int) -> range:
        """The clause after the verb."""
        end, depth = index + 1 + (self._word(index + 1) == ":"), 0
        while end < len(self.words) and end - index < _REACH:
            word = self.words[end]
            depth += (word == "(") - (word == ")")
            if depth < 0 or word in (".", "!", "?"):
                break
            in_list = word in (",", "and") and self._joins_ids(end)
            another_object = word == "and" and self._word(end + 1) in DETERMINERS and not self._has_verb(end + 6, 5)
            if not depth and word in _ENDS and not in_list and not another_object:
                break
            end += 1
        return range(index + 1, end)

    def _is_conditional(self) -> bool:
        return self.words[0] in ("if", "once", "when", "after", "unless", "should")

    def _is_unreal(self, subject: range, said: list[str]) -> bool:
        """Denied, supposed, doubted, someone else's word, or part of a description of something."""
        if said[-1:] and said[-1] in _SPEAKER:
            return bool(
                _CONDITIONS.intersection(said[-3:])
                or ("not" in said and _RELATIVES.intersection(said[-2:]))
                or said[-2:-1] == ["think"]
            )
        if (len(said) > 1 and said[-1] in _RELATIVES) or said == ["which"]:
            return True
        nouns = {word for before, word in zip(["", *said], said, strict=False) if before in DETERMINERS - {"that"}}
        return bool(_DENIALS.intersection(said) or _CONDITIONS.intersection(said) - nouns)

    def _force(self, index: int, start: int, chain: list[str], said: list[str], after: list[str]) -> Force | None:
        """For a sentence that is not in the first person."""
        emphatic = bool(_EMPHASIS.intersection(chain)) or "successfully" in after or after[:1] == ["now"]
        if "been" in chain:
            return (Force.DEED if emphatic else Force.PERFECT) if _HAVE.intersection(chain) else None
        if _BE.intersection(chain):
            if self._is_conditional() or (after[:1] == ["up"] and not emphatic):
                return None
            if {"is", "are"}.intersection(chain) and {"after", "when", "once", "if", "every"}.intersection(after[:2]):
                return None  # a rule, not a report
            return Force.DEED if emphatic else Force.PERFECT if self.words[-1] == "!" else Force.STATE
        if _HAVE.intersection(chain):
            return Force.DEED if emphatic and "you" not in said else None
        if _FINITE.intersection(said) or _FINITE.intersection(after) - {"to", "it", "you"} or len(said) > 6:
            return None
        if emphatic and ("successfully" in [*chain, *after] or not said):
            return Force.DEED
        if self._word(index + 1) == ":":
            heading = self._word(index + 2) == "" or (index + 2 < len(self.words) and self.sentence.id_at(index + 2))
            return Force.STATE if heading and not said else None
        if not said and after and self._word(start - 1) not in (":", "|"):
            return (
                Force.DEED if self._starts_an_object(index + 1) and self._word(index + len(after) + 1) != ":" else None
            )
        if self._word(start - len(said) - 1) in (":", "|", "(", "-") or self.sentence.is_item:
            return None if after else Force.LABEL
        if not said:
            return Force.PERFECT if start == 0 or self.words[0] in ("done", "ok", "okay", "sure", "yes") else None
        if said[-1] in DETERMINERS | PREPOSITIONS | {"and", "or"} or said[0] in PREPOSITIONS:
            return None
        return Force.STATE if not after or after[0] in ("to", "from", "as") else None

    def _starts_an_object(self, index: int) -> bool:
        if index >= len(self.words):
            return False
        word = self.words[index]
        if word in DETERMINERS or word in ("it", "them", "you", "him", "up") or not word.isalpha():
            return word not in _BREAKS
        named = self.sentence.tokens[index][0].isupper() and self._word(index + 1) != ":"
        return named or bool(self.sentence.ids(range(index, min(index + 2, len(self.words)))))

    def _is_old_news(
        self, start: int, force: Force, own: bool, chain: list[str], said: list[str], after: list[str]
    ) -> bool:
        """A report of how things already stood."""
        # "the last task" and "an earlier draft" name the thing, not the time.
        when = [word for before, word in zip(["", *after], after, strict=False) if before not in DETERMINERS]
        markers = self.vocabulary.past.intersection([*chain, *when, *said[:1], self.words[0]])
        if own:
            return bool(markers & {"ago", "last", "yesterday"}) and "have" not in chain
        if force is Force.DEED:
            return bool(markers) and not {"now", "just"}.intersection(chain)
        pairs = list(pairwise(after))
        dated = force <= Force.STATE and any(a in ("on", "in") and _MONTH.fullmatch(b) for a, b in pairs[:3])
        by_another = any(a == "by" and b not in ("me", "us") and b.isalpha() for a, b in pairs[:3])
        opening = said if "," in self.words[: min(start, _REACH)] or start > _REACH else [self.words[0], *said]
        aside = bool(_ASIDES.intersection(opening) and said[:2] != ["as", "requested"])
        return bool(markers) or dated or by_another or aside

    def _direct(self, span: range, verb_at: int | None) -> list[int]:
        """The noun phrase itself, without what is said about it: "T-1" in "T-1, a copy of T-2"."""
        indices = list(span)
        if verb_at is None:  # past a lead-in such as "I can confirm that"
            leads = [n for n, i in enumerate(indices[:-1]) if self.words[i] in ("that", "confirm") and n]
            indices = indices[leads[-1] + 1 :] if leads else indices
        phrase: list[int] = []
        bracketed = False
        for index in indices:
            word = self.words[index]
            bracketed = word == "(" or (bracketed and word != ")")
            labelled = bool(_ID_LABELS.intersection(self.words[index + 1 : index + 3]))
            if bracketed and not (self._word(index - 1) == "(" and self._word(index + 1) == ")"):
                continue
            if word in PREPOSITIONS and phrase and not (word == "with" and labelled):
                if word == "of" and not self.sentence.ids(range(phrase[0], index)):
                    continue  # "the deletion of T-1", "both of T-1 and T-2"
                break
            if word in PREPOSITIONS and verb_at is not None and not phrase:
                break
            phrase.append(index)
        return phrase

    def _about(
        self, verb: str, force: Force, own: bool, phrase: list[int], clause: list[int], after: list[str]
    ) -> Claim | None:
        vocabulary = self.vocabulary
        nouns = [self.words[index] for index in phrase if self.words[index].isalpha()]
        if vocabulary.replies.intersection(nouns[-1:]) or {"below", "above"}.intersection(after[-1:]):
            return None
        records = [found for index in phrase if (found := self.sentence.id_at(index))]
        effects = set(vocabulary.effects.get(verb, ()))
        named: str | None = verb
        if verb in vocabulary.completions:
            said_of = [noun for noun in nouns if noun not in vocabulary.participles and noun != "following"]
            deed = next(filter(None, map(vocabulary.verb_of, said_of)), None)
            if deed and deed != "request":  # "the deletion is complete"
                named, effects = deed, set(vocabulary.effects[deed])
            elif verb == "confirm" or (own and verb == "make" and not records):
                return None
            elif not records and "following" not in nouns:  # that one only introduces the claims below it
                return Claim(None, force)
        if verb in ("remove", "clear", "drop") and "from" in after:
            effects.add("update")
        if verb == "mark" and (state := next(filter(None, map(vocabulary.verb_of, after[-1:])), None)):
            effects.update(vocabulary.effects[state])
        if vocabulary.approvals.intersection(after) or ("request" in nouns and "delete" not in effects):
            effects.add("request")
        nearby = [found for index in clause if (found := self.sentence.id_at(index)) and found not in records]
        return Claim(
            named, force, frozenset(effects), tuple(records), tuple(nearby), (), frozenset(map(singular, nouns)), own
        )

    def _text(self, start: int, end: int) -> str:
        return _LOOSE_SPACE.sub("", " ".join(self.sentence.tokens[start:end]))[:200]
