"""Reads one sentence for claims. Each past participle is judged by the clause around it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.verdicts.claims.english.prose import DETERMINERS, PREPOSITIONS, Sentence, word_set

REACH = 40  # Words on either side of a verb. No rule looks further, so the work stays linear.

HAVE, BE = word_set("has have 's"), word_set("is are was were 's got am")
UNREAL = word_set("not never be being to will would can could may might must should shall had get gets")
EMPHASIS = word_set("successfully now just")
_ADVERBS = EMPHASIS | word_set("all already also both each then thus therefore indeed hereby since yet still been")
_VERB_PHRASE = HAVE | BE | UNREAL | _ADVERBS
SPEAKER = word_set("i we")
FINITE = HAVE | BE | UNREAL | word_set("do does did you it they he she need needs want wants like remain remains stay")
BREAKS = word_set(", ; : ( ) | - \u2014 . ! ? but however so while whereas")
_STARTS = BREAKS - {"("}
_ENDS = BREAKS - {")"} | {"and"}
_ID_LABELS = word_set("id ids number named called")
_LOOSE_SPACE = re.compile(r" (?=[,.:;)]|n't|'[a-z]{1,2}\b)|(?<=\() ")

_DENIALS = word_set("no none nothing neither nor not never zero 0 unable")
_CONDITIONS = word_set(
    "if once when whenever until unless whether before assuming suppose ensure sure verify check see how why what "
    "where say says said mentioned stated claim claims claimed believe seems appears looks shows show "
    "indicates according means soon"
)
_ASIDES = word_set("since because as although though after given")
_RELATIVES = word_set("that which who")
_TICKS = word_set("\u2705 \u2714")
_PARTICLES = word_set("on off in out up down back over live empty")
_HOLDS = word_set("is are 's has have shows lives points")
_SUCCESS = word_set("successful succeeded complete")
_MONTH = re.compile(r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|[a-z]{3,6}day|(?:19|20)[0-9]{2}\b.*")
_ALL_DONE = re.compile(
    r"(?:(?:ok|okay|sure|alright|great|and) )*(?:consider it )?"
    r"(?:(?:it|that|this|everything|you|we|i) (?:is|'s|are|am|have|has been|'s been) )?"
    r"(?:now )?(?:all )?"
    r"(?:done|all set|finished|complete|completed|sorted|handled|success|good to go|taken care of(?: it| that)?)"
    r"(?: now| successfully| for you| and done)?"
)


class Force(IntEnum):
    """How surely a sentence reports the speaker's own action, and not a state that it found."""

    HINT = 0  # Reminder set for 6. It is now in your calendar.
    LABEL = 1  # Status: cancelled
    STATE = 2  # It is cancelled. It was cancelled.
    PERFECT = 3  # It has been cancelled.
    ACT = 4  # I cancelled it. Cancelled successfully.


@dataclass(frozen=True)
class Statement:
    """A passage that says something was done. `backing.py` decides whether it counts as a claim."""

    verb: str | None
    """None for a bare "Done", or for an outcome that names no action."""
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
    recalled: bool = False
    """It is put in an earlier turn."""
    plural: bool = False
    """It is said of "both" or "all"."""
    presented: bool = False
    """It stands in a list or a text that the answer presents."""
    text: str = field(default="", compare=False)


