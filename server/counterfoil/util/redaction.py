"""Keeps secrets out of traces and logs: first by field name or path, then by value wherever a source repeats them."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.paths import EACH, ParameterPath

MASK = "***"
_SHORTEST_ECHO = 4  # masking every "1" or "no" would leave nothing to read
_LONGEST_WORD = 7
_MOST_ECHOES = 100  # per call; each costs a search of the whole result

_SECRET = re.compile(
    r"pass(?:word|wd|phrase|code)|secret(?!ar)|credential|authorization$|cookies?$"
    r"|(?:api|access|private|signing|encryption)_?keys?$|(?:^|_)(?:pwd|jwt|bearer|otp|cvv)$|token$"
)
_SECRET_STEMS = "pass secret credential authorization cookie key pwd jwt bearer otp cvv token".split()
"""Every name that `_SECRET` matches has one of these in it."""
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_ .,:/+=@-]*")
_CURSOR = re.compile(r"(?:page|next|prev|previous|continuation|pagination|cursor|sync|progress|max|resume)_?token$")
_LABEL_FIELDS = ("name", "Name", "key", "Key", "header", "field")
_VALUE_FIELDS = frozenset({"value", "values"})
_QUOTED_FIELD = re.compile(
    r"""["'](?P<name>[\w-]{1,80})["']: ?(?P<quote>["'])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n]){1,4096})(?P=quote)"""
)
_PAIR = re.compile(r"([A-Za-z_-][\w.-]{0,79})(?:=|: )(.+)")


def words(name: str) -> list[str]:
    """`deleteTask`, `delete-task` and `DELETE_TASK` all give ["delete", "task"]."""
    return list(_words(name)) if len(name) <= 100 else list(_words.__wrapped__(name))


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    """Cached, since every record in a result has the same fields."""
    return tuple(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()))


def is_id_field(name: str) -> bool:
    return name.lower() == "number" or words(name[-40:])[-1:] in (["id"], ["ids"], ["uuid"])


@lru_cache(maxsize=4096)
def _is_secret_ending(name: str) -> bool:
    plain = "_".join(words(name))
    return bool(_SECRET.search(plain)) and not _CURSOR.search(plain)


def is_secret_name(name: str) -> bool:
    return _is_secret_ending(name[-80:])


@dataclass(frozen=True)
class Redaction:
    """What to mask besides names that read as secrets."""

    names: frozenset[str] = frozenset()
    """Lower case; masked at any depth."""
    paths: frozenset[ParameterPath] = frozenset()

    def hides(self, path: ParameterPath) -> bool:
        key = path[-1] if path else None
        return path in self.paths or (key is not None and (key.lower() in self.names or is_secret_name(key)))

    def mask(self, value: Any, found: set[str], path: ParameterPath = ()) -> Any:
        """A masked copy, or the value itself if it hides nothing. The texts that it hides are added to `found`."""
        if not path and not self.may_hide(value):
            return value
        hidden: list[Any] = []
        masked = self._mask(value, hidden, path)
        for each in hidden:
            # Inside a whole object of credentials, `"type": "user"` is no secret.
            texts = [text for text in secret_texts(each) if len(text) > _LONGEST_WORD or not isinstance(each, dict)]
            found.update(texts[: max(0, _MOST_ECHOES - len(found))])
        return masked

    def hidden_in(self, value: Any) -> list[Any]:
        """The values that `mask` would hide, however short."""
        hidden: list[Any] = []
        if self.may_hide(value):
            self._mask(value, hidden, ())
        return hidden

    def may_hide(self, value: Any) -> bool:
        """False if no masked name occurs anywhere in the value, which is far cheaper to tell than what to mask."""
        if not (self.names or self.paths or _may_have_secret_name(value)):
            return False
        names = _names_in(value)
        if names is None or any(map(is_secret_name, names)):
            return True
        named_paths = (all(step is EACH or step in names for step in path) for path in self.paths)
        return any(named_paths) or bool(self.names and not self.names.isdisjoint(map(str.lower, names)))

    def _mask(self, value: Any, hidden: list[Any], path: ParameterPath) -> Any:
        if value is not None and (self.hides(path) or len(path) > jsontext.DEEPEST):
            hidden.append(value)
            return MASK
        if isinstance(value, dict):
            label = _label_of(value)
            masked = {}
            for name, item in value.items():
                is_labelled_secret = label and name.lower() in _VALUE_FIELDS and self.hides((label,))
                masked[name] = self._mask(item, hidden, (label,) if is_labelled_secret else (*path, name))
            return masked
        if isinstance(value, list):
            return [self._mask_item(item, hidden, (*path, EACH)) for item in value]
        if not isinstance(value, str):
            return value
        inner = jsontext.embedded(value)
        if inner is None:
            return self._mask_quoted(value, hidden)
        masked_inner = self._mask(inner, hidden, path)
        return value if masked_inner == inner else jsontext.dumps(masked_inner)

    def _mask_quoted(self, text: str, hidden: list[Any]) -> str:
        """An object inside prose or a code block, or as Python prints it."""

        def mask(field: re.Match[str]) -> str:
            if not self.hides((field["name"],)):
                return field[0]
            hidden.append(field["value"])
            return field[0].removesuffix(field["value"] + field["quote"]) + MASK + field["quote"]

        return _QUOTED_FIELD.sub(mask, text) if "{" in text else text

    def _mask_item(self, item: Any, hidden: list[Any], path: ParameterPath) -> Any:
        pair = _as_pair(item)
        if not pair or self.hides(path) or not self.hides((pair[0],)):
            return self._mask(item, hidden, path)
        name, secret = pair
        hidden.append(secret)
        return item.removesuffix(secret) + MASK if isinstance(item, str) else [name, MASK]


def _label_of(entry: dict[str, Any]) -> str | None:
    """The name in an entry such as {"name": "Authorization", "value": ...}."""
    for field in _LABEL_FIELDS:
        label = entry.get(field)
        if isinstance(label, str) and not _VALUE_FIELDS.isdisjoint(map(str.lower, entry)):
            return label[-80:]
    return None


def _as_pair(item: Any) -> tuple[str, str] | None:
    """An item of a list of headers or variables: "Authorization: ...", "API_KEY=..." or ["Authorization", ...]."""
    if isinstance(item, str):
        match = _PAIR.fullmatch(item)
        return (match[1], match[2]) if match else None
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], str):
        return (item[0], item[1]) if _PAIR.fullmatch(f"{item[0]}=x") else None
    return None


def _may_have_secret_name(value: Any) -> bool:
    """Searches the value's JSON, which is far cheaper than walking it."""
    text = jsontext.encode(value).decode().lower()
    has_escape = "\\u" in text  # JSON inside a string could spell a name with these.
    return has_escape or any(map(text.__contains__, _SECRET_STEMS)) or jsontext.is_too_deep(value, text)


