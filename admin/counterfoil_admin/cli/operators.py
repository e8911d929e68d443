"""`counterfoil operator` and `console`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.auth.scopes import SCOPES, parse_scope
from counterfoil.cluster.presence import public_url_of, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.access import write_home
from counterfoil_admin.cli.options import HomeOption, JsonOption, UrlOption, group
from counterfoil_admin.cli.output import Columns, note, print_json, print_list, print_record, when
from counterfoil_admin.cli.remote import Remote
from counterfoil_admin.site import origin_of

if TYPE_CHECKING:
    import sqlalchemy as sa

operator = group("Manage the people who sign in, to consent and to use the console.")

LinkUrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Where the link points, if no server has a --public-url.")
]
StdinOption = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


@operator.command("create")
def create_operator(
    name: str,
    scope: Annotated[str | None, typer.Option(metavar="SCOPES", help="Default: every scope.")] = None,
    ask: Annotated[bool, typer.Option("--password", help="Ask for a password.")] = False,
    from_stdin: StdinOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: LinkUrlOption = None,
) -> None:
    """Create an operator and print a one-time sign-in link. This works on the home directly."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin import operators

    if ask and from_stdin:
        raise Problem("invalid_option", "Give --password or --password-stdin, not both.")
    scopes, base = frozenset(SCOPES) if scope is None else parse_scope(scope), _base_url(home, url)
    password_hash = _read_password(from_stdin) if ask or from_stdin else None

    def create(connection: "sa.Connection") -> JsonObject:
        operators.create_operator(connection, OWNER, name, scopes, password_hash=password_hash)
        return operators.create_link(connection, OWNER, name, base)

    _print_link(write_home(home, create), as_json)


@operator.command("list")
def list_operators(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List operators."""
    columns: Columns = {
        "name": "name",
        "scope": "scope",
        "password": "has_password",
        "created (utc)": when("created_at"),
        "revoked": when("revoked_at"),
    }
    print_list(Remote(home, url).collect("operators"), columns, as_json, "No operators.")


@operator.command("revoke")
def revoke_operator(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke an operator, their sessions, and all that they consented to."""
    print_record(Remote(home, url).send("DELETE", "operators", name), as_json)


@operator.command("link")
def create_link(name: str, as_json: JsonOption = False, home: HomeOption = None, url: LinkUrlOption = None) -> None:
    """Print a new one-time sign-in link. This works on the home directly."""
    console(name, as_json, home, url)


@operator.command("password")
def set_password(name: str, from_stdin: StdinOption = False, home: HomeOption = None) -> None:
    """Set an operator's password, and sign them out everywhere. This works on the home directly."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin import operators

    password_hash = _read_password(from_stdin)
    write_home(home, lambda connection: operators.set_password(connection, OWNER, name, password_hash))
    note(f"{name} has a new password, and is signed out everywhere.")


def console(
    name: Annotated[str | None, typer.Option("--operator", metavar="NAME", help="Default: the home's owner.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: LinkUrlOption = None,
) -> None:
    """Print a one-time link that signs you in to the web console."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin import operators

    who, base = OWNER.client if name is None else name, _base_url(home, url)
    _print_link(write_home(home, lambda connection: operators.create_link(connection, OWNER, who, base)), as_json)


def _base_url(home: Path | None, url: str | None) -> str:
    if url and not (url := origin_of(url)):
        raise Problem("invalid_option", "--url must start with http:// or https://.")
    located = Home.locate(home)
    return public_url_of(located) or url or next(iter(running_servers(located)), "http://127.0.0.1:8750")


def _read_password(from_stdin: bool) -> str:
    """Returns its hash."""
    from counterfoil_admin.passwords import hash_password

    if from_stdin:
        return hash_password(sys.stdin.readline().rstrip("\r\n"))
    return hash_password(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


def _print_link(link: JsonObject, as_json: bool) -> None:
    if as_json:
        print_json(link | {"expires_at": link["expires_at"].isoformat()})
    else:
        print(link["link"], flush=True)
        note(f"Open this link within 15 minutes to sign in as {link['name']}. It works once.")
