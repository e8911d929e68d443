"""`counterfoil connect`: prints the entry that adds the gateway, or its hook, to an assistant's config file."""

import json
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cluster.node_files import public_url_of, running_configs, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.hooks.assistants import ASSISTANTS
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.assistants.hook import main as run_hook
from counterfoil_admin.cli.remote import admin_api, server_origin
from counterfoil_admin.cli.terminal import HomeOption, UrlOption, note
from counterfoil_admin.http.urls import DEFAULT_URL, origin_of


class Assistant(StrEnum):
    CLAUDE_CODE = "claude-code"
    CLAUDE_DESKTOP = "claude-desktop"
    CURSOR = "cursor"
    VSCODE = "vscode"
    CODEX = "codex"
    GEMINI = "gemini"


_CONFIG_FILES = {
    Assistant.CLAUDE_CODE: ".mcp.json in your project",
    Assistant.CLAUDE_DESKTOP: "claude_desktop_config.json (Settings, Developer, Edit Config), then restart the app",
    Assistant.CURSOR: ".cursor/mcp.json in your project, or ~/.cursor/mcp.json",
    Assistant.VSCODE: ".vscode/mcp.json in your project",
    Assistant.CODEX: "~/.codex/config.toml",
    Assistant.GEMINI: ".gemini/settings.json in your project, or ~/.gemini/settings.json",
}
_SIGN_IN_STEPS = {
    Assistant.CLAUDE_CODE: "start Claude Code, enter `/mcp`, choose counterfoil and then Authenticate",
    Assistant.CURSOR: "open Cursor's list of MCP servers, turn counterfoil on and choose Connect",
    Assistant.VSCODE: "run `MCP: List Servers` in VS Code, start counterfoil and allow it to authenticate",
    Assistant.CODEX: "run `codex mcp login counterfoil`",
    Assistant.GEMINI: "start Gemini CLI and enter `/mcp auth counterfoil`",
}
_OTHER_ENTRIES_ADVICE = (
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
    hooks: Annotated[bool, typer.Option("--hooks", help="Print the hooks that check its answers instead.")] = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --stdio and --hooks. Default: the server's.")
    ] = None,
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --token, --stdio and --hooks. Default: its name.")
    ] = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Print what to paste into an assistant's config. Everything else goes to stderr."""
    located = Home.locate(home)
    origin = server_origin(url) if url else None
    if hooks:
        if with_token or as_program:
            raise Problem("invalid_option", "--hooks prints other settings. Use it without --token and --stdio.")
        _print_hooks(assistant, located, config, client, origin)
        return

    client = client or assistant.value
    token = None
    if with_token:
        token = admin_api(home, url).send("POST", "tokens", body={"scope": "mcp", "client": client})["token"]

    if as_program or assistant is Assistant.CLAUDE_DESKTOP:  # whose file can only start programs
        entry = _stdio_entry(client, located, config, url, token)
        advice = "It uses the running gateway, or serves in its own process if there is none."
        if located.database_url and not url:
            advice += (
                " For that, add COUNTERFOIL_DATABASE_URL to its env, and the variable for the keys if you use one."
            )
    else:
        entry = {"url": f"{origin or _server_url(located)}/mcp"}
        if token:
            entry["headers"] = {"Authorization": f"Bearer {token}"}
            advice = "The token lasts 30 days. Keep this file out of version control."
        else:
            advice = _sign_in_advice(assistant, located.path if home else None)

    note(f"Add this to {_CONFIG_FILES[assistant]}:")
    print(snippet(assistant, entry))
    note(f"{advice}\n{_OTHER_ENTRIES_ADVICE}")


def hook(
    assistant: Annotated[str, typer.Argument(metavar="|".join(ASSISTANTS))],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For when no server runs. Default: ./counterfoil.toml.")
    ] = None,
    client: Annotated[str | None, typer.Option(metavar="NAME", help="For its runs. Default: the assistant.")] = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Check a coding assistant's answers, as its hook. Reads one event on stdin; see `connect ASSISTANT --hooks`."""
    # This declares the command for --help. `cli/main.py` usually starts it directly, which is faster.
    options = {"config": config, "client": client, "home": home, "url": url}
    run_hook([assistant, *(f"--{name}={value}" for name, value in options.items() if value)])


