"""`counterfoil connect`."""

import json
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cluster.presence import public_url_of, running_configs, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.options import HomeOption, UrlOption
from counterfoil_admin.cli.output import note
from counterfoil_admin.cli.remote import Remote
from counterfoil_admin.site import origin_of


class Assistant(StrEnum):
    CLAUDE_CODE = "claude-code"
    CLAUDE_DESKTOP = "claude-desktop"
    CURSOR = "cursor"
    VSCODE = "vscode"
    CODEX = "codex"


_FILES = {
    Assistant.CLAUDE_CODE: ".mcp.json in your project",
    Assistant.CLAUDE_DESKTOP: "claude_desktop_config.json (Settings, Developer, Edit Config), then restart the app",
    Assistant.CURSOR: ".cursor/mcp.json in your project, or ~/.cursor/mcp.json",
    Assistant.VSCODE: ".vscode/mcp.json in your project",
    Assistant.CODEX: "~/.codex/config.toml",
}
_SIGN_IN_STEPS = {
    Assistant.CLAUDE_CODE: "start Claude Code, enter `/mcp`, choose counterfoil and then Authenticate",
    Assistant.CURSOR: "open Cursor's list of MCP servers, turn counterfoil on and choose Connect",
    Assistant.VSCODE: "run `MCP: List Servers` in VS Code, start counterfoil and allow it to authenticate",
    Assistant.CODEX: "run `codex mcp login counterfoil`",
}
_OTHER_ENTRIES = (
    "Remove the assistant's other entries for the same servers, or it can go round the gateway.\n"
    "If the gateway serves or imports that file, it still needs them. So first copy the file within its folder,\n"
    "and use the copy in --config or `import`."
)


def connect(
    assistant: Annotated[Assistant, typer.Argument(metavar="|".join(Assistant))],
    with_token: Annotated[
        bool, typer.Option("--token", help="Make a token and include it, in place of signing in.")
    ] = False,
    as_program: Annotated[bool, typer.Option("--stdio", help="Have the assistant start `counterfoil stdio`.")] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="For --stdio. Default: the server's.")] = None,
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --token and --stdio. Default: the assistant's name.")
    ] = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Print what to paste into an assistant's config. Everything else goes to stderr."""
    located, client = Home.locate(home), client or assistant.value
    if url and not origin_of(url):
        raise Problem("invalid_option", "The server's URL must start with http:// or https://.")
    token = (
        Remote(home, url).send("POST", "tokens", body={"scope": "mcp", "client": client})["token"]
        if with_token
        else None
    )
    if as_program or assistant is Assistant.CLAUDE_DESKTOP:  # whose file can only start programs
        entry = _program(client, located, config, url, token)
        after = "It uses the running gateway, or serves in its own process if there is none."
        if located.database_url and not url:
            after += " For that, add COUNTERFOIL_DATABASE_URL to its env, and the variable for the keys if you use one."
    else:
        entry = {"url": f"{origin_of(url or '') or _served_at(located)}/mcp"}
        entry |= {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
        link = shlex.join(["counterfoil", "console", *(["--home", str(located.path)] if home else [])])
        after = (
            f"Then {_SIGN_IN_STEPS[assistant]}. That opens a page for your consent.\n"
            f"To be signed in there, first open the link that `{link}` prints."
        )
        if token:
            after = "The token lasts 30 days. Keep this file out of version control."
    note(f"Add this to {_FILES[assistant]}:")
    print(snippet(assistant, entry))
    note(f"{after}\n{_OTHER_ENTRIES}")


def snippet(assistant: Assistant, entry: JsonObject) -> str:
    if assistant is Assistant.CODEX:
        lines = (f"{'http_headers' if key == 'headers' else key} = {_toml(value)}" for key, value in entry.items())
        return "\n".join(["[mcp_servers.counterfoil]", *lines])
    if assistant in (Assistant.CLAUDE_CODE, Assistant.VSCODE):
        entry = {"type": "http" if "url" in entry else "stdio"} | entry
    return json.dumps({"servers" if assistant is Assistant.VSCODE else "mcpServers": {"counterfoil": entry}}, indent=2)


def _program(client: str, home: Home, config: Path | None, url: str | None, token: str | None) -> JsonObject:
    """With whole paths: an assistant has its own PATH and working folder."""
    program = Path(sys.argv[0]).absolute()
    words = [str(program)] if program.name == "counterfoil" else [sys.executable, "-m", "counterfoil_admin"]
    config = config or _own_config(home)
    if not config and not url:
        note("There is no config, so with no server running it will serve the example task tracker. Give --config.")
    words += ["stdio", "--client", client, "--home", str(home.path)]
    words += ["--url", url] if url else ["--config", str(config.absolute())] if config else []
    if url and not token and origin_of(url) not in running_servers(home):
        raise Problem("invalid_option", "A server elsewhere needs a token. Add --token, with COUNTERFOIL_TOKEN set.")
    return {"command": words[0], "args": words[1:]} | ({"env": {"COUNTERFOIL_TOKEN": token}} if token else {})


def _own_config(home: Home) -> Path | None:
    from counterfoil.config.loading import EXAMPLE, find_config

    return next((path for path in (*running_configs(home).values(), find_config(None)) if path != EXAMPLE), None)


def _served_at(home: Home) -> str:
    if not (url := public_url_of(home) or next(iter(running_servers(home)), None)):
        note("No server is running on this home, so this is the default address.")
    return url or "http://127.0.0.1:8750"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
