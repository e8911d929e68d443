"""Writes single lines of TOML. The standard library only reads it."""

import json
import re
from typing import Any


def line(name: str, value: Any) -> str:
    return f"{_key(name)} = {_value(value)}"


def comment(text: str) -> str:
    printable = ["".join(filter(str.isprintable, each)) for each in text.split("\n")]
    return "\n".join(f"# {each}".rstrip() for each in printable)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(line(name, item) for name, item in value.items()) + " }" if value else "{}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