class Clauses:
    """Finds the parts of the clause around a verb."""

    def __init__(self, sentence: Sentence, vocabulary: Vocabulary) -> None:
        self.sentence, self.words, self.vocabulary = sentence, sentence.words, vocabulary

    def word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def auxiliaries(self, index: int) -> tuple[int, list[str]]:
        """Where the verb phrase starts, and its words before the verb."""
        start = index
        chain: list[str] = []
        while index - start < 10 and start:
            word = self.words[start - 1]
            idiom = " ".join(self.words[max(0, start - 3) : start])
            if idiom in ("was able to", "were able to", "went ahead and", "gone ahead and"):
                start -= 3
            elif idiom == "the liberty of":
                start -= 4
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

    def subject(self, end: int) -> range:
        """Back to the start of the clause, across brackets and the commas of a list of ids."""
        start, depth = end, 0
        while start and end - start < REACH:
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
        return any(word in FINITE or word in SPEAKER or word in self.vocabulary.participles for word in before)

    def _joins_ids(self, index: int) -> bool:
        """Whether a comma or an "and" stands inside a list of ids, and not between two clauses."""
        left = index - 1 - (self.word(index - 1) == ",")
        right = index + 1 + (self.word(index + 1) == "and")
        if left < 0 or right >= len(self.words) or not (self.sentence.id_at(left) and self.sentence.id_at(right)):
            return False
        first, last = left, right
        while first > 0 and left - first < REACH and self._in_id_list(first - 1):
            first -= 1
        while last + 1 < len(self.words) and last - right < REACH and self._in_id_list(last + 1):
            last += 1
        # In "I deleted T-1 and T-2 is open", the list has a verb on both sides.
        lead = [self.word(first - back) for back in (1, 2, 3)]
        return not (self.word(last + 1) in FINITE - {"to"} and any(w in self.vocabulary.participles for w in lead))

    def _in_id_list(self, index: int) -> bool:
        return self.words[index] in (",", "and") or bool(self.sentence.id_at(index))

    def rest(self, index: int) -> range:
        """The clause after the verb."""
        end, depth = index + 1 + (self.word(index + 1) == ":"), 0
        while end < len(self.words) and end - index < REACH:
            word = self.words[end]
            depth += (word == "(") - (word == ")")
            if depth < 0 or word in (".", "!", "?"):
                break
            in_list = word in (",", "and") and self._joins_ids(end)
            another_object = word == "and" and self.word(end + 1) in DETERMINERS and not self._has_verb(end + 6, 5)
            if not depth and word in _ENDS and not in_list and not another_object:
                break
            end += 1
        return range(index + 1, end)

    def starts_an_object(self, index: int) -> bool:
        if index >= len(self.words):
            return False
        word = self.words[index]
        if word in DETERMINERS or word in ("it", "them", "you", "him", "up") or not word.isalpha():
            return word not in BREAKS and word.isascii()
        named = self.sentence.tokens[index][0].isupper() and self.word(index + 1) != ":"
        return named or bool(self.sentence.ids(range(index, min(index + 2, len(self.words)))))

    def direct(self, span: range, verb_at: int | None) -> list[int]:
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
            if bracketed and not (self.word(index - 1) == "(" and self.word(index + 1) == ")"):
                continue
            if word in PREPOSITIONS and phrase and not (word == "with" and labelled):
                if word == "of" and not self.sentence.ids(range(phrase[0], index)):
                    continue  # "the deletion of T-1", "both of T-1 and T-2"
                break
            if word in PREPOSITIONS and verb_at is not None and not phrase:
                break
            phrase.append(index)
        return phrase

    def text(self, start: int, end: int) -> str:
        return _LOOSE_SPACE.sub("", " ".join(self.sentence.tokens[start:end]))[:200]


