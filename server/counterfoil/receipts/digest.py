"""SHA-256 over RFC 8785 JSON.

A digest is taken after the side effect, so it must not fail. Where the RFC gives up, integers past 2^53 are
written out exactly, and a lone surrogate is escaped as JSON.stringify would.
"""

import hashlib
import math
from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any

import rfc8785

from counterfoil.jsontext import SURROGATE


def canonical(value: Any) -> bytes:
    text = _write(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub(lambda match: f"\\u{ord(match[0]):x}", text).encode()


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def result_digest(result: Mapping[str, Any]) -> str:
    return digest(
        {
            "content": result.get("content", []),
            "structuredContent": result.get("structuredContent"),
            "isError": bool(result.get("isError")),
        }
    )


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
