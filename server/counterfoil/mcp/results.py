"""Renders a `CallResult` as an MCP tool result."""

from counterfoil.calls.result import CallResult
from counterfoil.util.jsontext import JsonObject


def render(result: CallResult) -> JsonObject:
    """The tool's output, with all that the gateway adds in `_meta`."""
    meta: JsonObject = {"counterfoil/call": result.call_id}
    if result.error:
        meta["counterfoil/error"] = {"code": result.error.code, "message": result.error.message}
    if result.receipt:
        meta["counterfoil/receipt"] = result.receipt
    if result.salt:
        meta["counterfoil/salt"] = result.salt
    if result.is_replay:
        meta["counterfoil/replayed"] = True
    if result.decision:
        decision = result.decision
        meta["counterfoil/decision"] = {"kind": decision.kind, "time": decision.time.isoformat(), "note": decision.note}
    if result.earlier:
        earlier = {"call": result.earlier.call_id, "receipt": result.earlier.receipt, "salt": result.earlier.salt}
        meta["counterfoil/earlier"] = {name: value for name, value in earlier.items() if value}
    return result.output | {"_meta": result.output.get("_meta", {}) | meta}
