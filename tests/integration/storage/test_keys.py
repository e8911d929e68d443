"""Signing keys, as the database keeps them."""

from contextlib import closing

import jwt

from counterfoil import verify_receipt
from counterfoil.receipts.digest import digest, result_digest
from counterfoil.receipts.verify import RECEIPT_TYPE
from counterfoil.storage import keyring
from counterfoil.storage.database import Database

RESULT = {"content": [{"type": "text", "text": "gone"}]}
CLAIMS = {
    "iss": "https://a.example",
    "jti": "call_1",
    "tool": "delete",
    "outcome": "succeeded",
    "arguments_sha256": digest({"id": 1}),
    "result_sha256": result_digest(RESULT),
}


def test_a_receipt_outlives_its_key(database, home):
    old = database.keys.sign(RECEIPT_TYPE, CLAIMS)
    database.write_now(keyring.rotate)
    with closing(Database(home)) as again:
        reopened = again.keys
    new = reopened.sign(RECEIPT_TYPE, CLAIMS)
    assert jwt.get_unverified_header(old)["kid"] != jwt.get_unverified_header(new)["kid"]
    for receipt in (old, new):
        expected = {"tool": "delete", "arguments": {"id": 1.0}, "result": RESULT, "issuer": "https://a.example/"}
        assert verify_receipt(receipt, reopened.jwks, **expected) == CLAIMS
    assert ["d" in key for key in reopened.jwks["keys"]] == [False, False]
