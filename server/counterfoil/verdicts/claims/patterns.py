"""The pattern of a clause: its English function words, and a class in place of each other word.

"Your cab was booked" and "Your ticket was closed" have one pattern, so what the model learns of it holds in any domain.
The weights depend on this file and on the verbs in `catalog/words.toml`.
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache

from counterfoil.catalog.vocabulary import built_in_vocabulary

_FUNCTION_WORDS = (
    "? : able after ago already am and be been before being but by can confirm could currently did do does each for "
    "going had he here how if it just last let like may me might must need never no none not nothing now of once or "
    "please shall she should sorry still successfully that there they to unable unless until want what when whether "
    "which who will would yes yesterday yet you your"
)
# Irregular, and not among the verbs that the tools' names use.
_OTHER_PAST_FORMS = (
    "began begun brought caught chose chosen cut drew drawn got held kept lent ran rang split struck stuck threw "
    "thrown told took taken tore undid undone went woke"
)
_MEMBERS = {
    "determiner": "a all an both her his its my our the their these this those",
    "preposition": "about as at from in into on under with",
    "i": "i we",
    "has": "has have",
    "is": "is are",
    "was": "was were",
    "changed": "complete confirmed done processed success successful",
    "looked": "found read saw",
    "": "also then",
}
_CLASSES = {word: word for word in _FUNCTION_WORDS.split()}
_CLASSES |= {word: name for name, words in _MEMBERS.items() for word in words.split()}
_CLASSES |= dict.fromkeys("cant couldnt didnt doesnt dont hasnt havent isnt wasnt wont".split(), "not")
_CLASSES |= dict.fromkeys(_OTHER_PAST_FORMS.split(), "-ed")

Pattern = tuple[str, str, str]


def patterns_in(words: Sequence[str]) -> set[Pattern]:
    """Each run of three classes. Adverbs are left out, and other words in a row count as one."""
    classes = ["start", "start"]
    for current in map(_class_of, words):
        if current and not current == classes[-1] == "other":
            classes.append(current)
    classes.append("end")
    return set(zip(classes, classes[1:], classes[2:], strict=False))


def pattern_features(pattern: Pattern) -> list[int]:
    """Hashes of its last class, its last two, and all three."""
    return [zlib.crc32(f"[{' '.join(pattern[start:])}]".encode()) for start in range(3)]


@lru_cache(maxsize=4096)
def _class_of(word: str) -> str:
    vocabulary = built_in_vocabulary()
    if word in _CLASSES:
        return _CLASSES[word]
    if not word.isascii():  # In other languages, the ending is the best sign of a word's class.
        return f"-{word[-2:]}"
    if word in vocabulary.participles:
        return "changed"
    if word.endswith("ed") and len(word) > 4:
        stems = (word[:-1], word[:-2], word[:-3], f"{word[:-3]}y")
        return "-ed" if vocabulary.lookups.isdisjoint(stems) else "looked"
    if word.endswith("ing"):
        return "changing" if vocabulary.verb_of(word) else "-ing"
    if word in vocabulary.lookups:
        return "look"
    if word in vocabulary.effects:
        return "change"
    return "" if word.endswith("ly") else "other"
