"""Operators' passwords. Hashing is slow on purpose, so it belongs in a thread."""

import hashlib
import hmac
import secrets
import unicodedata

from counterfoil.errors import Problem

SHORTEST, LONGEST = 8, 1024
_COST = (2**15, 8, 3)  # scrypt's N, r and p: 32 MiB. They are stored with each hash, so that they can be raised.


def hash_password(password: str) -> str:
    if not SHORTEST <= len(password) <= LONGEST:
        raise Problem("invalid_password", f"A password needs {SHORTEST} to {LONGEST} characters.")
    salt = secrets.token_bytes(16)
    return "$".join(["scrypt", *map(str, _COST), salt.hex(), _scrypt(password, salt, *_COST)])


def check_password(password: str, stored: str | None) -> bool:
    """Takes as long with no stored hash, so that the time does not tell which names exist."""
    if stored is None:
        _scrypt(password, bytes(16), *_COST)
        return False
    _, *cost, salt, digest = stored.split("$")
    return hmac.compare_digest(digest, _scrypt(password, bytes.fromhex(salt), *map(int, cost)))


def _scrypt(password: str, salt: bytes, n: int, r: int, p: int) -> str:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")  # keyboards differ in how they send é
    return hashlib.scrypt(typed, salt=salt, n=n, r=r, p=p, maxmem=256 * n * r, dklen=32).hex()
