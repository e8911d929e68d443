"""Separates a model's text into its answer, its reasoning, and the calls that it wrote out.

A call is run only if it stands in the answer as markup: never from reasoning, from code, or from prose about a tag.
"""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.chat.events import INVENTED_RESULT, MALFORMED, ONLY_REASONING, TRUNCATED, ProposedCall, read_arguments
from counterfoil.chat.text_calls.scanner import Scan, Scanner
from counterfoil.config.model import ToolFormat
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_OPENERS: dict[str, tuple[str, ...]] = {
    "hermes": ("<tool_call>",),
    "qwen_xml": ("<tool_call>", "<function="),
    "mistral": ("[TOOL_CALLS]",),
    "llama_json": ("<|python_tag|>",),
    "auto": ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>"),
}
_ANY_OPENER = re.compile("|".join(map(re.escape, _OPENERS["auto"])))
_RESULT_OPENERS = ("<tool_response>", "<tool_result>", "<function_results>", "[TOOL_RESULTS]")
_LLAMA_ENDS = ("<|eom_id|>", "<|eot_id|>")
_LLAMA_START = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?(?:"name"\s*:\s*"[^"]*"\s*,\s*)?"(?:parameters|arguments)"'
)
_NAME = re.compile(r"[\w.-]{1,128}")
_CALL_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Chat templates print values in this way.

_LOOKAHEAD = 200
"""How many characters after a tag decide whether it is markup, or only mentioned."""

# JSON, Qwen's XML on a line of its own, or Mistral's name and arguments.
_CALL_BODY = re.compile(r"""\s*(?:\[\s*)?\{\s*["']|\s*\n\s*<function=|\s*[\w.-]+\[(?:ARGS|CALL_ID)\]""")
_NAME_AND_ARGUMENTS = re.compile(r"\s*(?:<function=)?([\w.-]+)>?\s*(?:[({<]|$)")
# Punctuation, a lower-case word, or an empty pair of tags with more words after it.
_MORE_PROSE = re.compile(r"""[,.;:!?)…"'*/]|[ \t]+(?:[a-z(]|[-\u2013\u2014] )|</\w+>[ \t]*\S|[\w.-]*>[ \t]+\w""")
_CLOSES_AT_END_OF_LINE = re.compile(r"[^\n]*\w[^\n]*(?:</\w+>|\[/\w+\])[ \t]*(?:\n|$)")


@dataclass(frozen=True)
class _Surroundings:
    """The text on either side of a tag."""

    before: str
    """The last character before the tag, not counting spaces. Empty at the start of the reply."""
    after: str

    @property
    def starts_sentence(self) -> bool:
        if self.before == ":":  # In "The tag is: <tool_call>", the tag ends the sentence.
            return bool(self.after.strip())
        return self.before in ("", "\n", ".", "!", "?")

    @property
    def is_inside_sentence(self) -> bool:
        return not self.starts_sentence and bool(_MORE_PROSE.match(self.after))

    @property
    def opens_block(self) -> bool:
        if not self.starts_sentence:
            return False
        return not _MORE_PROSE.match(self.after) or bool(_CLOSES_AT_END_OF_LINE.match(self.after))


