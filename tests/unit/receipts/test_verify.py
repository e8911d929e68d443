import base64
import json

import jwt
import pytest

from counterfoil import ReceiptError, verify_receipt
from counterfoil.home import Home
from counterfoil.receipts.digest import digest, result_digest
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import RECEIPT_TYPE

RESULT = {"content": [{"type": "text", "text": "gone"}]}
CLAIMS = {
    "iss": "https://a.example",
    "jti": "call_1",
    "tool": "delete",
    "outcome": "succeeded",
    "arguments_sha256": digest({"id": 1}),
    "result_sha256": result_digest(RESULT),
}


@pytest.fixture
def keys(tmp_path):
    return Keys(Home(tmp_path))


def code(*arguments, **expected):
    with pytest.raises(ReceiptError) as caught:
        verify_receipt(*arguments, **expected)
    return caught.value.code


@pytest.mark.parametrize(
    "expected", [{"tool": "other"}, {"arguments": {}}, {"result": {"content": []}}, {"issuer": "https://b.example"}]
)
def test_what_the_caller_expects_must_match(keys, expected):
    assert code(keys.sign(RECEIPT_TYPE, CLAIMS), keys.jwks, **expected) == "mismatch"


@pytest.mark.parametrize("outcome", ["failed", "unknown"])
def test_only_success_passes_unless_asked(keys, outcome):
    receipt = keys.sign(RECEIPT_TYPE, CLAIMS | {"outcome": outcome})
    assert code(receipt, keys.jwks) == "not_succeeded"
    assert verify_receipt(receipt, keys.jwks, any_outcome=True)["outcome"] == outcome


def test_nothing_else_passes_for_a_receipt(keys, tmp_path_factory):
    genuine = keys.sign(RECEIPT_TYPE, CLAIMS | {"outcome": "failed"})
    header, _, signature = genuine.split(".")
    headers = {"typ": RECEIPT_TYPE, "kid": keys.jwks["keys"][0]["kid"]}
    forgeries = [
        f"{header}.{base64.urlsafe_b64encode(json.dumps(CLAIMS).encode()).decode().rstrip('=')}.{signature}",
        jwt.encode(CLAIMS, None, "none", headers),
        jwt.encode(CLAIMS, keys.jwks["keys"][0]["x"], "HS256", headers),
        Keys(Home(tmp_path_factory.mktemp("other"))).sign(RECEIPT_TYPE, CLAIMS),
        keys.sign("other+jwt", CLAIMS),
        *(genuine[:-5], "", "a.b.c", "W10.e30.e30", "\ud800", None),
    ]
    assert {code(forgery, keys.jwks, any_outcome=True) for forgery in forgeries} == {"not_genuine"}
    assert {code(genuine, jwks) for jwks in ({}, {"keys": []}, {"keys": [1]}, "text")} == {"not_genuine"}
