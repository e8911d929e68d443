"""`counterfoil verify`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.files import decode, read_text
from counterfoil_admin.cli.options import HomeOption, JsonOption
from counterfoil_admin.cli.output import print_json


def verify(
    receipt: Annotated[
        str, typer.Argument(metavar="RECEIPT", help="The receipt, a file that holds it, or - for stdin.")
    ],
    jwks: Annotated[str, typer.Option(metavar="FILE_OR_URL", help="The gateway's /.well-known/receipt-keys.json.")],
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="Check that the call had these.")] = None,
    tool: Annotated[str | None, typer.Option(help="Check that the call was to this tool.")] = None,
    salt: Annotated[str | None, typer.Option(help="For a salted receipt: its result's counterfoil/salt.")] = None,
    any_outcome: Annotated[bool, typer.Option("--any-outcome", help="Accept a failed or unknown call too.")] = False,
    as_json: JsonOption = True,
    home: HomeOption = None,
) -> None:
    """Check a receipt, with no server or database, and print its claims.

    Exits 1 unless it is genuine and the call succeeded.
    """
    from counterfoil.receipts.verify import verify_receipt

    sent = None if arguments is None else _json_object(arguments, "--arguments")
    token, keys = _read_receipt(receipt), _json_object(_fetch(jwks), jwks)
    print_json(verify_receipt(token, keys, tool=tool, arguments=sent, salt=salt, any_outcome=True))
    if not any_outcome:
        verify_receipt(token, keys)


def _read_receipt(given: str) -> str:
    if given == "-":
        given = decode(sys.stdin.buffer.read(), "stdin")
    else:
        with suppress(OSError):  # a receipt is too long for a file name
            given = read_text(Path(given)) if Path(given).is_file() else given
    return given.strip().strip('"')


def _fetch(place: str) -> str:
    if not place.startswith(("http://", "https://")):
        return read_text(Path(place))
    import httpx2

    try:
        return httpx2.get(place, timeout=10).raise_for_status().text
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = f"HTTP {error.response.status_code}" if isinstance(error, httpx2.HTTPStatusError) else error
        message = f"Cannot fetch the keys from {place} ({reason}). They are at /.well-known/receipt-keys.json."
        raise Problem("unreachable", message) from None


def _json_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = jsontext.loads(text)
    except ValueError as error:
        raise Problem("invalid_json", f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Problem("invalid_json", f"{name} must be a JSON object.")
    return value
