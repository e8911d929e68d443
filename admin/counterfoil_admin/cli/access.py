"""`counterfoil token`, `client` and `keys`."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.auth.scopes import parse_scope
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.options import HomeOption, JsonOption, LimitOption, ScopeOption, UrlOption, group
from counterfoil_admin.cli.output import Columns, note, print_list, print_record, when
from counterfoil_admin.cli.remote import Remote

if TYPE_CHECKING:
    import sqlalchemy as sa

token = group("Create and revoke bearer tokens.")
client = group("Create and revoke OAuth clients.")
keys = group("Make, see and rotate the keys that sign receipts.")


@token.command("create")
def create_token(
    scope: ScopeOption,
    name: Annotated[str | None, typer.Option("--client", metavar="NAME", help="Created if new or unnamed.")] = None,
    ttl: Annotated[str, typer.Option(metavar="DURATION", help="How long it lasts.")] = "30d",
    home: HomeOption = None,
) -> None:
    """Print one revocable token. This works on the home directly, with or without a server."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin import access

    parse_scope(scope)
    try:
        lifetime = clock.parse_duration(ttl)
    except ValueError as error:
        raise Problem("invalid_option", f"--ttl: {error}.") from None
    print(write_home(home, lambda connection: access.create_token(connection, OWNER, name, scope, lifetime))["token"])


@token.command("list")
def list_tokens(
    name: Annotated[str | None, typer.Option("--client", metavar="NAME", help="Only this client's.")] = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List tokens, newest first."""
    columns: Columns = {
        "id": "id",
        "client": "client",
        "scope": "scope",
        "expires (utc)": when("expires_at"),
        "revoked": when("revoked_at"),
    }
    print_list(Remote(home, url).collect("tokens", limit, client=name), columns, as_json, "No tokens.")


@token.command("revoke")
def revoke_token(token_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke a token, by its id in `token list`."""
    print_record(Remote(home, url).send("DELETE", "tokens", token_id), as_json)


@client.command("create")
def create_client(
    name: str,
    scope: ScopeOption,
    tools: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these tools. Repeatable.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Create a client and print its secret. This works on the home directly, with or without a server."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin import access

    parse_scope(scope)
    row = write_home(home, lambda connection: access.create_client(connection, OWNER, name, scope, tools or None))
    _print_credentials(row["id"], row["client_secret"], as_json)


@client.command("list")
def list_clients(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List clients."""
    columns: Columns = {
        "id": "client_id",
        "calls itself": lambda row: row["registration"] and row["registration"].get("client_name"),
        "scope": "scope",
        "tools": lambda row: "*" if row["tools"] is None else " ".join(row["tools"]),
        "created (utc)": when("created_at"),
        "revoked": when("revoked_at"),
    }
    print_list(Remote(home, url).collect("clients"), columns, as_json, "No clients.")


@client.command("rotate")
def rotate_client(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Replace a client's secret."""
    _print_credentials(name, Remote(home, url).send("POST", "clients", name, "rotate")["client_secret"], as_json)


@client.command("revoke")
def revoke_client(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke a client and all its tokens."""
    print_record(Remote(home, url).send("DELETE", "clients", name), as_json)


@keys.command("list")
def list_keys(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List signing keys."""
    columns: Columns = {"kid": "kid", "created (utc)": when("created_at"), "retired": when("retired_at")}
    print_list(Remote(home, url).collect("keys"), columns, as_json, "No keys.")


@keys.command("generate")
def generate_keys() -> None:
    """Print a new file of keys, for COUNTERFOIL_KEYS_FILE or COUNTERFOIL_KEYS. It is a secret."""
    from counterfoil.receipts.keys import new_document

    print(new_document())


@keys.command("rotate")
def rotate_key(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Sign with a new key from now on. Earlier receipts still verify."""
    print_record(Remote(home, url).send("POST", "keys", "rotate"), as_json)


def write_home(home: Path | None, job: Callable[["sa.Connection"], JsonObject]) -> JsonObject:
    from counterfoil.storage.database import Database

    with closing(Database(Home.locate(home))) as database:
        return database.write_now(job)


def _print_credentials(client_id: str, secret: str, as_json: bool) -> None:
    print_record({"client_id": client_id, "client_secret": secret}, as_json)
    if not as_json:
        note("The secret is shown only this once.")
