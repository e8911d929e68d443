"""Values as rules compare them: whole, and with 7, 7.0 and "7" the same."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_LONGEST = 1000
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_EDGES = ".,;:!?*`'\"()[]{}<>\u2018\u2019\u201c\u201d"
_SEPARATORS = re.compile(r"[,;=|()\[\]{}<>\"`*\u201c\u201d\u2014]|['\u2019]s\b|(?<=[a-z]):(?!//)|(?<=\w)\.{3}(?=\w)")
_THOUSANDS = re.compile(r"\W?[0-9]{1,3}(,[0-9]{3})+[.0-9]*\W*")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]{0,20}m|[\ufeff\u200b]")  # a terminal's colours, and marks of no width
_EMPHASIS = re.compile(r"(_{1,2}|~~)([^_~].*?)\1")
_GLUED_LABEL = re.compile(r"(?:[A-Z][A-Z_]+:(?!/)|(?i:no|nr)\.(?=[0-9]))(.+)")  # ID:T-9, no.4471
_GLUED_TITLE = re.compile(r"([A-Za-z]+-[0-9]+):[^\W\d].*")  # T-9:Pay
_GLUED_NUMBER = re.compile(r"[\w./-]+(#[0-9]+)")  # acme/web#77
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{0,7}")
_ID_IN_A_PATH = re.compile(r"(?<=[A-Za-z]/)[\w-]*[0-9][\w-]*(?=$|[/?#])")
# Punctuation beyond ASCII, and the scripts that put no space around an id: Thai, Chinese, Japanese and Korean.
_UNSPACED = re.compile(
    r"[\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u0e00-\u0eff\u2016-\u2bff\u2e80-\ud7af\uff00-\uffef]"
)
_QUOTED = re.compile(
    r"\"([^\"\n]{1,300})\"|`([^`\n]{1,300})`|\u201c([^\u201c\u201d\n]{1,300})\u201d|\B'([^'\n]{1,300})'\B"
)
_UUID = re.compile(r"(?<![0-9a-f])([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\b", re.I)
_LINE_MARK = re.compile(r"[-*\u2022] |[0-9]{1,4}[.)] |\[\w{0,10} ?\] |[\w -]{1,30}: ")


def plain(value: Any) -> str:
    """A scalar's one spelling."""
    if type(value) is int or (isinstance(value, str) and not value.endswith("0")):
        return str(value)
    text = value if isinstance(value, str) else jsontext.dumps(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text


def scalars(value: Any) -> Iterator[str]:
    return (plain(leaf) for leaf in jsontext.leaves(value) if leaf is not None and not isinstance(leaf, bool))


def values_in(text: str) -> Iterator[str]:
    """Everything that a reader could take from a text as one whole value. `T-1` is not among those of `T-12`."""
    found = [text]
    text = visible(text)
    for line in text.splitlines():
        line = line.strip()
        found += [line, line[mark.end() :].strip()] if (mark := _LINE_MARK.match(line)) else [line]
    found += ["".join(groups) for groups in _QUOTED.findall(text)]
    found += uuid_spellings(text)
    unspaced = [] if text.isascii() else _UNSPACED.sub(" ", text).split()
    for word in dict.fromkeys([*text.split(), *unspaced]):
        if len(word) <= _LONGEST:
            found += _readings(word)
    return (plain(value) if "." in value else value for value in found if 0 < len(value) <= _LONGEST)


def visible(text: str) -> str:
    """With spaces in place of what a reader does not see."""
    return _INVISIBLE.sub(" ", text)


def uuid_spellings(text: str) -> list[str]:
    """Each UUID in a text, with and without its dashes. Links often leave them out."""
    found = _UUID.findall(text) if len(text) >= 32 else []
    return [dash.join(parts).lower() for parts in found for dash in ("-", "")]


def _readings(word: str) -> list[str]:
    if word.isalnum():
        return [word]
    # 1,200 is one number, and holds neither 1 nor 200.
    pieces = [word] if _THOUSANDS.fullmatch(word) else [word, *_SEPARATORS.split(word)]
    readings = [piece.rstrip(_EDGES).lstrip(_EDGES[1:]) for piece in pieces]  # a leading dot belongs to a file name
    for reading in dict.fromkeys(readings):
        if not reading.isalnum() and "," not in reading:
            readings += _ids_within(reading)
    readings += [reading[1:] for reading in readings if reading.startswith(("#", "@"))]
    if "://" in word:
        # A web link's host is no id, but what follows task:// is.
        first = 3 if "http" in word.partition("://")[0] else 2
        readings += re.split(r"[/?&=#]", readings[0])[first:]
    return readings


def _ids_within(word: str) -> list[str]:
    """An id with no space between it and its label, its title or its path."""
    found = [match[2]] if (match := _EMPHASIS.fullmatch(word)) else []
    for pattern in (_GLUED_LABEL, _GLUED_TITLE, _GLUED_NUMBER):
        if match := pattern.fullmatch(word):
            found.append(match[1])
    # A file's path names that file alone, and none of its folders.
    if "/" in word and not _FILE_NAME.fullmatch(word):
        found += _ID_IN_A_PATH.findall(word)
    return found


def error_result(text: str) -> JsonObject:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def text_of(result: JsonObject) -> str:
    blocks = (block.get("resource", block) for block in result.get("content", ()))
    return "\n".join(block.get("text") or block.get("uri", "") for block in blocks if {"text", "uri"} & block.keys())


def data_of(result: JsonObject) -> Any:
    """What a rule sees of a result: its structured content, else its text parsed as JSON, else the text."""
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    try:
        return jsontext.loads(text_of(result))
    except ValueError:
        return text_of(result)


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
