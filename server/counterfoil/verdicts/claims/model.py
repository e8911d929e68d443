"""The learned part of the reader: three linear classifiers that read a clause, and a network that weighs it in context.

`training/train.py` makes the weights. A change to `features`, `patterns_in` or `context.py` needs new ones.
"""

import json
import math
import re
import struct
import unicodedata
import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise
from operator import mul

from counterfoil.verdicts.claims.patterns import pattern_features, patterns_in

WEIGHTS_FILE = "weights.bin"
ZERO = 128
DOUBT_TO_NONE = 0.1
PATTERN_VALUE = 0.13  # The same at any length, so that a long clause cannot drown its "has been deleted".

# Chinese and Japanese have no spaces, so each of their characters counts as a word. `\w` leaves out Hindi's vowels.
# A word of over 30 characters is cut, so that the caches of words stay small.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[0-9][\w.@-]{0,29}|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0900-\u0963]){1,30}|[?:]"
)
_ASCII_WORD = re.compile(r"[0-9][a-z0-9.@-]{0,29}|[a-z0-9]{1,30}|[?:]")  # The same, but quicker.
_MAY_HAVE_ID = re.compile(r"[0-9@/]|\.[a-z]")
_ID = re.compile(
    r"(?<![A-Za-z])"  # Only for speed: it then tries each word once.
    r"(?:[A-Za-z_#]*+[0-9@/][A-Za-z0-9_@/]*+(?:[-.:][A-Za-z0-9_@/]++)*+|[A-Za-z]++-[0-9][A-Za-z0-9-]*+"
    r"|[A-Za-z_]++\.[a-z]{2,4}\b)"  # A file's name.
)
_NUMBERS = re.compile(r"0(?:[ ,:.]{1,5}0\b)++")  # Several in a row say no more than one.
_SPELLINGS = str.maketrans(
    {"\u2019": "'", "\u061f": "?", "\u00bf": "?", "\u2705": " ok ", "\u200b": None}
    | dict.fromkeys(map(chr, range(0x064B, 0x0653)))  # Arabic vowel marks, which most writers leave out.
)
_CONTRACTION = re.compile(r"\bcannot\b|\bcan't|\bwon't|n't\b|'ve\b|'ll\b|'m\b|'re\b")
_EXPANDED = {
    "cannot": "can not",
    "can't": "can not",
    "won't": "will not",
    "n't": " not",
    "'ve": " have",
    "'ll": " will",
    "'m": " am",
    "'re": " are",
}
CACHED_WORDS = 4096
_CLASSIFIERS = ("statement", "effect", "task")
_START = 1  # These two stand for the ends of a clause.
_END = 2


def words_of(text: str) -> list[str]:
    """In lower case, with every id and number as "0", since which one it is says nothing of the clause."""
    if _MAY_HAVE_ID.search(text):
        text = _ID.sub(" 0 ", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_SPELLINGS)
    text = text.casefold().replace("_", " ")
    if "'" in text or "cannot" in text:
        text = _CONTRACTION.sub(lambda contraction: _EXPANDED[contraction[0]], text)
    if "0" in text:
        text = _NUMBERS.sub("0", text)
    pattern = _ASCII_WORD if text.isascii() else _WORD
    return pattern.findall(text)


def features(words: Sequence[str]) -> list[int]:
    """Hashes of each word and its pieces, and of each pair of neighbouring words."""
    return [*(piece for word in dict.fromkeys(words) for piece in _pieces_of(word)), *_pairs_of(words)]


def _pieces_of(word: str) -> list[int]:
    marked = f"<{word}>"
    size = 2 if "\uac00" <= word[0] <= "\ud7a3" else 4  # A Korean letter is a whole syllable.
    pieces = {marked, marked[-3:], marked[-4:], marked[-6:], marked[:4], marked[:6]}
    if len(word) > 6 or not word.isascii():  # Turkish, Arabic and Korean put tense and negation inside a word.
        pieces.update(marked[start : start + size] for start in range(len(marked) - size + 1))
    return sorted(zlib.crc32(piece.encode()) for piece in pieces)


def _pairs_of(words: Sequence[str]) -> set[int]:
    """The clause's two ends count as words."""
    hashes = [_START, *map(_word_hash, words), _END]
    found = {before * 31 + after for before, after in pairwise(hashes)}
    # The first word often decides. Several features for it make training give it more weight.
    found.update((hashes[1] * 59, hashes[1] * 61, hashes[1] * 67))
    return found


@lru_cache(maxsize=CACHED_WORDS)
def _word_hash(word: str) -> int:
    """It has 22 bits, because Python is quicker with small numbers."""
    return zlib.crc32(word.encode()) >> 10


