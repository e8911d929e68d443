"""SHA-256, or HMAC-SHA256 under a salt, over RFC 8785 JSON.

A digest is taken after the side effect, so it must not fail. Where the RFC gives up, integers past 2^53 are
written out exactly, and a lone surrogate is escaped as JSON.stringify would.
"""

import hashlib
import hmac
import json
import math
import re
from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any

import rfc8785

from counterfoil.util.jsontext import SURROGATE

_SORTED = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True, allow_nan=False)
_WHOLE_FLOAT = re.compile(r"\.0[,\]}]")
_EXPONENT = re.compile(r"e[+-][0-9]+[,\]}]")
# The RFC sorts keys in UTF-16, where the first of these comes before the second. By code point, it comes after.
_ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
_HIGH_BMP_CHARACTER = re.compile("[\ud800-\uffff]")


def canonical(value: Any) -> bytes:
    """The same bytes for equal JSON values."""
    text = _encode_with_stdlib(value) or _encode(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub(lambda match: f"\\u{ord(match[0]):x}", text).encode()


def digest(value: Any, salt: str | None = None) -> str:
    if salt is not None:
        return hmac.new(salt.encode(), canonical(value), hashlib.sha256).hexdigest()
    return hashlib.sha256(canonical(value)).hexdigest()


def result_digest(result: Mapping[str, Any], salt: str | None = None) -> str:
    """Of only the fields that reach the caller unchanged."""
    signed_fields = {
        "content": result.get("content", []),
        "structuredContent": result.get("structuredContent"),
        "isError": bool(result.get("isError")),
    }
    return digest(signed_fields, salt)


def _encode_with_stdlib(value: Any) -> str | None:
    """The fast way. Returns None where Python's encoder may differ from the RFC."""
    try:
        text = _SORTED.encode([value])  # In a list, so that a bracket follows even a lone number.
    except ValueError:
        return None
    if _WHOLE_FLOAT.search(text) or _EXPONENT.search(text):
        return None
    if not text.isascii() and _ASTRAL_CHARACTER.search(text) and _HIGH_BMP_CHARACTER.search(text):
        return None
    return text[1:-1]


def _encode(value: Any) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join([f"{encode_basestring(key)}:{_encode(value[key])}" for key in keys]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join([_encode(item) for item in value]) + "]"
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return rfc8785.dumps(value).decode()
