"""The gateway's keys. They come from a file or a secret, so that someone who can write to the database cannot sign."""

import base64
import hashlib
import hmac
import json
import threading
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from counterfoil.errors import Problem
from counterfoil.home import Home, write_private
from counterfoil.receipts.digest import canonical
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject


class Keys:
    """One ES256 key that signs, the public halves of those before it, and a key for secrets stored in SQL."""

    def __init__(self, home: Home) -> None:
        self._origin = "COUNTERFOIL_KEYS" if home.keys_text else str(home.keys)
        self._updating = threading.Lock()
        if not home.has_keys:
            write_private(home.keys, new_document())
        try:
            document = json.loads(home.keys_text or home.keys.read_bytes())
            self._fernet = Fernet(document["storage"])
            self.signing: list[JsonObject] = []
            """Newest first. Only that one has its private half."""
            self.update_signing_keys(document["signing"])
            # Use them once, so that damaged keys fail here and not in the middle of a call.
            self.describe()
            self.sign("check", {})
        except OSError as error:
            raise Problem("invalid_home", f"{self._origin} cannot be read: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError, JoseError):
            message = "is not a file of keys. Restore it from a backup; `counterfoil keys generate` makes a new one."
            raise Problem("invalid_home", f"{self._origin} {message}") from None
        storage_key = base64.urlsafe_b64decode(document["storage"])
        self._fingerprint_key = hmac.digest(storage_key, b"fingerprint", "sha256")

    @property
    def jwks(self) -> JsonObject:
        return {"keys": [_public(entry["jwk"]) for entry in self.signing]}

    def describe(self) -> list[JsonObject]:
        """Newest first."""
        return [
            {"kid": entry["jwk"]["kid"], "created_at": entry["created_at"], "retired_at": entry.get("retired_at")}
            for entry in self.signing
        ]

    def sign(self, kind: str, claims: JsonObject) -> str:
        key = self._signing_key
        header = {"alg": "ES256", "typ": kind, "kid": key.kid}
        return jws.serialize_compact(header, jsontext.dumps(claims), key)

    def encrypt(self, value: Any) -> str:
        return self._fernet.encrypt(json.dumps(value).encode()).decode()

    def decrypt(self, token: str) -> Any:
        try:
            return json.loads(self._fernet.decrypt(token))
        except InvalidToken:
            message = f"The database was written with other keys than {self._origin}. Use those, on every node."
            raise Problem("invalid_home", message) from None

    def fingerprint(self, value: Any) -> str:
        """Equal for equal values. It is keyed, so it gives no way to test guesses at a secret inside."""
        return hmac.new(self._fingerprint_key, canonical(value), hashlib.sha256).hexdigest()

    def merged_with(self, known: list[JsonObject]) -> list[JsonObject]:
        """The signing keys that a database knows. If ours is new to it, ours becomes the current one."""
        if not known:
            return self.signing
        ours = self.signing[0]
        if any(entry["jwk"]["kid"] == ours["jwk"]["kid"] for entry in known):
            return known
        return rotated(known, ours)

    def update_signing_keys(self, signing: list[JsonObject]) -> None:
        """Each rotation makes the list longer. A shorter one, from a stale read or a restored row, is ignored."""
        with self._updating:
            if len(signing) <= len(self.signing):
                return
            key = ECKey.import_key(signing[0]["jwk"])
            self.signing = signing  # First, so that the key is published before it signs anything.
            self._signing_key = key


def new_document() -> str:
    """The text of a new keys.json."""
    return json.dumps({"version": 1, "storage": Fernet.generate_key().decode(), "signing": [_new_key()]})


def rotated(signing: list[JsonObject], new: JsonObject | None = None) -> list[JsonObject]:
    """With a new key first. The key that it replaces loses its private half."""
    current, *older = signing
    retired = current | {"jwk": _public(current["jwk"]), "retired_at": clock.now().isoformat()}
    return [new or _new_key(), retired, *older]


def _new_key() -> JsonObject:
    key = ECKey.generate_key("P-256", {"alg": "ES256", "use": "sig"}, auto_kid=True)
    return {"jwk": key.as_dict(private=True), "created_at": clock.now().isoformat()}


def _public(jwk: JsonObject) -> JsonObject:
    return {name: value for name, value in jwk.items() if name != "d"}