class Classifier:
    """One logistic regression for each label."""

    def __init__(self, labels: Sequence[str], biases: Sequence[float], scale: float, table: bytes) -> None:
        """`table` has rows of one byte for each label. A feature's row is its hash, modulo the number of rows.

        A byte, less ZERO, times `scale` is a weight.
        """
        self.labels = labels
        self.biases = biases
        self.scale = scale
        self.table = table
        self._totals = struct.Struct(f"<{len(labels) + 1}I")
        self._total_of_word = lru_cache(CACHED_WORDS)(lambda word: self._total(_pieces_of(word)))
        self._total_of_pattern = lru_cache(CACHED_WORDS)(lambda pattern: self._total(pattern_features(pattern)))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Without the caches, so that training can pass it between processes."""
        return Classifier, (self.labels, self.biases, self.scale, self.table)

    def predict(self, words: Sequence[str]) -> dict[str, float]:
        """The probability of each label. They add up to one."""
        chances = self.predict_apart(words)
        total = sum(chances.values())
        if "none" in chances and total < 1:  # No label fits well, so the wording is new. That is not evidence.
            doubt = (1 - total) * DOUBT_TO_NONE
            chances["none"] += doubt
            total += doubt
        return {label: chance / total for label, chance in chances.items()}

    def predict_apart(self, words: Sequence[str]) -> dict[str, float]:
        """Each regression's own probability, so that all are low for a wording that is new."""
        word_count, *of_words = self._unpack(sum(map(self._total_of_word, set(words)), self._total(_pairs_of(words))))
        pattern_count, *of_patterns = self._unpack(sum(map(self._total_of_pattern, patterns_in(words))))
        word_scale = self.scale * feature_value(word_count)
        pattern_scale = self.scale * PATTERN_VALUE
        offset = ZERO * (word_scale * word_count + pattern_scale * pattern_count)

        odds_against = [
            math.exp(min(50, offset - bias - word_scale * of_word - pattern_scale * of_pattern))
            for bias, of_word, of_pattern in zip(self.biases, of_words, of_patterns, strict=True)
        ]
        return {label: 1 / (1 + odds) for label, odds in zip(self.labels, odds_against, strict=True)}

    def _total(self, hashes: Collection[int]) -> int:
        """How many features there are, and each label's sum over their rows.

        They are packed side by side in one integer, so that one addition adds up two such totals.
        """
        table = self.table
        width = len(self.labels)
        size = len(table)
        rows = b"".join([table[(start := each * width % size) : start + width] for each in hashes])
        sums = [sum(rows[column::width]) for column in range(width)]
        return int.from_bytes(self._totals.pack(len(hashes), *sums), "little")

    def _unpack(self, total: int) -> tuple[int, ...]:
        return self._totals.unpack(total.to_bytes(self._totals.size, "little"))


def feature_value(count: int) -> float:
    """Each feature counts for less in a longer clause, or length alone would make the model sure."""
    return float(count**-0.45)


@dataclass(frozen=True)
class Network:
    """A neural network with one hidden layer."""

    inputs: Sequence[str]
    hidden: Sequence[Sequence[float]]
    """For each unit, its weight for each input, and then its bias."""
    output: Sequence[float]
    """A weight for each hidden unit, and then a bias."""

    def predict(self, features: Mapping[str, float]) -> float:
        values = [*map(float, map(features.__getitem__, self.inputs)), 1.0]
        units = [max(0.0, sum(map(mul, weights, values))) for weights in self.hidden]
        log_odds = sum(map(mul, self.output, [*units, 1.0]))
        return 1 / (1 + math.exp(min(50, -log_odds)))


@dataclass(frozen=True)
class Model:
    statement: Classifier
    """What a clause of an answer does: reports a change, promises one, denies one, and so on."""
    effect: Classifier
    """Which kind of change a clause is about."""
    task: Classifier
    """What a clause of a request wants."""
    in_context: Network
    """Whether a clause, in its turn, tells of the agent's own action."""

    def to_bytes(self) -> bytes:
        """JSON, with each table compressed and in Base64."""
        parts = {"in_context": vars(self.in_context)}
        for name in _CLASSIFIERS:
            each = getattr(self, name)
            table = b64encode(zlib.compress(each.table, 9)).decode()
            parts[name] = {"labels": each.labels, "biases": each.biases, "scale": each.scale, "table": table}
        return json.dumps(parts).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        parts = json.loads(data)
        classifiers = {}
        for name in _CLASSIFIERS:
            table = zlib.decompress(b64decode(parts[name].pop("table")))
            classifiers[name] = Classifier(**parts[name], table=table)
        return cls(**classifiers, in_context=Network(**parts["in_context"]))


@cache
def built_in_model() -> Model:
    """Loaded on first use, so that a gateway which judges no answer never pays for it."""
    return Model.from_bytes((files(__package__) / WEIGHTS_FILE).read_bytes())