def _print_hooks(assistant: Assistant, home: Home, config: Path | None, client: str | None, url: str | None) -> None:
    from counterfoil.config.loading import load_rules
    from counterfoil_admin.accounts.clients import check_name

    hooks = ASSISTANTS.get(assistant)
    if not hooks:
        raise Problem("invalid_option", f"There is no hook for {assistant}. Choose from: {', '.join(ASSISTANTS)}.")
    command = [*_own_command(), "hook", hooks.name, "--home", str(home.path)]
    if client:
        check_name(client)
        command += ["--client", client]
    if config:
        load_rules(config)  # so that a mistake shows now, and not after every answer
    config = config or _config_in_use(home)
    if url:
        command += ["--url", url]
    elif config:
        command += ["--config", str(config.absolute())]

    note(f"Merge this into {hooks.settings_file}:")
    print(json.dumps(hooks.settings(shlex.join(command)), indent=2))
    if assistant is Assistant.CODEX:
        note("Codex runs a hook only once you trust it. Review these when you next start it.")
    if url:
        note("Set COUNTERFOIL_TOKEN where the assistant starts, to a token of the client that it uses for /mcp.")
    else:
        note("It works with or without a running server. With one, `counterfoil runs list` shows each turn.")


def _own_command() -> list[str]:
    program = Path(sys.argv[0]).absolute()
    return [str(program)] if program.name == "counterfoil" else [sys.executable, "-m", "counterfoil_admin"]


def snippet(assistant: Assistant, entry: JsonObject) -> str:
    """The entry, in the format of that assistant's file."""
    if assistant is Assistant.CODEX:
        lines = ["[mcp_servers.counterfoil]"]
        for key, value in entry.items():
            toml_key = "http_headers" if key == "headers" else key
            lines.append(f"{toml_key} = {_toml(value)}")
        return "\n".join(lines)
    if assistant in (Assistant.CLAUDE_CODE, Assistant.VSCODE):
        transport = "http" if "url" in entry else "stdio"
        entry = {"type": transport, **entry}
    if assistant is Assistant.GEMINI:  # where `url` would mean the older SSE transport
        entry = {"httpUrl" if key == "url" else key: value for key, value in entry.items()}
    root_key = "servers" if assistant is Assistant.VSCODE else "mcpServers"
    return json.dumps({root_key: {"counterfoil": entry}}, indent=2)


def _stdio_entry(client: str, home: Home, config: Path | None, url: str | None, token: str | None) -> JsonObject:
    """Its paths are absolute, since an assistant has its own PATH and working folder."""
    command = [*_own_command(), "stdio", "--client", client, "--home", str(home.path)]
    config = config or _config_in_use(home)
    if url:
        if not token and origin_of(url) not in running_servers(home):
            raise Problem(
                "invalid_option", "A server elsewhere needs a token. Add --token, with COUNTERFOIL_TOKEN set."
            )
        command += ["--url", url]
    elif config:
        command += ["--config", str(config.absolute())]
    else:
        note("There is no config, so with no server running it will serve the example task tracker. Give --config.")
    entry: JsonObject = {"command": command[0], "args": command[1:]}
    if token:
        entry["env"] = {"COUNTERFOIL_TOKEN": token}
    return entry


def _config_in_use(home: Home) -> Path | None:
    """A running server's, or else the one that `serve` would find. The built-in example does not count."""
    from counterfoil.config.loading import EXAMPLE, find_config

    for path in [*running_configs(home).values(), find_config(None)]:
        if path != EXAMPLE:
            return path
    return None


def _server_url(home: Home) -> str:
    url = public_url_of(home) or next(iter(running_servers(home)), None)
    if url:
        return url
    note("No server is running on this home, so this is the default address.")
    return DEFAULT_URL


def _sign_in_advice(assistant: Assistant, home: Path | None) -> str:
    command = ["counterfoil", "console"]
    if home:
        command += ["--home", str(home)]
    return (
        f"Then {_SIGN_IN_STEPS[assistant]}. That opens a page for your consent.\n"
        f"To be signed in there, first open the link that `{shlex.join(command)}` prints."
    )


def _toml(value: object) -> str:
    """For text, a list of text, or a table of text. JSON writes the first two as TOML does."""
    if isinstance(value, dict):
        pairs = [f"{key} = {_toml(item)}" for key, item in value.items()]
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value, ensure_ascii=False)
