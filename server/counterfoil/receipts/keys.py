"""The gateway's keys. They live in a file, so that someone who can write to the database cannot sign."""

import base64
import hashlib
import hmac
import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from counterfoil import clock, jsontext
from counterfoil.errors import Problem
from counterfoil.home import Home, write_private
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import canonical


class Keys:
    """One ES256 key that signs, the public halves of those before it, and a key for secrets stored in SQL."""

    def __init__(self, home: Home) -> None:
        self._home = home
        with home.locked():
            if not home.keys.exists():
                self._save({"version": 1, "storage": Fernet.generate_key().decode(), "signing": [_new_key()]})
        self._load()

    @property
    def jwks(self) -> JsonObject:
        return {"keys": [_public(entry["jwk"]) for entry in self._document["signing"]]}

    def describe(self) -> list[JsonObject]:
        """Newest first."""
        return [
            {"kid": entry["jwk"]["kid"], "created_at": entry["created_at"], "retired_at": entry.get("retired_at")}
            for entry in self._document["signing"]
        ]

    def sign(self, kind: str, claims: JsonObject) -> str:
        key = self._signing_key
        return jws.serialize_compact({"alg": "ES256", "typ": kind, "kid": key.kid}, jsontext.dumps(claims), key)

    def encrypt(self, value: Any) -> str:
        return self._fernet.encrypt(json.dumps(value).encode()).decode()

    def decrypt(self, token: str) -> Any:
        try:
            return json.loads(self._fernet.decrypt(token))
        except InvalidToken:
            message = f"The database was written with other keys than {self._home.keys}. Restore that file with it."
            raise Problem("invalid_home", message) from None

    def fingerprint(self, value: Any) -> str:
        """Equal for equal values. It is keyed, so it gives no way to test guesses at a secret inside."""
        return hmac.new(self._fingerprint_key, canonical(value), hashlib.sha256).hexdigest()

    def rotate(self) -> None:
        with self._home.locked():
            self._load()
            current, *older = self._document["signing"]
            retired = current | {"jwk": _public(current["jwk"]), "retired_at": clock.now().isoformat()}
            self._save(self._document | {"signing": [_new_key(), retired, *older]})
            self._load()

    def refresh(self) -> None:
        """Picks up a rotation by another process."""
        if self._home.keys.stat().st_mtime_ns != self._loaded_at:
            with self._home.locked():
                self._load()

    def _save(self, document: JsonObject) -> None:
        write_private(self._home.keys, json.dumps(document, indent=2))

    def _load(self) -> None:
        try:
            self._loaded_at = self._home.keys.stat().st_mtime_ns
            document = json.loads(self._home.keys.read_bytes())
            key = ECKey.import_key(document["signing"][0]["jwk"])
            self._fernet = Fernet(document["storage"])
        except (OSError, ValueError, LookupError, TypeError, JoseError):
            raise Problem("invalid_home", f"{self._home.keys} cannot be read. Restore it from a backup.") from None
        self._fingerprint_key = hmac.digest(base64.urlsafe_b64decode(document["storage"]), b"fingerprint", "sha256")
        self._document: JsonObject = document  # published before it signs
        self._signing_key = key


def _new_key() -> JsonObject:
    key = ECKey.generate_key("P-256", {"alg": "ES256", "use": "sig"}, auto_kid=True)
    return {"jwk": key.as_dict(private=True), "created_at": clock.now().isoformat()}


def _public(jwk: JsonObject) -> JsonObject:
    return {name: value for name, value in jwk.items() if name != "d"}
