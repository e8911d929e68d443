"""Reads the words of a request or a tool, with the lists in `words.toml`."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

Kind = Literal["read", "write", "delete"]

MAX_TERMS = 60
_LONGEST_PHRASE = 3
_PARTICLES = ("in", "out", "on", "off", "up", "away", "back")

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_POLITE_OPENING = re.compile(r"\W*(?:(?:can|could|would|will) (?:you|we|i)|how (?:do|can) (?:i|we)|how to)\b", re.I)


@dataclass(frozen=True)
class _Words:
    filler: frozenset[str]
    questions: frozenset[str]
    reading: frozenset[str]
    deleting: frozenset[str]
    writing: frozenset[str]
    synonyms: dict[str, set[str]]


def split(text: str) -> list[str]:
    return _WORD.findall(_CASE_CHANGE.sub(" ", unicodedata.normalize("NFKC", text)).lower())


def _without_filler(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in _words().filler]


def terms_of(query: str) -> list[str]:
    """The words that say something, with those of a known phrase such as "sign in" kept together."""
    words = _with_particles_joined(split(query))
    terms = []
    start = 0
    while start < len(words):
        phrases = (words[start : start + length] for length in range(_LONGEST_PHRASE, 1, -1))
        term = next((phrase for phrase in phrases if " ".join(phrase) in _words().synonyms), [words[start]])
        terms.append(" ".join(term))
        start += len(term)
    return list(dict.fromkeys(_without_filler(terms) or terms))[:MAX_TERMS]


def synonyms_of(term: str) -> set[str]:
    """The lists have base forms, so this tries the term without each common ending."""
    stem = re.sub(r"(?:es|ed|ing)$", "", term)
    undoubled = re.sub(r"(.)\1$", r"\1", stem)
    forms = (term, term.removesuffix("s"), f"{stem}e", stem, undoubled, re.sub("i$", "y", stem))
    synonyms = _words().synonyms
    found = next((synonyms[form] for form in forms if form in synonyms), None)
    if found is None and term.startswith("un") and term[2:] in synonyms:  # To unfollow is to remove a follower.
        return {"remove", "delete", term[2:], *synonyms[term[2:]]} - {"create", "add"}
    return found or set()


def kind_of_tool(name: str, opening: str, *, is_read_only: bool) -> Kind:
    """By its hint, or the first verb in its name or description. This only sways the order, and no guard."""
    if is_read_only:
        return "read"
    lists = _words()
    for word in (*name.split(), *(word.removesuffix("s") for word in opening.split()[:1])):
        if word in lists.deleting:
            return "delete"
        if word in lists.reading:
            return "read"
        if word in lists.writing:
            break
    return "write"


def kinds_wanted(query: str, terms: Sequence[str]) -> set[Kind]:
    """A question wants a look-up. A delete is wanted only if the request has a word for it."""
    lists = _words()
    words = split(query)
    is_question = query.rstrip().endswith("?") or words[0] in lists.questions
    if is_question and not _POLITE_OPENING.match(query):
        return {"read"}

    kinds: set[Kind] = set()
    if terms[0] in lists.reading:  # Then a later verb only describes what to read, as in "list open tasks".
        return {"read"}
    for term in terms:
        meanings = {term, *synonyms_of(term)}
        if meanings & lists.deleting:
            kinds.add("delete")
        if meanings & lists.reading:
            kinds.add("read")
        if meanings & lists.writing:
            kinds.add("write")
    if kinds:
        return kinds
    # A few keywords may be after anything, but a whole sentence that asks nothing wants something done.
    is_sentence = len(_without_filler(words)) < len(words) - 1
    return {"write"} if is_sentence else {"read", "write"}


def _with_particles_joined(words: list[str]) -> list[str]:
    """Reads "sign me in" as "sign in me"."""
    joined = list(words)
    for position, word in enumerate(words):
        if word not in _PARTICLES:
            continue
        for verb_at in range(max(position - _LONGEST_PHRASE - 1, 0), position - 1):
            if f"{joined[verb_at]} {word}" in _words().synonyms:
                joined.insert(verb_at + 1, joined.pop(position))
                break
    return joined


@cache
def _words() -> _Words:
    lists = tomllib.loads((files("counterfoil.search") / "words.toml").read_text())
    groups = [(group, group) for kind in lists["synonyms"].values() for group in kind]
    synonyms: dict[str, set[str]] = {}
    for said, meant in (*groups, *lists["hints"].items()):
        for term in said.split(", "):
            synonyms.setdefault(term, set()).update(set(meant.split(", ")) - {term})
    plain = {name: frozenset(text.split()) for name, text in lists.items() if isinstance(text, str)}
    return _Words(synonyms=synonyms, **plain)
