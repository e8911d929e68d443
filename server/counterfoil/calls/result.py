"""What a caller gets back: the `CallResult`, and the wording of the errors that several steps share.

Error messages are written for the model that made the call, so each says whether anything was sent and what to do next.
"""

from dataclasses import dataclass, replace
from datetime import datetime

from counterfoil.calls.call import Call
from counterfoil.errors import Problem, Refusal
from counterfoil.outcomes.gateway_errors import EARLIER_RESULT, error_text, status_of_code
from counterfoil.outcomes.states import Status
from counterfoil.receipts.verify import receipt_block
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result, text_of

MAX_EARLIER_OUTPUT = 20_000
HTTP_STATUS = "counterfoil/http-status"
_RESERVED_META = ("counterfoil/", "io.modelcontextprotocol/")


@dataclass(frozen=True)
class CallError:
    code: str
    message: str


@dataclass(frozen=True)
class Decision:
    """An approver's answer to a held call."""

    kind: str
    time: datetime
    note: str | None


@dataclass(frozen=True)
class EarlierCall:
    """The call that a `duplicate_call` repeats."""

    call_id: str
    receipt: str | None
    salt: str | None


@dataclass(slots=True)
class CallResult:
    """What came of a call. Each endpoint renders it in its own protocol."""

    call_id: str
    output: JsonObject
    """The tool's `content`, `structuredContent` and `isError`. Where it gave none, this holds the gateway's error."""
    error: CallError | None = None
    """Set where the gateway refused the call, or cannot vouch for its outcome."""
    receipt: str | None = None
    salt: str | None = None
    is_replay: bool = False
    """Nothing was sent. This is the result of an earlier call, given again."""
    decision: Decision | None = None
    earlier: EarlierCall | None = None

    @property
    def status(self) -> Status:
        if self.error:
            return status_of_code(self.error.code)
        return Status.FAILED if self.output["isError"] else Status.SUCCEEDED

    def with_earlier_output(self, earlier: JsonObject) -> "CallResult":
        """Appends an earlier call's output to a refusal, in one block: some clients show the model only the first."""
        text = text_of(earlier) or jsontext.dumps(earlier.get("structuredContent") or "(no output)")
        if len(text) > MAX_EARLIER_OUTPUT:
            text = text[:MAX_EARLIER_OUTPUT] + "\u2026"
        block = {"type": "text", "text": text_of(self.output) + EARLIER_RESULT + text}
        return replace(self, output=self.output | {"content": [block]})


def result_of(
    call: Call, output: JsonObject | None = None, salt: str | None = None, *, show_receipt: bool = False
) -> CallResult:
    """With no `output`, the call's own error takes its place."""
    error = None
    if call.code:
        error = CallError(call.code, jsontext.scrub_text(call.message or ""))
        output = output or error_result(error_text(error.code, error.message))
    assert output is not None, "a call with no output has an error code"
    if not call.receipt:
        return CallResult(call.id, output, error)
    if show_receipt:
        output = output | {"content": [*output["content"], receipt_block(call.id)]}
    return CallResult(call.id, output, error, call.receipt, salt)


def as_delivered(output: JsonObject, objects_only: bool) -> JsonObject:
    """A source's output exactly as the caller will get it, since that is what the receipt must cover."""
    delivered = dict(output)
    delivered["content"] = list(map(_without_null_meta, output["content"]))
    meta = foreign_meta(delivered.pop("_meta", None))
    if meta:
        delivered["_meta"] = meta
    if objects_only and not isinstance(output.get("structuredContent", {}), dict):
        text = jsontext.dumps(delivered.pop("structuredContent"))
        delivered["content"] = delivered["content"] or [{"type": "text", "text": text}]
    return delivered


def http_status_of(output: JsonObject) -> int | None:
    """For an output that `as_delivered` has cleaned, so that its source cannot have written this."""
    status: int | None = output.get("_meta", {}).get(HTTP_STATUS)
    return status


def foreign_meta(meta: JsonObject | None) -> JsonObject:
    """`_meta` without our keys, which a source could forge, or the protocol's, which describe only one hop."""
    if not meta:
        return {}
    return {key: value for key, value in meta.items() if not key.lower().startswith(_RESERVED_META)}


def _without_null_meta(block: JsonObject) -> JsonObject:
    """The SDK drops null `_meta` values when it sends a result."""
    block = dict(block)
    if "resource" in block:
        block["resource"] = _without_null_meta(block["resource"])
    if "_meta" in block:
        block["_meta"] = {key: value for key, value in block["_meta"].items() if value is not None}
    return block


def source_unavailable(call: Call, reason: str) -> Refusal:
    message = f"The source of {call.tool} is unavailable: {reason}. Nothing was sent. Try again later."
    return Refusal("source_unavailable", message)


def storage_unavailable() -> Refusal:
    return Refusal(
        "storage_unavailable",
        "The gateway cannot record calls just now, or check what came of an earlier try. Nothing was sent this time. "
        "Try again later.",
    )


def outcome_unknown(call: Call, reason: str, code: str = "outcome_unknown") -> Problem:
    if not call.has_effect:
        return Problem("outcome_unknown", f"{call.tool} gave no result: {reason}. It is safe to try again.")
    return Problem(
        code,
        f"The outcome of {call.tool} is unknown: {reason}. It may or may not have taken effect. Do not say that it "
        f"worked, and do not send it again: look the record up, or tell the user to check call {call.id}.",
    )


def ungrounded_argument(path: str, value: str) -> Refusal:
    shown = jsontext.dumps(value) if len(value) <= 200 else "That value"
    return Refusal(
        "ungrounded_argument",
        f"{shown} ({path}) has not come from any tool's result or from the user. "
        "Nothing was sent. Look the record up first, and use the id that the look-up returns.",
    )


def utc_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
