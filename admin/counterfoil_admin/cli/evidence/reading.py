"""Reads what these commands are given: a receipt, a checkpoint, public keys, a bundle or a home.

A file of the wrong kind is named for what it is, and never called forged.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util import jsontext
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.ledger.bundle_check import Report
    from counterfoil.storage.database import Database

MAX_BUNDLE_LINE = 128 * 1024 * 1024

JWKS_HELP = "The gateway's /.well-known/receipt-keys.json."
_COULD_BE_TOKEN = re.compile(r"eyJ[\w.=+/\s-]*|[\w-]*\.[\w-]{40,}\.[\w-]*")  # even one that is damaged


def read_receipt(given: str) -> str:
    from counterfoil.receipts.file_kinds import START_BYTES
    from counterfoil.receipts.verify import RECEIPT_TYPE

    is_file = False
    with suppress(OSError):  # a receipt itself is too long to be a file's name
        is_file = Path(given).exists()
    if given == "-":
        return _read_token(sys.stdin.buffer.read(START_BYTES), "stdin", RECEIPT_TYPE)
    if is_file:
        return _read_token(_read_start(Path(given)), given, RECEIPT_TYPE)
    token = given.strip().strip('"')
    if not _COULD_BE_TOKEN.fullmatch(token):
        raise Problem("wrong_file", f"{given[:100]!r} is neither a receipt nor the name of a file.")
    return token


def read_checkpoint_file(file: Path) -> str:
    """As `audit checkpoint` printed it, with or without --json."""
    from counterfoil.receipts.verify import CHECKPOINT_TYPE

    start = _read_start(file)
    document = jsontext.embedded(start.decode("utf-8-sig", "replace").strip())
    if isinstance(document, dict) and "checkpoint" in document:
        return str(document["checkpoint"])
    return _read_token(start, str(file), CHECKPOINT_TYPE)


def _read_token(start: bytes, name: str, wanted_type: str) -> str:
    """A damaged token is returned too, for the check of its signature to reject."""
    from counterfoil.receipts.verify import TYPE_NAMES, type_of

    token = start.decode("utf-8-sig", "replace").strip().strip('"')
    if type_of(token) == wanted_type:
        return token
    if type_of(token) not in TYPE_NAMES and _COULD_BE_TOKEN.fullmatch(token):
        return token
    raise _wrong_file(name, TYPE_NAMES[wanted_type], start)


def _read_start(file: Path) -> bytes:
    from counterfoil.receipts.file_kinds import START_BYTES

    with _open_bytes(file) as opened:
        return opened.read(START_BYTES)


def _open_bytes(file: Path) -> BufferedReader:
    from counterfoil.receipts.file_kinds import START_BYTES

    try:
        return BufferedReader(file.open("rb", buffering=0), START_BYTES)
    except OSError as error:
        raise Problem("invalid_file", f"Cannot read {file}: {error.strerror}.") from None


def _wrong_file(name: str, wanted: str, start: bytes, code: str = "wrong_file") -> Problem:
    from counterfoil.receipts.file_kinds import describe

    description = describe(start)
    return Problem(code, f"{name} is not {wanted}." + (f" It is {description}." if description else ""))


def read_jwks(file_or_url: str) -> JsonObject:
    from counterfoil.receipts.verify import is_jwks

    text = _read_keys(file_or_url)
    keys = jsontext.embedded(text)
    if isinstance(keys, dict) and is_jwks(keys):
        return keys
    code = "not_genuine" if isinstance(keys, dict) else "invalid_json"
    raise _wrong_file(file_or_url, 'a JWKS, which is JSON like {"keys": [...]}', text.encode(), code)


def _read_keys(file_or_url: str) -> str:
    if not file_or_url.startswith(("http://", "https://")):
        return read_text(Path(file_or_url))
    import httpx2

    try:
        return httpx2.get(file_or_url, timeout=10).raise_for_status().text
    except httpx2.HTTPStatusError as error:
        reason = f"HTTP {error.response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error)
    message = f"Cannot fetch the keys from {file_or_url} ({reason}). They are at /.well-known/receipt-keys.json."
    raise Problem("unreachable", message)


def check_bundle_file(file: Path, jwks: JsonObject, **wanted: str | None) -> "Report":
    from counterfoil.ledger.bundle_check import check_bundle, is_bundle_line

    with _open_bytes(file) as opened, progress_bar("Checking the bundle", file.stat().st_size or None) as advance:
        start = opened.peek()
        lines = _lines_of(opened, advance)
        first_lines = list(islice(lines, 10))  # more than one, since the first may be the one that was tampered with
        if start.strip() and not any(map(is_bundle_line, first_lines)):
            raise _not_a_bundle(file, start)
        return check_bundle(chain(first_lines, lines), jwks, **wanted)


def _lines_of(opened: BufferedReader, advance: Callable[[int], None]) -> Iterator[str]:
    """A bundle is ASCII, so a byte that is not UTF-8 is an edit like any other."""
    text = TextIOWrapper(opened, "utf-8-sig", errors="replace")
    for line in iter(partial(text.readline, MAX_BUNDLE_LINE), ""):
        if len(line) == MAX_BUNDLE_LINE:
            raise Problem("wrong_file", f"{opened.name} has a line of over 128 MB, so it is not an audit bundle.")
        advance(len(line))
        yield line


def _not_a_bundle(file: Path, start: bytes) -> Problem:
    from counterfoil.ledger.bundle import FORMAT

    if f'"{FORMAT}"'.encode() in start:
        advice = "Use the file as it was exported, or put each record on one line again, as `jq -c` does."
        return Problem("wrong_file", f"{file} is an audit bundle that is no longer JSON Lines. {advice}")
    return _wrong_file(str(file), "an audit bundle", start)


def open_existing(home: Path | None) -> "Database":
    """A mistyped home must be an error: a new, empty ledger would pass."""
    from counterfoil.storage.database import Database

    return Database.existing(Home.locate(home))


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and the function that advances it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total))
