"""Finds the parts of the clause around a verb. Nothing looks further than REACH, so the work stays linear."""

import re

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.verdicts.claims.prose import DETERMINERS, PREPOSITIONS, Sentence, word_set

REACH = 40  # words on either side of a verb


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


class Clauses:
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
