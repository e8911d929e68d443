"""What a caller is told."""

from counterfoil import jsontext
from counterfoil.calls.call import Call
from counterfoil.errors import Problem, Refusal
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.verify import receipt_block
from counterfoil.sources.connection import error_result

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


def answer(call: Call, result: JsonObject | None, *, show_receipt: bool = False) -> JsonObject:
    meta: JsonObject = {"counterfoil/call": call.id}
    if call.code:
        message = jsontext.scrub_text(call.message or "")
        meta["counterfoil/error"] = {"code": call.code, "message": message}
        result = error_result(message)
    assert result is not None, "a call with no result has a code"
    if call.receipt:
        meta["counterfoil/receipt"] = call.receipt
        if show_receipt:
            result = result | {"content": [*result["content"], receipt_block(call.id)]}
    return result | {"_meta": result.get("_meta", {}) | meta}


def unavailable(call: Call, reason: str) -> Refusal:
    message = f"The source of {call.tool} is unavailable: {reason}. Nothing was sent. Try again later."
    return Refusal("source_unavailable", message)


def unknown(call: Call, reason: str) -> Problem:
    if not call.action:
        return Problem("outcome_unknown", f"{call.tool} gave no result: {reason}. It is safe to try again.")
    return Problem(
        "outcome_unknown",
        f"The outcome of {call.tool} is unknown: {reason}. It may or may not have taken effect. Do not say that it "
        f"worked, and do not send it again: look the record up, or tell the user to check call {call.id}.",
    )


def _without_null_meta(block: JsonObject) -> JsonObject:
    """The SDK drops these on the way out."""
    block = dict(block)
    if "resource" in block:
        block["resource"] = _without_null_meta(block["resource"])
    if "_meta" in block:
        block["_meta"] = {key: value for key, value in block["_meta"].items() if value is not None}
    return block
