"""`counterfoil verify`, which checks a receipt with no server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.evidence.reading import (
    JWKS_HELP,
    check_bundle_file,
    read_jwks,
    read_receipt,
)
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, print_json

if TYPE_CHECKING:
    pass


def verify(
    receipt: Annotated[
        str, typer.Argument(metavar="RECEIPT", help="The receipt, a file that holds it, or - for stdin.")
    ],
    jwks: Annotated[str, typer.Option(metavar="FILE_OR_URL", help=JWKS_HELP)],
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="Check that the call had these.")] = None,
    tool: Annotated[str | None, typer.Option(help="Check that the call was to this tool.")] = None,
    salt: Annotated[str | None, typer.Option(help="For a salted receipt: its result's counterfoil/salt.")] = None,
    any_outcome: Annotated[bool, typer.Option("--any-outcome", help="Accept a failed or unknown call too.")] = False,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An audit bundle that must hold it, if its key was revoked.")
    ] = None,
    as_json: JsonOption = True,
    home: HomeOption = None,
) -> None:
    """Check a receipt, with no server or database, and print its claims.

    Exits 1 unless it is genuine and the call succeeded.
    """
    from counterfoil.receipts.verify import jwks_at, verify_receipt

    expected_arguments = None if arguments is None else _parse_object(arguments, "--arguments")
    token = read_receipt(receipt)
    keys = read_jwks(jwks)
    if bundle:
        position = check_bundle_file(bundle, keys, receipt=token).receipt_position
        if position is None:
            raise Problem("mismatch", f"{bundle} is intact, but does not hold this receipt.")
        keys = jwks_at(keys, position)
    # A genuine receipt's claims are printed even if the call failed. The outcome is checked after that.
    print_json(verify_receipt(token, keys, tool=tool, arguments=expected_arguments, salt=salt, any_outcome=True))
    if not any_outcome:
        verify_receipt(token, keys)


def _parse_object(text: str, name: str) -> JsonObject:
    try:
        value = jsontext.loads(text)
    except ValueError as error:
        raise Problem("invalid_json", f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Problem("invalid_json", f"{name} must be a JSON object.")
    return value
