"""What a caller is told."""

from dataclasses import replace
from datetime import datetime

from counterfoil.calls.call import Call
from counterfoil.errors import Problem, Refusal
from counterfoil.outcomes.gateway_errors import EARLIER_RESULT, error_text, status_of_code
from counterfoil.outcomes.states import Status
from counterfoil.receipts.verify import approval_notice_start, receipt_block
from counterfoil.sources.base import error_result
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import text_of

_LONGEST_EARLIER_RESULT = 20_000
_UNANSWERED = "did not finish: it asked for input, but"
_RESERVED = ("counterfoil/", "io.modelcontextprotocol/")


def foreign_meta(meta: JsonObject | None) -> JsonObject:
    """Without our keys, which a source could forge, or the protocol's, which describe one hop."""
    return {key: value for key, value in (meta or {}).items() if not key.lower().startswith(_RESERVED)}


def as_delivered(result: JsonObject, objects_only: bool) -> JsonObject:
    """A source's result as the caller will get it, which is what a receipt must cover."""
    delivered = {key: value for key, value in result.items() if key != "_meta"}
    delivered["content"] = [_without_null_meta(block) for block in result["content"]]
    if meta := foreign_meta(result.get("_meta")):
        delivered["_meta"] = meta
    if objects_only and not isinstance(result.get("structuredContent", {}), dict):
        text = jsontext.dumps(delivered.pop("structuredContent"))
        delivered["content"] = delivered["content"] or [{"type": "text", "text": text}]
    return delivered


def answer(call: Call, result: JsonObject | None, salt: str | None = None, *, show_receipt: bool = False) -> JsonObject:
    meta: JsonObject = {"counterfoil/call": call.id}
    if call.code:
        message = jsontext.scrub_text(call.message or "")
        meta["counterfoil/error"] = {"code": call.code, "message": message}
        result = result or error_result(error_text(call.code, message))
    assert result is not None, "a call with no result has a code"
    if call.receipt:
        meta["counterfoil/receipt"] = call.receipt
        if salt:
            meta["counterfoil/salt"] = salt
        if show_receipt:
            result = result | {"content": [*result["content"], receipt_block(call.id)]}
    return result | {"_meta": result.get("_meta", {}) | meta}


def status_of(answer: JsonObject) -> Status:
    """What a caller can tell of a call from its answer."""
    if error := answer["_meta"].get("counterfoil/error"):
        return status_of_code(error["code"])
    return Status.FAILED if answer["isError"] else Status.SUCCEEDED


def unavailable(call: Call, reason: str) -> Refusal:
    message = f"The source of {call.tool} is unavailable: {reason}. Nothing was sent. Try again later."
    return Refusal("source_unavailable", message)


def unknown(call: Call, reason: str, code: str = "outcome_unknown") -> Problem:
    if not call.has_effect:
        return Problem("outcome_unknown", f"{call.tool} gave no result: {reason}. It is safe to try again.")
    return Problem(
        code,
        f"The outcome of {call.tool} is unknown: {reason}. It may or may not have taken effect. Do not say that it "
        f"worked, and do not send it again: look the record up, or tell the user to check call {call.id}.",
    )


def unanswered(call: Call, reason: str) -> JsonObject:
    """The result of a call whose source asked a question that nobody answered."""
    return error_result(f"{call.tool} {_UNANSWERED} {reason}.")


def is_unanswered(call: Call, result: JsonObject) -> bool:
    return bool(result["isError"]) and text_of(result).startswith(f"{call.tool} {_UNANSWERED}")


def cannot_record() -> Refusal:
    return Refusal(
        "storage_unavailable",
        "The gateway cannot record calls just now, or check what came of an earlier try. Nothing was sent this time. "
        "Try again later.",
    )


def ungrounded(path: str, value: str) -> Refusal:
    shown = jsontext.dumps(value) if len(value) <= 200 else "That value"
    return Refusal(
        "ungrounded_argument",
        f"{shown} ({path}) has not come from any tool's result or from the user. "
        "Nothing was sent. Look the record up first, and use the id that the look-up returns.",
    )


def pending(call: Call) -> Problem:
    later = " The same call, made later, gets the decision." if call.hold else ""
    return Problem(
        "approval_pending",
        f"{call.tool} has not been done: call {call.id} is waiting for a person's approval. Tell the user that it is "
        f"waiting, and do not say that it is done.{later}",
    )


def denied(call: Call, note: str | None) -> Refusal:
    reason = f" They said: {note}" if note else ""
    message = f"An approver denied {call.tool} at {_time(clock.now())}. Nothing was sent. Do not try again.{reason}"
    return Refusal("approval_denied", message)


def approval_notice(call: Call, decision: JsonObject) -> JsonObject:
    """For a repeat that may come hours later, and must not pass for a new action."""
    note = f" The approver said: {decision['note']}" if decision["note"] else ""
    text = f"{_time(decision['time'])}, and was sent then. This is what came of it; nothing was sent again.{note}"
    return {"type": "text", "text": approval_notice_start(call.id) + text}


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def with_earlier_result(refused: JsonObject, earlier: JsonObject) -> JsonObject:
    """In the same block, since some clients show the model only the first."""
    text = text_of(earlier) or jsontext.dumps(earlier.get("structuredContent") or "(no output)")
    cut = text[:_LONGEST_EARLIER_RESULT] + ("\u2026" if len(text) > _LONGEST_EARLIER_RESULT else "")
    return refused | {"content": [{"type": "text", "text": text_of(refused) + EARLIER_RESULT + cut}]}


def expired(call: Call) -> Refusal:
    return Refusal("approval_expired", f"The request to approve {call.tool} has expired. Nothing was sent.")


def settled(call: Call, settlement: JsonObject) -> tuple[Call, JsonObject]:
    """An unknown call and its result, as they have been settled."""
    succeeded = settlement["outcome"] == Status.SUCCEEDED
    text = f"Call {call.id} to {call.tool} has since been checked, and it took effect."
    if not succeeded:
        text = f"Failed: call {call.id} has since been checked, and did not take effect. To try again, use a new key."
    return replace(call, code=None, receipt=settlement["receipt"]), error_result(text) | {"isError": not succeeded}


def result_not_kept(call: Call) -> JsonObject:
    text = (
        f"{call.status.title() if call.status else ''}: call {call.id} was made before. Its result is no longer kept."
    )
    return error_result(text) | {"isError": call.status is not Status.SUCCEEDED}


def is_large(result: JsonObject) -> bool:
    """Enough to be worked on off the event loop."""
    size = 0
    for leaf in jsontext.leaves(result):
        if (size := size + (len(leaf) if isinstance(leaf, str) else 16)) > 32_768:
            return True
    return False


def _without_null_meta(block: JsonObject) -> JsonObject:
    """The SDK drops these on the way out."""
    block = dict(block)
    if "resource" in block:
        block["resource"] = _without_null_meta(block["resource"])
    if "_meta" in block:
        block["_meta"] = {key: value for key, value in block["_meta"].items() if value is not None}
    return block
