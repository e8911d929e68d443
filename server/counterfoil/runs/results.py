"""How a call ended, going by the result that a client's messages report."""

import re
from collections.abc import Sequence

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
    data = jsontext.embedded(text)
    flagged = isinstance(data, dict) and (
        data.get("error") or data.get("isError") or (is_action and _says_no(call, data))
    )
    starts_so = any(re.match(pattern, text[:500], re.IGNORECASE) for pattern in (*_ERROR_STARTS, *error_patterns))
    return Status.FAILED if call.is_error or flagged or starts_so else Status.SUCCEEDED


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
