"""How the gateway's own errors appear in a result's text, and what each code says of the call."""

from counterfoil.outcomes.states import Status

_STATUS_OF_CODE = {
    **dict.fromkeys(("outcome_unknown", "effect_not_confirmed"), Status.UNKNOWN),
    "approval_pending": Status.AWAITING_APPROVAL,
    "call_in_progress": Status.RUNNING,
    **dict.fromkeys(("approval_denied", "approval_expired"), Status.DENIED),
}
EARLIER_RESULT = "\n\nThe earlier call's result:\n"


def error_text(code: str, message: str) -> str:
    """A transcript keeps only a result's text, so the code goes there too."""
    return f"[counterfoil: {code}] {message}"


def status_of_code(code: str) -> Status:
    return _STATUS_OF_CODE.get(code, Status.REFUSED)
