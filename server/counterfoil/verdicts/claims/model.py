"""The learned part of the reader: three linear classifiers over the words and word pieces of a clause.

`training/train.py` makes the weights. It uses `features` too, so a change to that needs new weights.
"""

import json
import math
import re
import unicodedata
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

WEIGHTS_FILE = "weights.bin"
ZERO = 128
DOUBT_TO_NONE = 0.1

# Chinese and Japanese have no spaces, so each of their characters counts as a word. `\w` leaves out Hindi's vowels.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[0-9][\w.@-]*|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0900-\u0963])+|[?:]"
)
_MAY_HAVE_ID = re.compile("[0-9@/]")
_ID = re.compile(r"[A-Za-z_#]*+[0-9@/][A-Za-z0-9_@/]*+(?:[-.:][A-Za-z0-9_@/]++)*+|[A-Za-z]++-[0-9][A-Za-z0-9-]*+")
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
MAX_WORD = 30


def words_of(text: str) -> list[str]:
    """In lower case, with every id and number as "0", since which one it is says nothing of the clause."""
    if _MAY_HAVE_ID.search(text):
        text = _ID.sub(" 0 ", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_SPELLINGS)
    text = text.casefold().replace("_", " ")
    if "'" in text or "cannot" in text:
        text = _CONTRACTION.sub(lambda contraction: _EXPANDED[contraction[0]], text)
    return _WORD.findall(_NUMBERS.sub("0", text))


def features(words: Sequence[str]) -> set[int]:
    """Hashes of each word and its pieces, of each run of two or three words, and of the clause's two ends."""
    found: set[int] = set()
    before = 1  # Stands for the start of the clause.
    two_before = 1
    ending = 1
    for word in words:
        whole, ending, pieces = _word_hashes(word[:MAX_WORD])
        found.update(pieces)
        found.add(before * 31 + whole)
        found.add(before * 37 + ending)  # "been" and then "-ed" carries over to verbs that training never saw.
        found.add(two_before * 1009 + before * 41 + whole)
        two_before = before
        before = whole
    found.add(before * 31 + 2)  # 2 stands for the end.
    found.add(two_before * 43 + 2)
    found.add(ending * 47 + 2)
    for word in words[:2]:  # Many languages put the verb last, far from its "I have".
        found.add(_word_hashes(word[:MAX_WORD])[0] * 53 + ending)
    # The first word often decides. Several features for it make training give it more weight.
    for word in words[:1]:
        found.update(_word_hashes(word[:MAX_WORD])[0] * prime for prime in (59, 61, 67))
    return found


@lru_cache(maxsize=4096)
def _word_hashes(word: str) -> tuple[int, int, tuple[int, ...]]:
    """Of the word, of its ending, and of all its pieces."""
    marked = f"<{word}>"
    size = 2 if "\uac00" <= word[0] <= "\ud7a3" else 4  # A Korean letter is a whole syllable.
    pieces = {marked, marked[-3:], marked[-4:], marked[-6:], marked[:4], marked[:6]}
    if len(word) > 6 or not word.isascii():  # Turkish, Arabic and Korean put tense and negation inside a word.
        pieces.update(marked[start : start + size] for start in range(len(marked) - size + 1))
    hashes = tuple(zlib.crc32(piece.encode()) for piece in pieces)
    return zlib.crc32(marked.encode()), zlib.crc32(f"-{word[-2:]}".encode()), hashes


@dataclass(frozen=True)
class Classifier:
    """One logistic regression for each label."""

    labels: Sequence[str]
    biases: Sequence[float]
    scale: float
    """A stored byte, less ZERO, times this is a weight."""
    table: bytes
    """Rows of one byte for each label. A feature's row is its hash, modulo the number of rows."""

    def predict(self, hashes: set[int]) -> dict[str, float]:
        """The probability of each label."""
        table = self.table
        width = len(self.labels)
        size = len(table)
        starts = [value * width % size for value in hashes]
        rows = b"".join([table[start : start + width] for start in starts])
        sums = [sum(rows[column::width]) - ZERO * len(hashes) for column in range(width)]
        scale = self.scale * feature_value(len(hashes))
        scores = [bias + scale * each for bias, each in zip(self.biases, sums, strict=True)]
        chances = [1 / (1 + math.exp(min(-score, 50))) for score in scores]
        total = sum(chances)
        if "none" in self.labels and total < 1:  # No label fits well, so the wording is new. That is not evidence.
            doubt = (1 - total) * DOUBT_TO_NONE
            chances[self.labels.index("none")] += doubt
            total += doubt
        return {label: each / total for label, each in zip(self.labels, chances, strict=True)}


def feature_value(count: int) -> float:
    """Each feature counts for less in a longer clause, or length alone would make the model sure."""
    return float(count**-0.35)


@dataclass(frozen=True)
class Model:
    statement: Classifier
    """What a clause of an answer does: reports a change, promises one, denies one, and so on."""
    effect: Classifier
    """Which kind of change a clause is about."""
    task: Classifier
    """What a clause of a request wants."""

    def to_bytes(self) -> bytes:
        """JSON, with each table compressed and in Base64."""
        classifiers = {}
        for name, each in vars(self).items():
            classifiers[name] = vars(each) | {"table": b64encode(zlib.compress(each.table, 9)).decode()}
        return json.dumps(classifiers).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        classifiers = {}
        for name, fields in json.loads(data).items():
            table = zlib.decompress(b64decode(fields.pop("table")))
            classifiers[name] = Classifier(**fields, table=table)
        return cls(**classifiers)


@cache
def built_in_model() -> Model:
    """Loaded on first use, so that a gateway which judges no answer never pays for it."""
    return Model.from_bytes((files(__package__) / WEIGHTS_FILE).read_bytes())
