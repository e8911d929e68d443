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
_OTHER_NUMBERS = (re.compile(r"\.0[,\]}]"), re.compile(r"e[+-][0-9]+[,\]}]"))
_ASTRAL, _AFTER_ASTRAL = re.compile("[\U00010000-\U0010ffff]"), re.compile("[\ud800-\uffff]")


def canonical(value: Any) -> bytes:
    text = _write_quickly(value) or _write(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub(lambda match: f"\\u{ord(match[0]):x}", text).encode()


def digest(value: Any, salt: str | None = None) -> str:
    if salt is not None:
        return hmac.new(salt.encode(), canonical(value), hashlib.sha256).hexdigest()
    return hashlib.sha256(canonical(value)).hexdigest()


def result_digest(result: Mapping[str, Any], salt: str | None = None) -> str:
    return digest(
        {
            "content": result.get("content", []),
            "structuredContent": result.get("structuredContent"),
            "isError": bool(result.get("isError")),
        },
        salt,
    )


def _write_quickly(value: Any) -> str | None:
    """Python's own encoder, or None where it may differ from the RFC.

    That is for a whole float, an exponent, and keys that sort otherwise by code point than in UTF-16.
    """
    try:
        text = _SORTED.encode([value])  # so that a bracket follows even a lone number
    except ValueError:
        return None
    if any(pattern.search(text) for pattern in _OTHER_NUMBERS):
        return None
    return None if not text.isascii() and _ASTRAL.search(text) and _AFTER_ASTRAL.search(text) else text[1:-1]


def _write(value: Any) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join([f"{encode_basestring(key)}:{_write(value[key])}" for key in keys]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join([_write(item) for item in value]) + "]"
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return rfc8785.dumps(value).decode()
