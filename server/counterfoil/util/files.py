"""Reads text files as people save them."""

import codecs
from pathlib import Path

from counterfoil.errors import Problem


def decode(data: bytes, name: str) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell and Notepad write."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Problem("invalid_file", f"{name}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise Problem("invalid_file", f"Cannot read {path}: {error.strerror}.") from None
