"""Turns the bytes of a file or an HTTP header into text. Both must be UTF-8."""

from collections.abc import Mapping
from pathlib import Path

from counterfoil.errors import Problem


def decode(data: bytes, name: str) -> str:
    """A BOM is dropped, and Windows line ends become newlines."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Problem("invalid_file", f"{name}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise Problem("invalid_file", f"Cannot read {path}: {error.strerror}.") from None


def header_text(headers: Mapping[str, str], name: str) -> str | None:
    """ASGI servers hand over a header's bytes as Latin-1, so this reads them again as UTF-8."""
    value = headers.get(name)
    try:
        return value and value.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise Problem("invalid_request", f"The {name} header is not UTF-8. Send it as UTF-8.") from None
