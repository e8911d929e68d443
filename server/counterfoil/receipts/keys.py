"""The gateway's keys. They come from a file or a secret, so that someone who can write to the database cannot sign."""

import base64
import hmac
import json
import threading
from functools import lru_cache
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from counterfoil.errors import Problem
from counterfoil.home import Home, write_private
from counterfoil.receipts.digest import canonical
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject


class Keys:
    """One ES256 key that signs, the public halves of those before it, and a key for secrets stored in SQL.

    Each item of `signing` has a `jwk` and `created_at`. An earlier key's item also has `retired_at`, and may have:

    - `revocations`, oldest first. Only the last counts. Each has its time, the `size` and `head` of the checkpoint
      under which the key's signatures still hold, and the ids of the newest `receipts` among those.
    - `storage`, if the storage key was rotated when this key was retired: the `hmac_key` that was derived from the
      old storage key, and the `last_call` that was made under it.
    """

    def __init__(self, home: Home) -> None:
        self._origin = "COUNTERFOIL_KEYS" if home.keys_text else str(home.keys)
        self._next_keys = home.next_keys
        self._updating = threading.Lock()
        if not home.has_keys:
            write_private(home.keys, new_document())
        try:
            document = json.loads(home.keys_text or home.keys.read_bytes())
            self._fernet = Fernet(document["storage"])
            self._hmac_key = hmac.digest(base64.urlsafe_b64decode(document["storage"]), b"fingerprint", "sha256")
            self.signing: list[JsonObject] = []
            """Newest first. Only that one has its private half."""
            self.set_signing_keys(document["signing"])
            # Use them once, so that damaged keys fail here and not in the middle of a call.
            self.describe()
            self.sign("check", {})
        except OSError as error:
            raise Problem("invalid_home", f"{self._origin} cannot be read: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError, AttributeError, JoseError):
            message = "is not a file of keys. Restore it from a backup; `counterfoil keys generate` makes a new one."
            raise Problem("invalid_home", f"{self._origin} {message}") from None

    @property
    def jwks(self) -> JsonObject:
        """A revoked key is not in `keys`, so a JOSE library that knows nothing of revocation rejects its signatures."""
        trusted = []
        revoked = []
        for entry in self.signing:
            if "revocations" in entry:
                revoked.append({"jwk": _public(entry["jwk"]), **entry["revocations"][-1]})
            else:
                trusted.append(_public(entry["jwk"]))
        return {"keys": trusted, "revoked": revoked} if revoked else {"keys": trusted}

    def describe(self) -> list[JsonObject]:
        """Newest first."""
        return [_describe(entry) for entry in self.signing]

    def sign(self, kind: str, claims: JsonObject) -> str:
        key = self._signing_key
        header = {"alg": "ES256", "typ": kind, "kid": key.kid}
        return jws.serialize_compact(header, jsontext.encode(claims), key)

    def encrypt(self, value: Any) -> str:
        return self.encrypt_json(json.dumps(value).encode())

    def encrypt_json(self, data: bytes) -> str:
        """For a value that is encoded already."""
        return self._fernet.encrypt(data).decode()

    def decrypt(self, token: str) -> Any:
        try:
            return json.loads(self._fernet.decrypt(token))
        except InvalidToken:
            message = f"The database was written with other keys than {self._origin}. Use those, on every node."
            if self._next_keys.exists():
                message += " If a rotation of the storage key was interrupted, `counterfoil audit verify` finishes it."
            raise Problem("invalid_home", message) from None

    def can_decrypt(self, token: str) -> bool:
        try:
            self._fernet.decrypt(token)
        except (InvalidToken, ValueError):
            return False
        return True

    def reencrypt(self, token: str, new: "Keys") -> str:
        """The same plain text under the new storage key. What this key cannot decrypt is returned as it is."""
        try:
            return new._fernet.encrypt(self._fernet.decrypt(token)).decode()
        except InvalidToken:
            return token

    def fingerprint(self, value: Any) -> str:
        """Equal for equal values, across rotations. It is keyed, so it gives no way to test guesses at a secret inside.

        It stays under the first storage key, since stored fingerprints cannot be worked out again without their values.
        """
        return _hmac(self._fingerprint_key, value)

    def tag(self, value: Any) -> str:
        """Shows that its maker has the current storage key."""
        return _hmac(self._hmac_key, value)

    def salt(self, call_id: str) -> str:
        """Under the storage key of the call's own time. Ids sort by time."""
        key = next((key for last_call, key in self._earlier_hmac_keys if call_id <= last_call), self._hmac_key)
        return _hmac(key, ["salt", call_id])

    def shares_a_key_with(self, other: "Keys") -> bool:
        """Whether the other's storage key, or any of its signing keys, is or once was one of ours."""
        our_hmac_keys = [self._hmac_key, *(key for _, key in self._earlier_hmac_keys)]
        for ours in self.signing:
            for theirs in other.signing:
                if any(ours["jwk"][name] == theirs["jwk"][name] for name in ("kid", "x")):
                    return True
        return other._hmac_key in our_hmac_keys

    def handed_over_to(self, new: "Keys", last_call: str) -> list[JsonObject]:
        """The signing keys to store under a new storage key, with all that must outlive the old one."""
        current, retired, *older = rotated(self.signing, new.signing[0])
        storage = {"hmac_key": self._hmac_key.hex(), "last_call": last_call}
        return [current, retired | {"storage": storage}, *older]

    def merged_with(self, known: list[JsonObject]) -> list[JsonObject]:
        """The signing keys that a database knows. If ours is new to it, ours becomes the current one."""
        if not known:
            return self.signing
        known_ids = {entry["jwk"]["kid"] for entry in known}
        ours, *older = self.signing
        if ours["jwk"]["kid"] in known_ids:
            return known
        return [*rotated(known, ours), *(entry for entry in older if entry["jwk"]["kid"] not in known_ids)]

    def update_signing_keys(self, signing: list[JsonObject]) -> None:
        """An older list, from a stale read or a restored row, is ignored."""
        with self._updating:
            if _version(signing) > _version(self.signing):
                self.set_signing_keys(signing)

    def set_signing_keys(self, signing: list[JsonObject]) -> None:
        key = ECKey.import_key(signing[0]["jwk"])
        earlier = [entry["storage"] for entry in reversed(signing) if "storage" in entry]
        self._earlier_hmac_keys = [(each["last_call"], bytes.fromhex(each["hmac_key"])) for each in earlier]
        self._fingerprint_key = self._earlier_hmac_keys[0][1] if earlier else self._hmac_key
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


def revoked(signing: list[JsonObject], kid: str, revocation: JsonObject) -> list[JsonObject]:
    """With one more revocation for a key that has been retired."""
    changed = []
    for entry in signing:
        if entry["jwk"]["kid"] == kid:
            changed.append(entry | {"revocations": [*entry.get("revocations", ()), revocation]})
        else:
            changed.append(entry)
    return changed


def _version(signing: list[JsonObject]) -> int:
    """Each rotation and each revocation raises it."""
    return len(signing) + sum(len(entry.get("revocations", ())) for entry in signing)


def _describe(entry: JsonObject) -> JsonObject:
    revocation = entry.get("revocations", [{}])[-1]
    return {
        "kid": entry["jwk"]["kid"],
        "created_at": entry["created_at"],
        "retired_at": entry.get("retired_at"),
        "revoked_at": revocation.get("revoked_at"),
        "kept_records": revocation.get("size"),
    }


def _hmac(key: bytes, value: Any) -> str:
    mac = _keyed(key).copy()
    mac.update(canonical(value))
    return mac.finalize().hex()


@lru_cache(16)
def _keyed(key: bytes) -> HMAC:
    """Setting the key up takes longer than hashing a short value."""
    return HMAC(key, SHA256())


def _new_key() -> JsonObject:
    key = ECKey.generate_key("P-256", {"alg": "ES256", "use": "sig"}, auto_kid=True)
    return {"jwk": key.as_dict(private=True), "created_at": clock.now().isoformat()}


def _public(jwk: JsonObject) -> JsonObject:
    return {name: value for name, value in jwk.items() if name != "d"}
