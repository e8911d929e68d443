"""Scans text that is still arriving, so that no result depends on where the text was cut into chunks.

A method that returns a `Scan` is a generator, to be called with `yield from`. It yields whenever it needs more text,
and whoever drives it calls `add` or `end` and then resumes it.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Scan = Generator[None, None, _T]
Sink = Callable[[str], object]


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._ended = True

    def put_back(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0

    def upto(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Passes text to `sink` until one of `markers`, which it takes and returns. Returns None at the end.

        No marker may contain another.
        """
        while not (match := _any_of(markers).search(self._text, self._at)):
            if self._ended:
                sink(self._take(len(self._text)))
                return None
            sink(self._take(self._start_of_partial(markers)))
            yield
        sink(self._take(match.start()))
        return self._take(match.end())

    def gather(self, *markers: str) -> Scan[tuple[str, str | None]]:
        """Like `upto`, but returns the text as well as the marker."""
        pieces: list[str] = []
        marker = yield from self.upto(markers, pieces.append)
        return "".join(pieces), marker

    def sees(self, literal: str) -> Scan[bool]:
        """Whether `literal` comes next. It is not taken."""
        while not self._ended:
            rest = self._text[self._at : self._at + len(literal)]
            if len(rest) == len(literal) or not literal.startswith(rest):
                break
            yield
        return self._text.startswith(literal, self._at)

    def takes(self, literal: str) -> Scan[bool]:
        """Takes `literal` if it comes next."""
        found = yield from self.sees(literal)
        if found:
            self._at += len(literal)
        return found

    def run_of(self, characters: str) -> Scan[str]:
        """Takes as many of `characters` as come next."""
        pieces = []
        while True:
            end = self._at
            while end < len(self._text) and self._text[end] in characters:
                end += 1
            pieces.append(self._take(end))
            if end < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Scan[str]:
        return self.run_of(" \t\r\n")

    def next_character(self) -> Scan[str]:
        """Empty at the end."""
        if (yield from self.is_done()):
            return ""
        return self._take(self._at + 1)

    def peek(self) -> Scan[str]:
        if (yield from self.is_done()):
            return ""
        return self._text[self._at]

    def ahead(self, length: int) -> Scan[str]:
        """The next `length` characters, or all that are left. They are not taken."""
        while len(self._text) - self._at < length and not self._ended:
            yield
        return self._text[self._at : self._at + length]

    def is_done(self) -> Scan[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at == len(self._text)

    def json_value(self) -> Scan[tuple[str, bool]]:
        """The object or array that starts here, and whether it closes. Outside a string, a tag ends it early."""
        pieces: list[str] = []
        depth = 0
        while marker := (yield from self.upto(('"', "{", "}", "[", "]", "<"), pieces.append)):
            if marker == "<":
                self.put_back(marker)
                break
            pieces.append(marker)
            if marker == '"':
                yield from self._rest_of_string(pieces.append)
                continue
            depth += 1 if marker in "{[" else -1
            if depth == 0:
                return "".join(pieces), True
        return "".join(pieces), False

    def _rest_of_string(self, sink: Sink) -> Scan[None]:
        while (marker := (yield from self.upto(('"', "\\"), sink))) == "\\":
            sink(marker + (yield from self.next_character()))
        sink(marker or "")

    def _take(self, end: int) -> str:
        taken = self._text[self._at : end]
        self._at = end
        return taken

    def _start_of_partial(self, markers: tuple[str, ...]) -> int:
        """Where the text's tail could still become a marker."""
        longest = max(map(len, markers), default=1)
        first = max(self._at, len(self._text) - longest + 1)
        for start in range(first, len(self._text)):
            tail = self._text[start:]
            if any(marker.startswith(tail) for marker in markers):
                return start
        return len(self._text)
