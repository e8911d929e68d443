"""Finds the exit code that a tool reports for its command, among codes that the command's own output mentions."""

import re

from counterfoil.outcomes.phrases import any_of

_EDGE = 2000  # a tool reports the code before the output or after it
_CODE = r"(-?[0-9]{1,10})\b"
_LINE_START = r"(?:^|\n)[^\w\n]{0,4}(?:error: )?"
_LABEL = r"(?:exit|return)[ _]?(?:code|status)"

_HINT = re.compile("exit|return|rc|code|status")
_OUTPUT_STARTS = any_of(r"(?:^|\n)[^\w\n]{0,4}(?:output|stdout|stderr)\b")
_LABELLED = any_of(
    rf"{_LINE_START}(?:(?:process|command) )?(?:exit[ _]?(?:code|status)|return[ _]?code)\W{{1,5}}?{_CODE}",
    rf"{_LINE_START}(?:exit|rc)[:=] ?{_CODE}",
    rf'(?:^|\n)\{{"chunk_id":[^\n]{{0,100}}?,"exit_code":{_CODE}',  # as a script of Codex's prints a command's result
    rf"<(?:exit[_-]?code|return_?code)>{_CODE}",
)
_ANNOUNCED = any_of(
    rf"{_LINE_START}(?:the )?(?:command|process|script|program)\b[^\n]{{0,200}}?"
    rf"(?:{_LABEL}|\brc|(?:exited|failed|finished|completed|ended)(?: with)?(?: code| status)?)"
    r"[ :=(]{1,3}(-?[12]?[0-9]{1,2})\b(?! ?[a-z]+s\b)"  # under 300: an HTTP status is no exit code
)
_MENTIONED = any_of(
    rf"\b(?:with|returned) (?:an? )?(?:non-?zero )?{_LABEL}:? {_CODE}",
    rf"\bexited (?:with )?(?:code |status )?{_CODE}",
    rf"[(\[](?:exit|{_LABEL}|rc)[:= ] ?{_CODE}[)\],]",
    rf"\b(?:exit[ _]?code|returncode)[(=]{_CODE}",
    rf"\bexit (?:status|code):? {_CODE}\.?(?:\n|$)",
)


def may_have_code(text: str) -> bool:
    """A quick test that spares most results the search."""
    return bool(_HINT.search(_edges(text).lower()))


def reported_code(text: str) -> int | None:
    """From a line that is there to give the code. One above the output counts first, and otherwise the last."""
    text = _edges(text)
    output = _OUTPUT_STARTS.search(text)
    header = text[: output.start()] if output else ""
    for place in (header, text):
        for pattern in (_LABELLED, _ANNOUNCED):
            code = _last_code(pattern, place)
            if code is not None:
                return code
    return None


def mentioned_code(text: str) -> int | None:
    """From a sentence in the last or first lines. In between, it is the command's own output."""
    tail = "\n".join(text[-500:].splitlines()[-2:])
    head = "\n".join(text[:500].splitlines()[:3])
    code = _last_code(_MENTIONED, tail)
    return _last_code(_MENTIONED, head) if code is None else code


def _edges(text: str) -> str:
    return text if len(text) <= 2 * _EDGE else f"{text[:_EDGE]} {text[-_EDGE:]}"


def _last_code(pattern: re.Pattern[str], text: str) -> int | None:
    codes = [group for found in pattern.finditer(text) for group in found.groups() if group]
    return int(codes[-1]) if codes else None
