"""The learned part of the reader: three linear classifiers over the words and word pieces of a clause.

`training/train.py` makes the weights. It uses `features` too, so a change to that needs new weights.
"""

import json
import math
import re
import unicodedata
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from operator import itemgetter

WEIGHTS_FILE = "weights.bin"

# Chinese and Japanese have no spaces, so each of their characters counts as a word. `\w` leaves out Hindi's vowels.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[0-9][\w.@-]*|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0900-\u0963])+|[?:]"
)
_ID = re.compile(r"[A-Za-z_#]*+[0-9@/][A-Za-z0-9_@/]*+(?:[-.:][A-Za-z0-9_@/]++)*+|[A-Za-z]++-[0-9][A-Za-z0-9-]*+")
_SPELLINGS = str.maketrans(
    {"\u2019": "'", "\u061f": "?", "\u00bf": "?", "\u2705": " ok ", "_": " ", "\u200b": None}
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
    text = _ID.sub(" 0 ", text) if re.search("[0-9@/]", text) else text
    text = unicodedata.normalize("NFKC", text).casefold().translate(_SPELLINGS)
    text = _CONTRACTION.sub(lambda contraction: _EXPANDED[contraction[0]], text)
    return _WORD.findall(text)


def features(words: Sequence[str]) -> set[int]:
    """Hashes of each word and its pieces, and of each run of two or three words."""
    found: set[int] = set()
    before = 1  # Stands for the start of the clause.
    two_before = 1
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
    return found


@lru_cache(maxsize=4096)
def _word_hashes(word: str) -> tuple[int, int, tuple[int, ...]]:
    """Of the word, of its ending, and of all its pieces."""
    marked = f"<{word}>"
    size = 2 if "\uac00" <= word[0] <= "\ud7a3" else 4  # A Korean letter is a whole syllable.
    pieces = {marked, marked[-3:], marked[-4:], marked[-6:], marked[:4], marked[:6]}
    pieces.update(marked[start : start + size] for start in range(len(marked) - size + 1))
    hashes = tuple(zlib.crc32(piece.encode()) for piece in pieces)
    return zlib.crc32(marked.encode()), zlib.crc32(f"-{word[-2:]}".encode()), hashes


@dataclass(frozen=True)
class Classifier:
    """One logistic regression for each label. A feature's weights are at its hash, modulo the size of the tables."""

    labels: Sequence[str]
    biases: Sequence[float]
    scale: float
    """The weights are stored as signed bytes. This turns one back into a weight."""
    tables: Sequence[Sequence[int]]
    """One for each label."""

    def predict(self, hashes: set[int]) -> dict[str, float]:
        """The probability of each label."""
        size = len(self.tables[0])
        pick = itemgetter(*[value % size for value in hashes])
        scale = self.scale * feature_value(len(hashes))
        scores = [bias + scale * sum(pick(table)) for bias, table in zip(self.biases, self.tables, strict=True)]
        chances = [1 / (1 + math.exp(min(-score, 50))) for score in scores]
        total = sum(chances)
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
        """A line of JSON, and then the tables, all compressed."""
        header = {}
        tables = []
        for name, each in vars(self).items():
            header[name] = {
                "labels": each.labels,
                "biases": each.biases,
                "scale": each.scale,
                "size": len(each.tables[0]),
            }
            tables += [array("b", table).tobytes() for table in each.tables]
        return zlib.compress(json.dumps(header).encode() + b"\n" + b"".join(tables), 9)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        content = zlib.decompress(data)
        offset = content.index(b"\n") + 1
        weights = memoryview(content).cast("b")
        classifiers = {}
        for name, about in json.loads(content[:offset]).items():
            tables = []
            for _ in about["labels"]:
                tables.append(weights[offset : offset + about["size"]])
                offset += about["size"]
            classifiers[name] = Classifier(about["labels"], about["biases"], about["scale"], tables)
        return cls(**classifiers)


@cache
def built_in_model() -> Model:
    """Loaded on first use, so that a gateway which judges no answer never pays for it."""
    return Model.from_bytes((files(__package__) / WEIGHTS_FILE).read_bytes())
