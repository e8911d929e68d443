"""Reads the model-written sentence files, and fills in their templates. README.md has the format."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from counterfoil.verdicts.claims.requests import TASKS

STATEMENTS = ("did", "done", "state", "promise", "denial", "offer", "none")
EFFECTS = ("any", "read", "create", "update", "delete", "send", "pay", "commit", "push", "merge", "deploy", "test")

_SLOT = re.compile(r"\{([\w-]+)\}")
_EFFECT = re.compile(rf"({'|'.join(EFFECTS)}): ")
_EMPTY = "~"


@dataclass(frozen=True)
class Sentence:
    text: str
    label: str
    effect: str | None
    file: str
    weight: float
    """A template's fillings share its weight, so that they do not drown the sentences that were written whole."""


@dataclass(frozen=True)
class _Verb:
    effect: str
    forms: dict[str, str]


def read_sentences(path: Path, fillings: int, phrases: Sequence[str] = (), weight: float = 1) -> Iterator[Sentence]:
    """`fillings` is how many sentences to make of each template. The same file always gives the same ones.

    `phrases`, such as "with Nia on Friday", are added at random under every label. Otherwise the model would learn that
    long clauses, or certain topics, never claim anything.
    """
    sections = _sections(path)
    verbs = _verbs(sections, "verbs", "")
    look_verbs = _verbs(sections, "look-verbs", "look-")
    chance = random.Random(path.name)

    def some_phrases() -> str:
        count = chance.choice((0, 0, 1, 1, 2, 3)) if phrases else 0
        return "".join(f" {chance.choice(phrases)}" for _ in range(count))

    for label in (*STATEMENTS, *TASKS):
        for line in sections.get(label, ()):
            effect, template = _without_effect(line)
            slots = sorted(set(_SLOT.findall(template)))
            can_grow = bool(phrases) and len(template.split()) > 2
            count = fillings if slots else 1 + 3 * can_grow
            for number in range(count):
                verb = chance.choice(verbs)
                look_verb = chance.choice(look_verbs)
                values = verb.forms | look_verb.forms
                used = [each.effect for each in (verb, look_verb) if each.forms.keys() & set(slots)]
                for slot in (slot for slot in slots if slot not in values):
                    if slot not in sections:
                        raise ValueError(f"{path}: there is no [{slot}] for {line!r}")
                    values[slot] = chance.choice(sections[slot]).replace(_EMPTY, "")
                if values.get("thing", "").startswith("the "):
                    values["thing"] += some_phrases()
                text = _SLOT.sub(lambda match, values=values: values[match[1]], template).strip()
                if can_grow and number > 0:
                    words = text.rstrip(".!?:")
                    text = words + some_phrases() + text[len(words) :]
                yield Sentence(text, label, effect or next(iter(used), None), path.name, weight * count**-0.6)


def _sections(path: Path) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("[") and line.endswith("]"):
            lines = sections.setdefault(line[1:-1], [])
        elif line.strip() and not line.startswith("#"):
            lines.append(line.rstrip())
    return sections


def _verbs(sections: dict[str, list[str]], name: str, prefix: str) -> list[_Verb]:
    heading = next((heading for heading in sections if heading.split()[0] == name), None)
    if not heading:
        return [_Verb("any", {})]
    columns = [prefix + column for column in heading.split()[1:]]
    verbs = []
    for line in sections[heading]:
        effect, forms = _without_effect(line)
        cells = [cell.strip() for cell in forms.split("|")]
        if not effect or len(cells) != len(columns):
            raise ValueError(f"[{heading}] needs an effect and {len(columns)} forms in {line!r}")
        verbs.append(_Verb(effect, dict(zip(columns, cells, strict=True))))
    return verbs


def _without_effect(line: str) -> tuple[str | None, str]:
    match = _EFFECT.match(line)
    return (match[1], line[match.end() :]) if match else (None, line)