class TextReader:
    def __init__(
        self,
        tool_format: ToolFormat,
        tool_schemas: Mapping[str, JsonObject],
        thinks_first: bool | None,
        *,
        holds: bool = True,
    ) -> None:
        """`thinks_first` says whether the prompt has opened a reasoning block.

        If that is not known, a stray `</think>` voids the calls before it, and a reader that `holds` keeps text back.
        """
        self._holds = holds
        self.calls: list[ProposedCall] = []
        self.fault: Problem | None = None
        self.reasoning_tags = ("<think>", "</think>")
        """Those that the model uses."""
        self._format = tool_format
        self._schemas = tool_schemas
        self._thinks_first = thinks_first
        self._text: list[str] = []
        self._last_released = ""
        self._reasoning: list[str] = []
        self._scanner = Scanner()
        self._reading = self._read()

    def feed(self, text: str) -> tuple[str, str]:
        """The answer and the reasoning that are now certain, and have not been returned before."""
        self._scanner.add(text)
        with suppress(StopIteration):
            next(self._reading)
        if self._thinks_first is None and self._holds:
            return "", ""
        answer = "".join(self._text)
        reasoning = "".join(self._reasoning)
        self._last_released = self._last_character()
        self._text.clear()
        self._reasoning.clear()
        return answer, reasoning

    def close(self) -> tuple[str, str]:
        self._scanner.end()
        return self.feed("")

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        if self._thinks_first:
            yield from scanner.spaces()
            yield from scanner.takes("<think>")
            yield from self._think("</think>")
        yield from self._opening()
        while marker := (yield from scanner.upto(self._markers(), self._text.append)):
            if marker in _REASONING_TAGS:
                yield from self._later_thought(marker)
            elif marker == "</think>":
                yield from self._stray_closer()
            elif marker in "`~":
                yield from self._code(marker)
            elif marker in _RESULT_OPENERS:
                yield from self._result(marker)
            elif _opens_call((yield from self._surroundings()), self._schemas):
                yield from self._call(marker)
            else:
                self._text.append(marker)
        self._thinks_first = False

    def _surroundings(self) -> Scan[_Surroundings]:
        """Of the tag that has just been read."""
        after = yield from self._scanner.ahead(_LOOKAHEAD)
        return _Surroundings(self._last_character(), after)

    def _last_character(self) -> str:
        for piece in chain(reversed(self._text), [self._last_released]):
            trimmed = piece.rstrip(" \t")
            if trimmed:
                return trimmed[-1]
        return ""

    def _later_thought(self, opener: str) -> Scan[None]:
        """Reasoning that opens after some text, unless that text only mentions the tag."""
        closer = _REASONING_TAGS[opener]
        tag = yield from self._surroundings()
        if tag.is_inside_sentence:
            inside, found = yield from self._scanner.gather(closer)
            if not self._has_call(inside):
                self._text += [opener, inside, found or ""]
                return
            self._scanner.put_back(inside + (found or ""))
        yield from self._think(closer)

    def _stray_closer(self) -> Scan[None]:
        """The prompt had opened reasoning, so all before this was reasoning, and the calls drafted there are void."""
        if not self.calls and not self.fault and (yield from self._surroundings()).is_inside_sentence:
            self._text.append("</think>")
            return
        self._reasoning += self._text
        self._text.clear()
        self._last_released = ""
        self.calls = []
        self.fault = None
        self._thinks_first = False
        yield from self._scanner.spaces()
        yield from self._opening()

    def _result(self, opener: str) -> Scan[None]:
        """Only a tool can give a result. What the model writes after inventing one rests on it, and is dropped too."""
        tag = yield from self._surroundings()
        follows_call = self.calls and not tag.is_inside_sentence
        if not follows_call and not _opens_result(tag):
            self._text.append(opener)
            return
        if not self.calls:
            self.fault = self.fault or INVENTED_RESULT
        closers = ("</think>",) if self._thinks_first is None else ()
        _, closer = yield from self._scanner.gather(*closers)
        self._scanner.put_back(closer or "")

    def _has_call(self, text: str) -> bool:
        for tag in _ANY_OPENER.finditer(text):
            after = text[tag.end() : tag.end() + _LOOKAHEAD]
            before = text[max(tag.start() - 1, 0) : tag.start()]
            if _opens_call(_Surroundings(before, after), self._schemas):
                return True
        return False

    def _markers(self) -> tuple[str, ...]:
        closer = ("</think>",) if self._thinks_first is None else ()
        if self._format == "native":
            return closer
        return (*_OPENERS[self._format], *_RESULT_OPENERS, *_REASONING_TAGS, *closer, "`", "~")

    def _opening(self) -> Scan[None]:
        """What can stand only at the start: reasoning in any format, and Llama's bare JSON."""
        scanner = self._scanner
        lead = yield from scanner.spaces()
        for opener, closer in _REASONING_TAGS.items():
            if (yield from scanner.takes(opener)):
                yield from self._think(closer)
                lead = ""
        self._text.append(lead)
        if self._format in ("llama_json", "auto") and (yield from scanner.sees("{")):
            yield from self._llama(tagged=False)

    def _think(self, closer: str) -> Scan[None]:
        self._thinks_first = False
        self.reasoning_tags = (closer.replace("/", ""), closer)
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            self._reasoning.append(piece)

        is_closed = yield from self._scanner.upto((closer,), keep)
        if not is_closed and not self.calls and self._has_call("".join(pieces)):
            self.fault = self.fault or ONLY_REASONING
        yield from self._scanner.spaces()

    def _code(self, mark: str) -> Scan[None]:
        """A fence or an inline span is an example, whatever it holds."""
        opening = mark + (yield from self._scanner.run_of(mark))
        self._text.append(opening)
        if len(opening) >= 3:
            yield from self._fence(opening)
        elif mark == "`":
            span, marker = yield from self._scanner.gather(opening, "\n")
            if marker == opening and ("</think>" not in span or span == "</think>"):
                self._text += [span, marker]
            else:  # The backtick opened nothing.
                self._scanner.put_back(span + (marker or ""))

    def _fence(self, opening: str) -> Scan[None]:
        scanner = self._scanner
        on_first_line = True
        closer = ("</think>",) if self._thinks_first is None else ()
        while True:
            # On its first line, a fence can close anywhere. After that, only at the start of a line.
            markers = ("\n", *closer, opening) if on_first_line else ("\n", *closer)
            marker = yield from scanner.upto(markers, self._text.append)
            if not marker:
                return
            if marker == "</think>" and (self.calls or (yield from scanner.sees("\n"))):
                scanner.put_back(marker)  # Reasoning may leave a fence open.
                return
            self._text.append(marker)
            if marker == opening:
                return
            if marker == "\n":
                on_first_line = False
                if (yield from self._closes_fence(opening)):
                    return

    def _closes_fence(self, opening: str) -> Scan[bool]:
        """Reads the start of a line inside a fence."""
        indent = yield from self._scanner.run_of(" \t")
        marks = yield from self._scanner.run_of(opening[0])
        self._text += [indent, marks]
        if len(marks) < len(opening):
            return False
        following = yield from self._scanner.peek()
        return not following.isalpha()  # With a language after it, it opens an inner fence.

    def _call(self, opener: str) -> Scan[None]:
        if opener == "<tool_call>":
            yield from self._tagged()
        elif opener == "<function=":
            yield from self._function()
            gap = yield from self._scanner.spaces()
            if not (yield from self._scanner.takes("</tool_call>")):
                self._text.append(gap)
        elif opener == "[TOOL_CALLS]":
            yield from self._mistral()
        else:
            yield from self._llama(tagged=True)

    def _tagged(self) -> Scan[None]:
        """Hermes and Qwen: JSON or Qwen's XML, between <tool_call> tags."""
        scanner = self._scanner
        calls_before = len(self.calls)
        yield from scanner.spaces()
        if (yield from scanner.sees("{")):
            self._add((yield from self._json()))
            yield from scanner.spaces()
        while (yield from scanner.takes("<function=")):
            yield from self._function()
            yield from scanner.spaces()
        rest, marker = yield from scanner.gather("</tool_call>", "</think>")
        if marker == "</think>":
            scanner.put_back(marker)
        if rest or marker != "</tool_call>" or len(self.calls) == calls_before:
            self.fault = MALFORMED if marker else TRUNCATED

    def _function(self) -> Scan[None]:
        """Qwen's XML, after `<function=`."""
        scanner = self._scanner
        values = {}
        name, _ = yield from scanner.gather(">")
        yield from scanner.spaces()
        while (yield from scanner.takes("<parameter=")):
            key, _ = yield from scanner.gather(">")
            value = yield from self._parameter()
            if key in values or "\n<parameter=" in value:  # A closing tag is missing, so the value's end is a guess.
                self.fault = MALFORMED
            values[key] = value.removeprefix("\n").removesuffix("\n")
        rest, marker = yield from scanner.gather("</function>", "</tool_call>", "</think>")
        if marker and marker != "</function>":
            scanner.put_back(marker)
        if rest or marker != "</function>":
            self.fault = MALFORMED if marker else TRUNCATED
        else:
            name = name.strip()
            schema = self._schemas.get(name, {})
            self._add({"name": name, "arguments": _typed_arguments(values, schema)})

    def _parameter(self) -> Scan[str]:
        """It is not XML, so a value may hold the closing tag. The real one is followed by another tag."""
        scanner = self._scanner
        pieces: list[str] = []
        while marker := (yield from scanner.upto(("</parameter>",), pieces.append)):
            gap = yield from scanner.spaces()
            for follower in ("<parameter=", "</function>", "</tool_call>"):
                if (yield from scanner.sees(follower)):
                    return "".join(pieces)
            pieces += [marker, gap]
        return "".join(pieces)

    def _mistral(self) -> Scan[None]:
        """After `[TOOL_CALLS]`: a JSON list of calls, or one name and its arguments."""
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.sees("[")):
            listed = yield from self._json()
            for item in listed or [None]:
                self._add(item)
            return
        head, marker = yield from scanner.gather("[ARGS]", "{", "\n")
        name, _, call_id = head.strip().partition("[CALL_ID]")
        scanner.put_back("{" if marker == "{" else "")
        yield from scanner.spaces()
        if marker != "\n" and (yield from scanner.sees("{")):
            arguments = yield from self._json()
            self._add(None if arguments is None else {"name": name, "arguments": arguments, "id": call_id})
        else:
            self.fault = TRUNCATED if (yield from scanner.is_done()) else MALFORMED

    def _llama(self, *, tagged: bool) -> Scan[None]:
        """Untagged JSON is a call only if calls are all that the reply holds."""
        scanner = self._scanner
        lead = yield from scanner.spaces()
        written = [lead]  # Kept in case it turns out to be ordinary text.
        items = []
        fault = None
        while not fault and (yield from scanner.sees("{")):
            text, is_closed = yield from scanner.json_value()
            separator = yield from scanner.run_of("; \t\r\n")
            written += [text, separator]
            item = jsontext.embedded(text)
            items.append(item)
            if item is None and (tagged or len(items) > 1 or _LLAMA_START.match(text)):
                fault = yield from self._json_fault(is_closed=is_closed)
            elif not tagged and not self._is_bare_call(item):
                self._text += written
                return

        for end in _LLAMA_ENDS:
            if (yield from scanner.takes(end)):
                written.append(end)
        written.append((yield from scanner.spaces()))
        at_the_end = yield from scanner.is_done()
        if fault:
            self.fault = fault
        elif not items:
            self.fault = TRUNCATED if at_the_end else MALFORMED
        elif tagged or at_the_end:
            for item in items:
                self._add(item)
        else:
            self._text += written

    def _is_bare_call(self, item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        keys = item.keys() - {"type", "id"}
        if keys not in ({"name", "parameters"}, {"name", "arguments"}):
            return False
        return isinstance(item["name"], str) and (self._format == "llama_json" or item["name"] in self._schemas)

    def _json(self) -> Scan[Any]:
        """None, with the fault noted, unless it is whole and valid. It is never repaired."""
        text, is_closed = yield from self._scanner.json_value()
        value = jsontext.embedded(text)
        if value is None:
            self.fault = yield from self._json_fault(is_closed=is_closed)
        return value

    def _json_fault(self, *, is_closed: bool) -> Scan[Problem]:
        """For JSON that cannot be parsed. It was cut off if it is still open where the text ends."""
        if not is_closed and (yield from self._scanner.is_done()):
            return TRUNCATED
        return MALFORMED

    def _add(self, item: Any) -> None:
        name = item.get("name") if isinstance(item, dict) else None
        # Arguments beside the name, and not under it, must not be taken for none.
        if not isinstance(name, str) or not _NAME.fullmatch(name) or item.keys() - _CALL_KEYS:
            self.fault = self.fault or MALFORMED
            return
        arguments = read_arguments(item.get("arguments", item.get("parameters")))
        call_id = item["id"] if isinstance(item.get("id"), str) else ""
        self.calls.append(ProposedCall(name, arguments, call_id))


def _opens_call(tag: _Surroundings, tools: Container[str]) -> bool:
    """True for a broken call too, so that the model is asked to write it again."""
    named = _NAME_AND_ARGUMENTS.match(tag.after)
    if named and named[1] in tools:
        return True
    return tag.opens_block or bool(_CALL_BODY.match(tag.after))


def _opens_result(tag: _Surroundings) -> bool:
    return tag.opens_block or bool(_CALL_BODY.match(tag.after))


def _typed_arguments(texts: Mapping[str, str], schema: JsonObject) -> JsonObject:
    """Qwen's XML has no quoting, so only the schema says that 007 is a string and 5 a number."""
    return {name: _typed_value(text, schema, name) for name, text in texts.items()}


def _typed_value(text: str, schema: JsonObject, name: str) -> Any:
    declarations = schemas.locate(schema, (name,))
    if not declarations:
        return text
    literal = _PYTHON_LITERALS.get(text.strip(), text)
    with suppress(ValueError, TypeError):  # It then stays text, and validation tells the model what is wrong.
        if not any(schemas.allows_string(schema, declared) for declared in declarations):
            return jsontext.loads(literal)
        if literal == "null" and schemas.fits(schema, (name,), None):
            return None
    return text
