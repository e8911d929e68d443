"""Checks a receipt with nothing but the public keys."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from counterfoil.errors import Problem
from counterfoil.receipts.digest import digest, result_digest
from counterfoil.util.jsontext import JsonObject

RECEIPT_TYPE = "counterfoil-receipt+jwt"
VERDICT_TYPE = "counterfoil-verdict+jwt"
CHECKPOINT_TYPE = "counterfoil-checkpoint+jwt"
BUNDLE_TYPE = "counterfoil-bundle+jwt"
TYPE_NAMES = {
    RECEIPT_TYPE: "a receipt",
    VERDICT_TYPE: "a signed verdict",
    CHECKPOINT_TYPE: "a checkpoint of the ledger",
    BUNDLE_TYPE: "the signature of an audit bundle",
}


class ReceiptError(Problem):
    """`code` is `not_genuine`, `mismatch` or `not_succeeded`."""


class KeyRevoked(ReceiptError):
    """The signature is right, but whoever stole the key could have made it."""


def verify_receipt(
    receipt: str,
    jwks: Mapping[str, Any],
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    result: Mapping[str, Any] | None = None,
    issuer: str | None = None,
    any_outcome: bool = False,
    salt: str | None = None,
) -> JsonObject:
    """Returns the claims of a genuine receipt for a call that succeeded, or raises ReceiptError.

    `jwks` is the document at /.well-known/receipt-keys.json. Each other value that is given must match too:
    `arguments` as they were sent, and `result` as it was received, in its JSON form. Where the receipt is `salted`,
    checking either needs `salt`, which the caller got as `counterfoil/salt`.
    """
    claims = verified_claims(receipt, jwks, RECEIPT_TYPE)
    if issuer is not None and claims["iss"] != issuer.rstrip("/"):
        raise ReceiptError("mismatch", f"The receipt was issued by {claims['iss']}, not by {issuer}.")
    if tool is not None and claims["tool"] != tool:
        raise ReceiptError("mismatch", f"The receipt is for {claims['tool']}, not for {tool}.")
    if not claims.get("salted"):
        salt = None
    elif not salt and (arguments is not None or result is not None):
        raise ReceiptError("mismatch", "The receipt is salted. Give the salt, from the result's counterfoil/salt.")
    or_salt = ", or the salt is another call's" if salt else ""
    if arguments is not None and claims["arguments_sha256"] != digest(dict(arguments), salt):
        raise ReceiptError("mismatch", f"The receipt is for a call with other arguments{or_salt}.")
    if result is not None:
        source_result = _without_gateway_blocks(result, claims["jti"])
        if claims["result_sha256"] != result_digest(source_result, salt):
            raise ReceiptError("mismatch", f"The receipt is for another result{or_salt}.")
    if claims["outcome"] != "succeeded" and not any_outcome:
        raise ReceiptError("not_succeeded", f"The receipt is genuine, but the call's outcome is {claims['outcome']}.")
    return claims


def verify_verdict(signed: str, jwks: Mapping[str, Any], *, answer: str | None = None) -> JsonObject:
    """Returns the claims of a genuine verdict of `verified` or `no_action`, or raises ReceiptError."""
    claims = verified_claims(signed, jwks, VERDICT_TYPE)
    if answer is not None and claims["answer_sha256"] != digest(answer):
        raise ReceiptError("mismatch", "The verdict is on another answer.")
    if claims["status"] not in ("verified", "no_action"):
        raise ReceiptError("not_succeeded", f"The verdict is genuine, but it is {claims['status']} ({claims['code']}).")
    return claims


def verified_claims(token: str, jwks: Mapping[str, Any], kind: str) -> JsonObject:
    """The claims of anything that the gateway signs. `kind` keeps a verdict, say, from passing for a receipt."""
    keys = jwks.get("keys") if isinstance(jwks, Mapping) else None
    if not isinstance(keys, list):
        raise ReceiptError("not_genuine", 'The keys are not a JWKS: expected an object like {"keys": [...]}.')
    try:
        header = jws.extract_compact(token.strip().encode()).headers()
        if header.get("typ") != kind:
            found = TYPE_NAMES.get(header.get("typ", ""), "a token of another kind")
            raise ReceiptError("not_genuine", f"This is {found}, not {TYPE_NAMES[kind]}.")
        revocation = next((each for each in jwks.get("revoked", ()) if each["jwk"]["kid"] == header["kid"]), None)
        jwk = revocation["jwk"] if revocation else next((key for key in keys if key.get("kid") == header["kid"]), None)
        if jwk is None:
            raise ReceiptError("not_genuine", "It was not signed by any of these keys. Are they this gateway's?")
        signed = jws.deserialize_compact(token.strip(), ECKey.import_key(jwk), algorithms=["ES256"])
        if revocation and signature_id(token) not in revocation["receipts"]:
            raise KeyRevoked("not_genuine", _why_revoked(revocation, kind))
        claims: JsonObject = json.loads(signed.payload)
    except (JoseError, ValueError, LookupError, TypeError, AttributeError):
        raise ReceiptError("not_genuine", "The signature does not hold: it is altered, cut short or forged.") from None
    return claims


def is_jwks(document: Mapping[str, Any]) -> bool:
    revoked = document.get("revoked", [])
    if not isinstance(document.get("keys"), list) or not isinstance(revoked, list):
        return False
    shape = {"jwk": dict, "revoked_at": str, "size": int, "head": str, "receipts": list, "unlisted": int}
    for revocation in revoked:
        if not isinstance(revocation, dict):
            return False
        if not all(isinstance(revocation.get(name), expected) for name, expected in shape.items()):
            return False
    return True


def _why_revoked(revocation: JsonObject, kind: str) -> str:
    message = f"It was signed with the key {revocation['jwk']['kid']}, which was revoked at {revocation['revoked_at']}."
    if kind == RECEIPT_TYPE and revocation["unlisted"]:
        message += " If it is an old receipt, check it against an audit bundle for its day: give `verify` --bundle."
    return message


def signature_id(token: str) -> str:
    """Of the header and the claims only, since an ECDSA signature can be written in more than one way."""
    signed_part = token.strip().rpartition(".")[0]
    return hashlib.sha256(signed_part.encode()).hexdigest()[:32]


def jwks_at(jwks: Mapping[str, Any], position: int) -> JsonObject:
    """The keys for what is known to be at this position of the ledger.

    They include each revoked key whose checkpoint covers the position. Every checkpoint covers position 0.
    """
    trusted = list(jwks["keys"])
    revoked = []
    for revocation in jwks.get("revoked", ()):
        if position <= revocation["size"]:
            trusted.append(revocation["jwk"])
        else:
            revoked.append(revocation)
    return {"keys": trusted, "revoked": revoked}


def type_of(token: str) -> str | None:
    """The `typ` that a token says it has. Nothing is verified."""
    try:
        return str(jws.extract_compact(token.strip().encode()).headers()["typ"])
    except (JoseError, ValueError, LookupError, TypeError, AttributeError):
        return None


def signer_of(token: str) -> str | None:
    """The id of the key that a token says it was signed with. Nothing is verified."""
    try:
        return str(jws.extract_compact(token.strip().encode()).headers()["kid"])
    except (JoseError, ValueError, LookupError, TypeError, AttributeError):
        return None


def receipt_block(call_id: str) -> JsonObject:
    """What `show_receipt` appends to a result."""
    return {"type": "text", "text": f"Receipt: {call_id}"}


def approval_notice_start(call_id: str) -> str:
    """How the block starts that tells an agent of an approval."""
    return f"[counterfoil] Call {call_id} was approved at "


def _without_gateway_blocks(result: Mapping[str, Any], call_id: str) -> Mapping[str, Any]:
    """The result as it was signed, before the gateway appended a receipt's id or a notice of approval."""
    content = list(result.get("content", []))
    if content[-1:] == [receipt_block(call_id)]:
        content.pop()
    if content and str(content[-1].get("text")).startswith(approval_notice_start(call_id)):
        content.pop()
    return {**result, "content": content}
