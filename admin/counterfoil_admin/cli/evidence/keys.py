"""`counterfoil keys`."""

import sys
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.evidence.reading import open_existing, read_checkpoint_file
from counterfoil_admin.cli.remote import admin_api, has_server
from counterfoil_admin.cli.terminal import (
    Columns,
    HomeOption,
    JsonOption,
    UrlOption,
    group,
    note,
    print_json,
    print_list,
    print_record,
    short_time,
    time_column,
)

keys = group("Make, see, rotate and revoke the keys that sign receipts and encrypt secrets.")


KeptCheckpointOption = Annotated[
    Path | None,
    typer.Option("--checkpoint", metavar="FILE", help="From before the theft. The receipts under it still verify."),
]


@keys.command("list")
def list_keys(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List signing keys."""
    columns: Columns = {
        "kid": "kid",
        "created (utc)": time_column("created_at"),
        "retired": time_column("retired_at"),
        "revoked": lambda key: short_time(key.get("revoked_at")),
    }
    if has_server(home, url):
        page = admin_api(home, url).collect("keys")
    else:
        with closing(open_existing(home)) as database:
            page = {"items": database.keys.describe()[::-1], "next_cursor": None}
    print_list(page, columns, as_json, "No keys.")


@keys.command("public")
def print_public_keys(home: HomeOption = None) -> None:
    """Print the public keys, as /.well-known/receipt-keys.json has them. They are all that an auditor needs."""
    with closing(open_existing(home)) as database:
        print_json(database.keys.jwks)


@keys.command("generate")
def generate_keys() -> None:
    """Print a new file of keys, for COUNTERFOIL_KEYS_FILE or COUNTERFOIL_KEYS. It is a secret."""
    from counterfoil.receipts.keys import new_document

    print(new_document())


@keys.command("rotate")
def rotate_key(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Sign with a new key from now on. Earlier receipts still verify."""
    print_record(admin_api(home, url).send("POST", "keys", "rotate"), as_json)


# A key's id may start with a hyphen.
@keys.command("revoke", context_settings={"ignore_unknown_options": True})
def revoke_key(
    kid: Annotated[str, typer.Argument(metavar="KID", help="As `keys list` shows it.")],
    checkpoint_file: KeptCheckpointOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Stop a key's signatures from verifying, except its receipts under a checkpoint.

    If it is the key that signs, a new one takes its place. For a stolen file of keys, use rotate-storage.
    """
    checkpoint = read_checkpoint_file(checkpoint_file) if checkpoint_file else None
    if has_server(home, url):
        key = admin_api(home, url).send("POST", "keys", kid, "revoke", body={"checkpoint": checkpoint})
    else:
        key = _revoke_in_home(home, kid, checkpoint)
    print_record(key, as_json)
    if not checkpoint:
        note("None of its receipts verifies now. To keep the earlier ones, run this again with --checkpoint.")
    note("Whoever verifies receipts needs the new public keys: a saved copy still trusts this one.")


def _revoke_in_home(home: Path | None, kid: str, checkpoint: str | None) -> JsonObject:
    from counterfoil.auth.principal import OWNER
    from counterfoil.ledger import revocation
    from counterfoil.storage import keyring

    with closing(open_existing(home)) as database:
        kept = database.read_now(partial(revocation.prepare, kid=kid, checkpoint=checkpoint))
        database.write_now(partial(revocation.revoke, actor=OWNER.client, kid=kid, kept=kept))
        database.read_now(keyring.refresh)
        return next(key for key in database.keys.describe() if key["kid"] == kid)


@keys.command("rotate-storage")
def rotate_storage_key(
    checkpoint_file: KeptCheckpointOption = None,
    new_keys: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `keys generate`. Needed if you supply the keys yourself.")
    ] = None,
    no_revoke: Annotated[
        bool, typer.Option("--no-revoke", help="Nothing was stolen: go on trusting the old signing keys.")
    ] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Replace the file of keys, so that a stolen copy can no longer sign or decrypt. Stop every node first.

    The old signing keys are revoked, except for the receipts under --checkpoint or, without it, now in the ledger.
    """
    from rich.console import Console
    from rich.status import Status

    from counterfoil.auth.principal import OWNER
    from counterfoil.rekey import rekey

    if no_revoke and checkpoint_file:
        raise Problem("invalid_option", "--checkpoint says what a revocation keeps, so leave out it or --no-revoke.")
    checkpoint = read_checkpoint_file(checkpoint_file) if checkpoint_file else None
    located = Home.locate(home)
    with Status("Opening", console=Console(stderr=True, quiet=not sys.stderr.isatty())) as status:
        done = rekey(
            located, OWNER.client, status.update, new_keys=new_keys, checkpoint=checkpoint, revoke=not no_revoke
        )
    if done.warning:
        note(done.warning)
    if as_json:
        print_json(asdict(done))
        return
    print(f"Rotated the storage key. Values encrypted again: {done.reencrypted}. Ledger entries: {done.retagged}.")
    print(f"Receipts are now signed with {done.kid}.")
    if done.revoked:
        print(f"Revoked {', '.join(done.revoked)}, except for receipts in the first {done.kept_records} records.")
        print("Whoever verifies receipts needs the new public keys: a saved copy still trusts the old ones.")
    place = located.keys if located.has_own_keys else new_keys
    print(f"The database now opens only with {place}. Give it to every node, and take a new backup.")
