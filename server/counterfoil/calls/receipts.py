"""Signs the receipt for a call's outcome."""

from counterfoil import clock
from counterfoil.calls.call import Call
from counterfoil.calls.states import OUTCOMES
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import result_digest
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import RECEIPT_TYPE


def sign_receipt(keys: Keys, issuer: str, call: Call, result: JsonObject | None, settled_by: str | None = None) -> str:
    assert call.status in OUTCOMES, "only a call that was dispatched and has ended gets a receipt"
    claims = {
        "iss": issuer,
        "sub": call.client,
        "jti": call.id,
        "iat": int(clock.now().timestamp()),
        "tool": call.tool,
        "source": call.source,
        "outcome": call.status,
        "confirmed": call.confirmed,
        "policy": call.policy,
        "arguments_sha256": call.arguments_sha256,
        "result_sha256": None if result is None else result_digest(result),
    }
    optional = {"run": call.run, "settled_by": settled_by}
    return keys.sign(RECEIPT_TYPE, claims | {name: value for name, value in optional.items() if value})
