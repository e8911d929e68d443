"""Signs the receipt for a call's outcome, and salts its digests where they would give away a masked value."""

from counterfoil.calls.call import Call
from counterfoil.outcomes.states import OUTCOMES
from counterfoil.receipts.digest import digest, result_digest
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import RECEIPT_TYPE
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject


def salt_of(keys: Keys, call: Call) -> str | None:
    return salt_for(keys, call.id) if call.salted else None


def salt_for(keys: Keys, call_id: str) -> str:
    """Derived from the storage key, so that it is never stored, and a replay can still give it."""
    return keys.salt(call_id)


def add_salt(keys: Keys, call: Call, arguments: JsonObject) -> None:
    call.salted = True
    call.arguments_sha256 = digest(arguments, salt_of(keys, call))


def had_arguments(keys: Keys, call: Call, arguments: JsonObject) -> bool:
    return call.arguments_sha256 == digest(arguments, salt_of(keys, call))


def sign_receipt(
    keys: Keys,
    issuer: str,
    call: Call,
    result: JsonObject | None,
    *,
    approved_by: str | None,
    settled_by: str | None = None,
) -> str:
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
        "result_sha256": None if result is None else result_digest(result, salt_of(keys, call)),
    }
    optional = {
        "run": call.run,
        "approved_by": approved_by,
        "settled_by": settled_by,
        "salted": call.salted,
        "account": call.account,
    }
    return keys.sign(RECEIPT_TYPE, claims | {name: value for name, value in optional.items() if value})
