"""Separates a model's text into answer, reasoning, and the calls that it wrote out. Only the answer can act."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from counterfoil.chat import mentions, text_values
from counterfoil.chat.output import ProposedCall, invented_result, malformed, only_reasoning, truncated
from counterfoil.chat.scanner import Scanner, Step
from counterfoil.config.model import ToolFormat
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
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


class TextReader:
    def __init__(
        self,
        tool_format: ToolFormat,
        schemas: Mapping[str, JsonObject],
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
        self._format, self._schemas, self._thinks_first = tool_format, schemas, thinks_first
        self._text: list[str] = []
        self._last_released = ""
        self._reasoning: list[str] = []
        self._scanner = Scanner()
        self._steps = self._read()

    def feed(self, text: str) -> tuple[str, str]:
        """The answer and the reasoning that are now certain, and have not been returned before."""
        self._scanner.add(text)
        with suppress(StopIteration):
            next(self._steps)
        if self._thinks_first is None and self._holds:
            return "", ""
        released = "".join(self._text), "".join(self._reasoning)
        self._last_released = self._last_character()
        self._text.clear()
        self._reasoning.clear()
        return released

    def close(self) -> tuple[str, str]:
        self._scanner.end()
        return self.feed("")

    def _read(self) -> Step[None]:
        scanner = self._scanner
        if self._thinks_first:
            yield from scanner.spaces()
            yield from scanner.takes("<think>")
            yield from self._think("</think>")
        yield from self._opening()
        while marker := (yield from scanner.upto(self._markers(), self._text.append)):
            if marker in _THOUGHTS:
                yield from self._later_thought(marker)
            elif marker == "</think>":
                yield from self._stray_closer()
            elif marker in "`~":
                yield from self._code(marker)
            elif marker in _RESULT_OPENERS:
                yield from self._result(marker)
            elif mentions.opens_call((yield from self._surroundings()), self._schemas):
                yield from self._call(marker)
            else:
                self._text.append(marker)
        self._thinks_first = False

    def _surroundings(self) -> Step[mentions.Surroundings]:
        """Of the tag that has just been read."""
        after = yield from self._scanner.ahead(mentions.LOOKAHEAD)
        return mentions.Surroundings(self._last_character(), after)

    def _last_character(self) -> str:
        for piece in chain(reversed(self._text), [self._last_released]):
            trimmed = piece.rstrip(" \t")
            if trimmed:
                return trimmed[-1]
        return ""

    def _later_thought(self, opener: str) -> Step[None]:
        """Reasoning that opens after some text, unless that text only mentions the tag."""
        closer = _THOUGHTS[opener]
        tag = yield from self._surroundings()
        if tag.is_inside_sentence:
            inside, found = yield from self._scanner.gather(closer)
            if not self._has_call(inside):
                self._text += [opener, inside, found or ""]
                return
            self._scanner.put_back(inside + (found or ""))
        yield from self._think(closer)

    def _stray_closer(self) -> Step[None]:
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

    def _result(self, opener: str) -> Step[None]:
        """Only a tool can give a result. What the model writes after inventing one rests on it, and is dropped too."""
        tag = yield from self._surroundings()
        follows_call = self.calls and not tag.is_inside_sentence
        if not follows_call and not mentions.opens_result(tag):
            self._text.append(opener)
            return
        if not self.calls:
            self.fault = self.fault or invented_result()
        closers = ("</think>",) if self._thinks_first is None else ()
        _, closer = yield from self._scanner.gather(*closers)
        self._scanner.put_back(closer or "")

    def _has_call(self, text: str) -> bool:
        for tag in _ANY_OPENER.finditer(text):
            after = text[tag.end() : tag.end() + mentions.LOOKAHEAD]
            before = text[max(tag.start() - 1, 0) : tag.start()]
            if mentions.opens_call(mentions.Surroundings(before, after), self._schemas):
                return True
        return False

    def _markers(self) -> tuple[str, ...]:
        closer = ("</think>",) if self._thinks_first is None else ()
        if self._format == "native":
            return closer
        return (*_OPENERS[self._format], *_RESULT_OPENERS, *_THOUGHTS, *closer, "`", "~")

    def _opening(self) -> Step[None]:
        """What can stand only at the start: reasoning in any format, and Llama's bare JSON."""
        scanner = self._scanner
        lead = yield from scanner.spaces()
        for opener, closer in _THOUGHTS.items():
            if (yield from scanner.takes(opener)):
                yield from self._think(closer)
                lead = ""
        self._text.append(lead)
        if self._format in ("llama_json", "auto") and (yield from scanner.sees("{")):
            yield from self._llama(tagged=False)

    def _think(self, closer: str) -> Step[None]:
        self._thinks_first = False
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            self._reasoning.append(piece)

        is_closed = yield from self._scanner.upto((closer,), keep)
        if not is_closed and not self.calls and self._has_call("".join(pieces)):
            self.fault = self.fault or only_reasoning()
        yield from self._scanner.spaces()

    def _code(self, mark: str) -> Step[None]:
        """A fence or an inline span is an example, whatever it holds."""
        opening = mark + (yield from self._scanner.run_of(mark))
        self._text.append(opening)
        if len(opening) >= 3:
            yield from self._fence(opening)
        elif mark == "`":
            span, marker = yield from self._scanner.gather(opening, "\n")
            if marker == opening and ("</think>" not in span or span == "</think>"):
                self._text += [span, marker]
            else:  # it was a stray one
                self._scanner.put_back(span + (marker or ""))

    def _fence(self, opening: str) -> Step[None]:
        scanner, mark, on_first_line = self._scanner, opening[0], True
        closer = ("</think>",) if self._thinks_first is None else ()
        while marker := (yield from scanner.upto(("\n", *closer, *[opening] * on_first_line), self._text.append)):
            if marker == "</think>":
                if self.calls or (yield from scanner.sees("\n")):  # reasoning may leave a fence open
                    return scanner.put_back(marker)
                self._text.append(marker)
            elif marker == opening:
                return self._text.append(marker)
            else:
                on_first_line, indent = False, (yield from scanner.run_of(" \t"))
                self._text += [marker, indent, (run := (yield from scanner.run_of(mark)))]
                # With a language after it, it opens an inner fence.
                if len(run) >= len(opening) and not (yield from scanner.peek()).isalpha():
                    return None
        return None

    def _call(self, opener: str) -> Step[None]:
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

    def _tagged(self) -> Step[None]:
        """Hermes and Qwen: JSON or Qwen's XML, between <tool_call> tags."""
        scanner, before = self._scanner, len(self.calls)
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
        if rest or marker != "</tool_call>" or len(self.calls) == before:
            self.fault = malformed() if marker else truncated()

    def _function(self) -> Step[None]:
        scanner, values = self._scanner, {}
        name, _ = yield from scanner.gather(">")
        yield from scanner.spaces()
        while (yield from scanner.takes("<parameter=")):
            key, _ = yield from scanner.gather(">")
            value = yield from self._parameter()
            if key in values or "\n<parameter=" in value:  # a closing tag is missing, so the value's end is a guess
                self.fault = malformed()
            values[key] = value.removeprefix("\n").removesuffix("\n")
        rest, marker = yield from scanner.gather("</function>", "</tool_call>", "</think>")
        if marker and marker != "</function>":
            scanner.put_back(marker)
        if rest or marker != "</function>":
            self.fault = malformed() if marker else truncated()
        else:
            schema = self._schemas.get(name := name.strip(), {})
            self._add({"name": name, "arguments": text_values.typed(values, schema)})

    def _parameter(self) -> Step[str]:
        """It is not XML, so a value may hold the closing tag. The real one is followed by another tag."""
        scanner, pieces = self._scanner, list[str]()
        while marker := (yield from scanner.upto(("</parameter>",), pieces.append)):
            gap = yield from scanner.spaces()
            for follower in ("<parameter=", "</function>", "</tool_call>"):
                if (yield from scanner.sees(follower)):
                    return "".join(pieces)
            pieces += [marker, gap]
        return "".join(pieces)

    def _mistral(self) -> Step[None]:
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
            self.fault = truncated() if (yield from scanner.is_done()) else malformed()

    def _llama(self, *, tagged: bool) -> Step[None]:
        """Untagged JSON is a call only if calls are all that the reply holds."""
        scanner, written, items = self._scanner, [(yield from self._scanner.spaces())], []
        fault = None
        while not fault and (yield from scanner.sees("{")):
            text, closed = yield from scanner.json_value()
            items.append(item := jsontext.embedded(text))
            written += [text, (yield from scanner.run_of("; \t\r\n"))]
            if item is None and (tagged or len(items) > 1 or _LLAMA_START.match(text)):
                fault = malformed() if closed or not (yield from scanner.is_done()) else truncated()
            elif not (tagged or self._is_bare_call(item)):
                return self._text.extend(written)
        for end in _LLAMA_ENDS:
            written += [end] * (yield from scanner.takes(end))
        written.append((yield from scanner.spaces()))
        at_the_end = yield from scanner.is_done()
        if fault or not items:
            self.fault = fault or (truncated() if at_the_end else malformed())
        elif tagged or at_the_end:
            for item in items:
                self._add(item)
        else:
            self._text += written
        return None

    def _is_bare_call(self, item: Any) -> bool:
        if not isinstance(item, dict) or item.keys() - {"type", "id"} not in (
            {"name", "parameters"},
            {"name", "arguments"},
        ):
            return False
        return isinstance(item["name"], str) and (self._format == "llama_json" or item["name"] in self._schemas)

    def _json(self) -> Step[Any]:
        """None, with the fault noted, unless it is whole and valid. It is never repaired."""
        text, closed = yield from self._scanner.json_value()
        if (value := jsontext.embedded(text)) is None:
            self.fault = malformed() if closed or not (yield from self._scanner.is_done()) else truncated()
        return value

    def _add(self, item: Any) -> None:
        name = item.get("name") if isinstance(item, dict) else None
        # Arguments beside the name, and not under it, must not be taken for none.
        if not isinstance(name, str) or not _NAME.fullmatch(name) or item.keys() - text_values.CALL_KEYS:
            self.fault = self.fault or malformed()
            return
        arguments = text_values.arguments_of(item.get("arguments", item.get("parameters")))
        self.calls.append(ProposedCall(name, arguments, item["id"] if isinstance(item.get("id"), str) else ""))
