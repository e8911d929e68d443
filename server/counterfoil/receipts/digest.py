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

import msgspec
import rfc8785

from counterfoil.util.jsontext import SURROGATE

_SORTED = msgspec.json.Encoder(order="sorted")
_WHOLE_FLOAT = re.compile(rb"\.0(?:[,\]}]|\Z)")
_EXPONENT = re.compile(rb"e(?<=[0-9]e)[+-]?[0-9]+(?:[,\]}]|\Z)")
# The RFC sorts keys in UTF-16, where the first of these comes before the second. By code point, it comes after.
_ASTRAL_CHARACTER = re.compile(rb"[\xf0-\xf4]")  # In UTF-8, from U+10000.
_HIGH_BMP_CHARACTER = re.compile(rb"[\xee\xef]")  # From U+E000 to U+FFFF.


def canonical(value: Any) -> bytes:
    """The same bytes for equal JSON values."""
    data = _encode_with_msgspec(value)
    if data:
        return data
    text = _encode(value)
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


def _encode_with_msgspec(value: Any) -> bytes | None:
    """The fast way. Returns None where msgspec's encoder may differ from the RFC."""
    try:
        data = _SORTED.encode(value)
    except (TypeError, UnicodeEncodeError):  # A subclass of str, a key that is a number, or a lone surrogate.
        return None
    if _WHOLE_FLOAT.search(data) or _EXPONENT.search(data):
        return None
    if not data.isascii() and _ASTRAL_CHARACTER.search(data) and _HIGH_BMP_CHARACTER.search(data):
        return None
    return data


def _encode(value: Any) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        value = {key if isinstance(key, str) else json.dumps(key): item for key, item in value.items()}
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join([f"{encode_basestring(key)}:{_encode(value[key])}" for key in keys]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join([_encode(item) for item in value]) + "]"
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return rfc8785.dumps(value).decode()
