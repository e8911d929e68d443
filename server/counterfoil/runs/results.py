"""How a call ended, going by the result that a client's messages report."""

import re
from collections.abc import Sequence
from itertools import islice

from counterfoil import jsontext
from counterfoil.calls.answers import reported_error
from counterfoil.calls.states import Status
from counterfoil.jsontext import JsonObject
from counterfoil.redaction import words
from counterfoil.runs.messages import ToolCall

_ERROR_STARTS = (
    r"\W{0,3}(?:\w*error|\w*exception|fatal|failed|failure|traceback|unable to|could not|cannot|permission denied)\b",
    r"\W{0,3}(?:tool (?:call |execution )?(?:error|failed)|mcp error|an error occurred)\b",
    r"\W{0,3}(?:(?:http )?[45][0-9]{2}\W{1,3})?(?:not found|unauthori[sz]ed|forbidden|bad request|too many requests)\b",
    r"\W{0,3}(?:(?:http )?5[0-9]{2}\W{1,3})?(?:internal server error|service unavailable|bad gateway|access denied)\b",
    r"\W{0,3}(?:(?:request|operation|connection) )?timed out\b",
)
_FLAGS = ("error", "isError", "is_error")
_BAD_STATES = {
    "error": "error",
    "failed": "fail",
    "failure": "fail",
    "rejected": "reject",
    "denied": "den",
    "declined": "declin",
}


def reported_status(call: ToolCall, is_action: bool, error_patterns: Sequence[str]) -> Status:
    if call.result is None:
        return Status.UNKNOWN
    text = call.result.strip()
    if ours := reported_error(text):  # the client's tools may be a gateway's
        return ours[0]
    is_error = call.is_error or _is_error(text, call if is_action else None, error_patterns)
    return Status.FAILED if is_error else Status.SUCCEEDED


def _is_error(text: str, action: ToolCall | None, patterns: Sequence[str]) -> bool:
    """Clients wrap a result in many ways: as a JSON string, as a block of text, as a list of them, or as MCP does."""
    if _starts_like(text := text.strip(), patterns):
        return True
    try:
        data = jsontext.loads(text) if text[:1] in ('"', "{", "[") else None
    except ValueError:
        data = None
    if data is None:
        return _starts_like(text, _ERROR_STARTS)
    if isinstance(data, dict):
        if any(map(data.get, _FLAGS)) or (action and _says_no(action, data)):
            return True
        if data.keys() == {"content"}:
            data = data["content"]
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, dict):
        if first.get("type") != "text":  # {"exception": "..."} starts like an error, and {"failed": 0} does not
            return any(value and _starts_like(key, _ERROR_STARTS) for key, value in islice(first.items(), 1))
        first = first.get("text")
    return isinstance(first, str) and _is_error(first, action, patterns)


def _starts_like(text: str, patterns: Sequence[str]) -> bool:
    return any(re.match(pattern, text[:500], re.IGNORECASE) for pattern in patterns)


def _says_no(call: ToolCall, data: JsonObject) -> bool:
    """The ways in which common APIs report a failure. In a look-up's result they may describe the record."""
    intended = " ".join([call.name, jsontext.dumps(call.arguments)]).lower()  # reject_order leaves one "rejected"
    for key, value in data.items():
        name = "".join(words(key[:40]))
        if (
            (name in ("ok", "success", "result") and value is False)
            or (
                name in ("errors", "errormessage", "errormessages", "exitcode", "returncode") and value and value != "0"
            )
            or (
                name in ("status", "statuscode")
                and isinstance(value, int)
                and 400 <= value < 600
                and str(value) not in intended
            )
            or (name == "status" and any(_BAD_STATES.get(w, "") not in intended for w in words(str(value)[:40])))
        ):
            return True
    return False