def _names_in(value: Any) -> set[str] | None:
    """Of all its fields, those of JSON inside a string too. None if it is too deep."""
    names: set[str] = set()
    level = [value]
    for _ in range(jsontext.DEEPEST + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                inner = jsontext.embedded(item) if "{" in item or "[" in item else None
                if inner:
                    level.append(inner)
                elif "{" in item:
                    names.update(field["name"] for field in _QUOTED_FIELD.finditer(item))
            elif isinstance(item, dict):
                names.update(item)
                label = _label_of(item)
                if label:
                    names.add(label)
                below += item.values()
            elif isinstance(item, list):
                names.update(pair[0] for pair in map(_as_pair, item) if pair)
                below += item
        if not below:
            return names
        level = below
    return None


def secret_texts(value: Any) -> set[str]:
    texts = (str(leaf) for leaf in jsontext.leaves(value) if leaf is not None and not isinstance(leaf, bool))
    found = {text for text in texts if len(text) >= _SHORTEST_ECHO}
    # An echo may leave out the scheme.
    return found | {text[7:] for text in found if text.startswith("Bearer ") and len(text) >= 7 + _SHORTEST_ECHO}


def mask_echoes(value: Any, secrets: Collection[str], spare: Callable[[str], bool] = lambda _: False) -> Any:
    """Masks each secret inside any string, as it is or as JSON or Python would quote it.

    `spare` picks fields to leave as they are.
    """
    if not secrets:
        return value
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    # One search of the whole is far cheaper than one of every string, and seldom finds anything.
    whole = json.dumps(value)
    present = sorted((text for text in spellings if json.dumps(text)[1:-1] in whole), key=len, reverse=True)

    def mask(item: Any) -> Any:
        if isinstance(item, dict):
            # A short secret may spell a field's name by chance.
            return {mask(k) if len(k) > _LONGEST_WORD else k: v if spare(k) else mask(v) for k, v in item.items()}
        if isinstance(item, list):
            return [mask(inner) for inner in item]
        if not isinstance(item, str):
            return MASK if str(item) in spellings else item
        for spelling in present:
            item = item.replace(spelling, MASK)
        return item

    return mask(value) if present else value


def _spellings(secret: str) -> tuple[str, ...]:
    if _NEVER_ESCAPED.fullmatch(secret):
        return (secret,)
    return secret, json.dumps(secret)[1:-1], jsontext.dumps(secret)[1:-1], repr(secret)[1:-1]
