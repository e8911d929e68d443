"""`counterfoil token`, `client`, `operator`, `account` and `console`.

The commands that make a first credential need no server. They call `accounts`, as the admin operations do.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cluster.node_files import public_url_of, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.remote import admin_api, write_home
from counterfoil_admin.cli.terminal import (
    Columns,
    HomeOption,
    JsonOption,
    LimitOption,
    UrlOption,
    group,
    note,
    print_json,
    print_list,
    print_record,
    time_column,
)
from counterfoil_admin.http.urls import DEFAULT_URL, origin_of

if TYPE_CHECKING:
    from sqlalchemy import Connection

token = group("Create and revoke bearer tokens.")
client = group("Create, edit and revoke OAuth clients.")
operator = group("Manage the people who sign in, to consent and to use the console.")
account = group("See and revoke the accounts that people have connected at sources.")

ScopeOption = Annotated[str, typer.Option("--scope", metavar="SCOPES", help='Such as "mcp traces:read".')]
LinkUrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Where the link points, if no server has a --public-url.")
]
_TOOL_SEARCH_HELP = "Offer it search_tools and call_tool in place of its tools."
StdinOption = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


# Tokens


@token.command("create")
def create_token(
    scope: ScopeOption,
    name: Annotated[str | None, typer.Option("--client", metavar="NAME", help="Created if new or unnamed.")] = None,
    ttl: Annotated[str | None, typer.Option(metavar="DURATION", help="How long it lasts. Default: 30d.")] = None,
    home: HomeOption = None,
) -> None:
    """Print one revocable token. This works on the home directly, with or without a server."""
    from counterfoil.auth.principal import OWNER
    from counterfoil.auth.tokens import new_token
    from counterfoil_admin.accounts import clients

    fields = {"scope": scope, "client": name}
    if ttl is not None:
        fields["ttl"] = ttl
    wanted = clients.NewToken.parse(fields, "invalid_option")
    created = write_home(home, lambda connection: clients.create_token(connection, OWNER, wanted, new_token()))
    print(created["token"])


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
        "expires (utc)": time_column("expires_at"),
        "revoked": time_column("revoked_at"),
    }
    print_list(admin_api(home, url).collect("tokens", limit, client=name), columns, as_json, "No tokens.")


@token.command("revoke")
def revoke_token(token_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke a token, by its id in `token list`."""
    print_record(admin_api(home, url).send("DELETE", "tokens", token_id), as_json)


# Connected accounts