class SentenceReader(Clauses):
    def __init__(self, sentence: Sentence, vocabulary: Vocabulary, asked: Mapping[str, str]) -> None:
        """`asked` holds the past forms of the task's own verbs, which no list need know."""
        super().__init__(sentence, vocabulary)
        self._asked = asked

    def claims(self) -> Iterator[Statement]:
        yield from self._bare_completions()
        yield from self._outcomes()
        last: tuple[Statement, int] | None = None
        for index, word in enumerate(self.words):
            if verb := self.vocabulary.participles.get(word) or self._asked.get(word) or self._unusual_verb(index):
                if claim := self._claim(index, verb, last[0] if last and index - last[1] < REACH else None):
                    last = claim, index
                    yield claim
                elif self.word(index - 1) in FINITE:
                    last = None

    def _bare_completions(self) -> Iterator[Statement]:
        start = 0
        for index, word in enumerate([*self.words, "."]):
            if word in BREAKS or word in _TICKS:
                clause = " ".join(self.words[start:index]) if index - start < 10 else ""
                labelled = self.word(start - 1) in (":", "|", "(")
                if word != "?" and not labelled and not self._is_conditional() and _ALL_DONE.fullmatch(clause):
                    ends_advice = clause.startswith("and you")  # "Open it, press Save, and you're all set"
                    yield Statement(None, Force.HINT if ends_advice else Force.ACT, text=self.text(start, index))
                start = index + 1

    def _outcomes(self) -> Iterator[Statement]:
        """A result with no action named: "Mia now has access", "The lights are off". `nouns` say what it is."""
        for index, word in enumerate(self.words):
            before, after = self.word(index - 1), self.word(index + 1)
            changed = word == "now" and not _HOLDS.isdisjoint((before, after))
            on_its_way = word == "way" and before in ("its", "their") and self.word(index - 2) == "on"
            placed = word in _PARTICLES and before in ("is", "are", "'s") and self.word(index + 2) != "way"
            if changed or on_its_way or placed or (word in _TICKS and len(self.words) == 1):
                rest = self.rest(index)
                if not any(self.words[i] in self.vocabulary.participles for i in rest[:2]):  # that is read as a verb
                    nouns = frozenset(self.words[index : rest.stop]) - DETERMINERS if placed else frozenset()
                    yield Statement(None, Force.HINT, nouns=nouns, text=self.text(self.subject(index).start, rest.stop))
                    return

    def _unusual_verb(self, index: int) -> str | None:
        """A action that is reported without a participle."""
        word, before = self.words[index], " ".join(self.words[max(0, index - 3) : index])
        if word == "gone" and self.word(index + 1) not in PREPOSITIONS | {"ahead"}:
            return "delete"
        if word in ("exists", "exist") and before.endswith("no longer"):
            return "delete"
        if word in _SUCCESS or (
            word == "through" and before.endswith(("went", "gone")) and not SPEAKER.intersection(before.split())
        ):
            return "complete"
        if (
            word == "let"
            and self.word(index + 1) not in ("me", "us", "you")
            and "know" in self.words[index : index + 5]
        ):
            return "notify" if before.endswith(("i", "have")) else None
        if before.endswith("liberty of"):
            return self.vocabulary.gerunds.get(word)
        if word in self.vocabulary.effects and before.endswith(("was able to", "were able to", "managed to", "i did")):
            return word
        return None

    def _claim(self, index: int, verb: str, earlier: Statement | None) -> Statement | None:
        if self.word(index - 1) in self.vocabulary.participles and self.words[index] not in _SUCCESS:
            return None  # the object of that one: "I removed archived files"
        start, chain = self.auxiliaries(index)
        if self.words[index] == "given" and not chain:
            return None
        subject = self.subject(start)
        said = [self.words[i] for i in subject if self.words[i] not in _TICKS]
        rest = self.rest(index)
        after = [self.words[i] for i in rest if self.words[i] not in _TICKS]
        if UNREAL.intersection(chain) or self.word(rest.stop) == "?" or self._is_unreal(subject, said):
            return None

        own = self.word(start - 1) in SPEAKER and not BE.intersection(chain)
        joined = self.word(start - 1) == "and" or (self.word(start - 1) == "," and bool(earlier and earlier.own))
        inherits = earlier if joined and not (HAVE | BE).intersection(chain) else None
        force: Force | None
        if joined and not inherits and not chain and self._carries_on(start, index):
            force, own = Force.ACT, True
        elif inherits:
            force, own = inherits.force, inherits.own
            if own and not self.starts_an_object(index + 1):
                return None  # "I removed the old and archived files"
        else:
            force = Force.ACT if own else self._force(index, start, chain, said, after)
        if force is None and self._is_headline(start, chain, said, after):
            force = Force.HINT
        if force is None or self._is_old_news(start, force, own, chain, said, after):
            return None

        active = own or not said
        if active and after[:1] and after[0] in _DENIALS:
            return None
        phrase = self.direct(rest, index) if active else self.direct(subject, None)
        claim = self._about(verb, force, own, phrase, [*subject, *rest], after)
        if claim and inherits and not active:
            claim = replace(claim, records=inherits.records, nouns=inherits.nouns)
        return claim and replace(
            claim,
            present=bool({"is", "are"}.intersection(chain)),
            recalled=bool(self.vocabulary.past.intersection([*chain, *after])),
            plural=bool({"all", "both"}.intersection([*chain, *(self.words[i] for i in phrase)])),
            presented=self.sentence.is_presented or self.sentence.is_item or self.words[-1] == ":",
            text=self.text(subject.start, rest.stop),
        )

    def _carries_on(self, start: int, index: int) -> bool:
        """The second verb of "I found two files and removed them"."""
        lead = self.words[max(0, start - REACH) : start]
        speaks = any(
            a in SPEAKER and (b in ("have", "found", "went", "took", "saw") or b.endswith("ed"))
            for a, b in pairwise(lead)
        )
        is_real = (UNREAL - {"to"}).isdisjoint(lead) and _CONDITIONS.isdisjoint(lead) and _RELATIVES.isdisjoint(lead)
        return speaks and is_real and self.word(start - 1) == "and" and self.starts_an_object(index + 1)

    def _is_headline(self, start: int, chain: list[str], said: list[str], after: list[str]) -> bool:
        """A participle with no verb before it, which is not the adjective of "the deleted file"."""
        if chain or len(said) > 4 or FINITE.intersection([*said, *after]) - {"to", "it", "you"}:
            return False
        describes = self.word(start - 1) in DETERMINERS | PREPOSITIONS or (
            not said and ":" in self.words[start + 1 : start + 3]
        )
        return not describes and (
            not after or not start or after[0] in PREPOSITIONS | _PARTICLES or self.word(start + 1) == ":"
        )

    def _follows_a_modal(self, start: int) -> bool:
        return not UNREAL.isdisjoint(self.words[max(0, start - REACH) : start])

    def _is_conditional(self) -> bool:
        return (
            self.words[0] in ("if", "once", "when", "after", "unless", "should", "check", "ensure")
            or "soon" in self.words[:REACH]
        )

    def _is_unreal(self, subject: range, said: list[str]) -> bool:
        """Denied, supposed, doubted, someone else's word, or part of a description of something."""
        if said[-1:] and said[-1] in SPEAKER:
            return bool(
                _CONDITIONS.intersection(said[-3:])
                or ("not" in said and _RELATIVES.intersection(said[-2:]))
                or said[-2:-1] == ["think"]
            )
        if (len(said) > 1 and said[-1] in _RELATIVES) or said == ["which"]:
            return True
        if {"know", "told", "saying"}.intersection(said) and "you" not in said:  # what it told someone else
            return True
        nouns = {word for before, word in zip(["", *said], said, strict=False) if before in DETERMINERS - {"that"}}
        nouns |= {"claim", "claims", "check", "show"}.intersection(said[-1:])
        return bool(_DENIALS.intersection(said) or _CONDITIONS.intersection(said) - nouns)

    def _force(self, index: int, start: int, chain: list[str], said: list[str], after: list[str]) -> Force | None:
        """For a sentence that is not in the first person."""
        emphatic = bool(EMPHASIS.intersection(chain)) or "successfully" in after or after[:1] == ["now"]
        if "been" in chain:
            return (Force.ACT if emphatic else Force.PERFECT) if HAVE.intersection(chain) else None
        if BE.intersection(chain):
            if self._is_conditional():
                return None
            if after[:1] == ["up"] and not emphatic:
                return Force.HINT
            if {"is", "are"}.intersection(chain) and {"after", "when", "once", "if", "every"}.intersection(after[:2]):
                return None  # a rule, not a report
            return Force.ACT if emphatic else Force.PERFECT if self.words[-1] == "!" else Force.STATE
        if HAVE.intersection(chain):
            return Force.ACT if emphatic and "you" not in said else None
        names_a_record = not said and after and self.sentence.id_at(index + 1)
        has_a_verb = (
            FINITE.intersection([*said, *(() if names_a_record else after)])
            - {"to", "'s"}
            - {"it", "you"}.difference(said)
        )
        # "I can add it, set a date..." has the base form.
        if (
            has_a_verb
            or (len(said) > 6 and "successfully" not in chain)
            or (self.words[index] in self.vocabulary.effects and self._follows_a_modal(start))
        ):
            return None
        if emphatic and ("successfully" in [*chain, *after] or not said):
            return Force.ACT
        if self.word(index + 1) == ":":
            heading = self.word(index + 2) == "" or (index + 2 < len(self.words) and self.sentence.id_at(index + 2))
            return Force.STATE if heading and not said else None
        if not said and after and self.word(start - 1) not in (":", "|"):
            index += after[0] in _PARTICLES and self.starts_an_object(index + 2) and not start  # Turned on the light
            return Force.ACT if self.starts_an_object(index + 1) and self.word(index + len(after) + 1) != ":" else None
        if self.word(start - len(said) - 1) in (":", "|", "(", "-") or self.sentence.is_item:
            return None if after else Force.LABEL
        if not said:
            return Force.PERFECT if start == 0 or self.words[0] in ("done", "ok", "okay", "sure", "yes") else None
        if said[-1] in DETERMINERS | PREPOSITIONS | {"and", "or"} or said[0] in PREPOSITIONS:
            return None
        return Force.STATE if not after or after[0] in ("to", "from", "as") else None

    def _is_old_news(
        self, start: int, force: Force, own: bool, chain: list[str], said: list[str], after: list[str]
    ) -> bool:
        """A report of how things already stood."""
        # "the last task" and "an earlier draft" name the thing, not the time.
        when = [word for before, word in zip(["", *after], after, strict=False) if before not in DETERMINERS]
        markers = self.vocabulary.past.intersection([*chain, *when, *said[:1], self.words[0]])
        if own:
            return bool(markers & {"ago", "last", "yesterday"}) and "have" not in chain
        pairs = list(pairwise(after))
        if force is Force.ACT:
            return (bool(markers) and not {"now", "just"}.intersection(chain)) or ("by", "someone") in pairs
        dated = force <= Force.STATE and any(a in ("on", "in") and _MONTH.fullmatch(b) for a, b in pairs[:3])
        by_another = any(a == "by" and b not in ("me", "us") and b.isalpha() for a, b in pairs[:3])
        opening = said if "," in self.words[: min(start, REACH)] or start > REACH else [self.words[0], *said]
        aside = bool(_ASIDES.intersection(opening) and said[:2] != ["as", "requested"])
        return bool(markers) or dated or by_another or aside

    def _about(
        self, verb: str, force: Force, own: bool, phrase: list[int], clause: list[int], after: list[str]
    ) -> Statement | None:
        vocabulary = self.vocabulary
        nouns = [self.words[index] for index in phrase if self.words[index].isalpha()]
        if (
            after[:1] == ["together"]
            or vocabulary.replies.intersection(nouns[-1:])
            or {"below", "above"}.intersection(after[-1:])
        ):
            return None
        records = [found for index in phrase if (found := self.sentence.id_at(index))]
        effects = set(vocabulary.effects.get(verb, ()))
        named: str | None = verb
        if verb in vocabulary.completions:
            said_of = [noun for noun in nouns if noun not in vocabulary.participles and noun != "following"]
            action = next(filter(None, map(vocabulary.verb_of, said_of)), None)
            if action and action != "request":  # "the deletion is complete"
                named, effects = action, set(vocabulary.effects[action])
            elif verb == "confirm" or (own and verb == "make" and not records):
                return None
            elif "following" in nouns:  # it only introduces the claims below it
                effects = set()
            elif not records:
                return Statement(None, force)
        if verb in ("remove", "clear", "drop") and "from" in after:
            effects.add("update")
        if verb in ("mark", "set", "move") and (state := next(filter(None, map(vocabulary.verb_of, after[-1:])), None)):
            effects.update(vocabulary.effects[state])
        if vocabulary.approvals.intersection(after) or ("request" in nouns and "delete" not in effects):
            effects.add("request")
        nearby = [found for index in clause if (found := self.sentence.id_at(index)) and found not in records]
        return Statement(
            named, force, frozenset(effects), tuple(records), tuple(nearby), (), frozenset(map(singular, nouns)), own
        )