@account.command("list")
def list_accounts(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List connected accounts, newest first."""
    columns: Columns = {
        "id": "id",
        "person": "person",
        "source": "source",
        "method": "method",
        "connected (utc)": time_column("connected_at"),
    }
    print_list(admin_api(home, url).collect("accounts"), columns, as_json, "No accounts.")


@account.command("revoke")
def revoke_account(
    account_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None
) -> None:
    """Disconnect an account, by its id in `account list`."""
    print_record(admin_api(home, url).send("DELETE", "accounts", account_id), as_json)


# Clients


@client.command("create")
def create_client(
    name: str,
    scope: ScopeOption,
    tools: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these tools. Repeatable.")] = None,
    tool_search: Annotated[bool, typer.Option("--tool-search", help=_TOOL_SEARCH_HELP)] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Create a client and print its secret. This works on the home directly, with or without a server."""
    from counterfoil.auth.principal import OWNER
    from counterfoil.auth.tokens import new_client_secret
    from counterfoil_admin.accounts import clients

    fields = {"name": name, "scope": scope, "tools": tools or None, "tool_search": tool_search}
    wanted = clients.NewClient.parse(fields, "invalid_option")
    secret = new_client_secret()
    write_home(home, lambda connection: clients.create_client(connection, OWNER, wanted, secret))
    _print_credentials(name, secret, as_json)


@client.command("edit")
def edit_client(
    name: str,
    tools: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Its new list of tools. Repeatable. '*' is all.")
    ] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Take every tool from it.")] = False,
    tool_search: Annotated[bool | None, typer.Option("--tool-search/--no-tool-search", help=_TOOL_SEARCH_HELP)] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Change which tools a client may use, and whether it searches for them. Its tokens follow."""
    if tools and no_tools:
        raise Problem("invalid_option", "Give --tools or --no-tools, not both.")
    change: JsonObject = {}
    if tools or no_tools:
        change["tools"] = tools or []
    if tool_search is not None:
        change["tool_search"] = tool_search
    if not change:
        raise Problem("invalid_option", "Give --tools, --no-tools, --tool-search or --no-tool-search.")
    edited = admin_api(home, url).send("PATCH", "clients", name, body=change)
    print_record(edited if as_json else edited | {"tools": _shown_tools(edited)}, as_json)


@client.command("list")
def list_clients(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List clients."""
    columns: Columns = {
        "id": "client_id",
        "calls itself": lambda row: (row["registration"] or {}).get("client_name"),
        "scope": "scope",
        "tools": _shown_tools,
        "search": "tool_search",
        "created (utc)": time_column("created_at"),
        "revoked": time_column("revoked_at"),
    }
    print_list(admin_api(home, url).collect("clients"), columns, as_json, "No clients.")


@client.command("rotate")
def rotate_client(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Replace a client's secret."""
    rotated = admin_api(home, url).send("POST", "clients", name, "rotate")
    _print_credentials(name, rotated["client_secret"], as_json)


@client.command("revoke")
def revoke_client(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke a client and all its tokens."""
    print_record(admin_api(home, url).send("DELETE", "clients", name), as_json)


def _shown_tools(row: JsonObject) -> str:
    return "*" if row["tools"] is None else " ".join(row["tools"])


def _print_credentials(client_id: str, secret: str, as_json: bool) -> None:
    print_record({"client_id": client_id, "client_secret": secret}, as_json)
    if not as_json:
        note("The secret is shown only this once.")


# Operators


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
    from counterfoil.auth.tokens import new_secret
    from counterfoil_admin.accounts import operators

    if ask and from_stdin:
        raise Problem("invalid_option", "Give --password or --password-stdin, not both.")
    wanted = operators.NewOperator.parse({"name": name, "scope": scope}, "invalid_option")
    base_url = _link_base_url(home, url)
    password_hash = None
    if ask or from_stdin:
        password_hash = operators.hash_password(_read_password(from_stdin))

    def create(connection: "Connection") -> JsonObject:
        operators.create_operator(connection, OWNER, wanted, password_hash)
        return operators.create_link(connection, OWNER, name, base_url, new_secret("link"))

    _print_link(write_home(home, create), as_json)


@operator.command("list")
def list_operators(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List operators."""
    columns: Columns = {
        "name": "name",
        "scope": "scope",
        "password": "has_password",
        "created (utc)": time_column("created_at"),
        "revoked": time_column("revoked_at"),
    }
    print_list(admin_api(home, url).collect("operators"), columns, as_json, "No operators.")


@operator.command("revoke")
def revoke_operator(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Revoke an operator, their sessions, and all that they consented to."""
    print_record(admin_api(home, url).send("DELETE", "operators", name), as_json)


@operator.command("link")
def create_link(name: str, as_json: JsonOption = False, home: HomeOption = None, url: LinkUrlOption = None) -> None:
    """Print a new one-time sign-in link. This works on the home directly."""
    console(name, as_json, home, url)


@operator.command("password")
def set_password(name: str, from_stdin: StdinOption = False, home: HomeOption = None) -> None:
    """Set an operator's password, and sign them out everywhere. This works on the home directly."""
    from counterfoil.auth.principal import OWNER
    from counterfoil_admin.accounts import operators

    password_hash = operators.hash_password(_read_password(from_stdin))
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
    from counterfoil.auth.tokens import new_secret
    from counterfoil_admin.accounts import operators

    who = OWNER.client if name is None else name
    base_url = _link_base_url(home, url)
    secret = new_secret("link")
    link = write_home(home, lambda connection: operators.create_link(connection, OWNER, who, base_url, secret))
    _print_link(link, as_json)


def _link_base_url(home: Path | None, url: str | None) -> str:
    origin = origin_of(url) if url else None
    if url and not origin:
        raise Problem("invalid_option", "--url must start with http:// or https://.")
    located = Home.locate(home)
    return public_url_of(located) or origin or next(iter(running_servers(located)), DEFAULT_URL)


def _read_password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


def _print_link(link: JsonObject, as_json: bool) -> None:
    if as_json:
        print_json(link | {"expires_at": link["expires_at"].isoformat()})
    else:
        print(link["link"], flush=True)
        note(f"Open this link within 15 minutes to sign in as {link['name']}. It works once.")
