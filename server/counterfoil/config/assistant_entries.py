"""Turns one server of an assistant's file into a source. Keys that only the assistant needs are ignored."""

import io
import os
import re
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from counterfoil.config.assistant_files import URL_KEYS, Server
from counterfoil.config.assistant_switches import bridge_filter, entry_filters, read_flag
from counterfoil.config.documents import list_at, object_at, value_at, within
from counterfoil.config.model import AssistantSettings, SourceConfig
from counterfoil.config.variables import AssistantVariables, Unfilled
from counterfoil.errors import ConfigError, Problem
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import explain

_NO_SANDBOX = (
    "its entry has sandboxEnabled, and the gateway has no sandbox to run it in. "
    "Make its command start it in a container, and then remove that key"
)
_COUNTERFOIL_STDIO = re.compile(r"(?:^|[\s/\\])counterfoil(?:_admin|\.exe|[@:=]\S+)?\s+stdio(?!\S)")
_SHELL = re.compile(r"(?:.*[/\\])?(?:(?:a|ba|da|fi|k|z)?sh|pwsh|powershell)(?:\.exe)?")
_INTERPRETER = re.compile(r"(?:.*[/\\])?(?:node|bun|perl|php|ruby|python[\d.]*)(?:\.exe)?")
_MAX_SECONDS = 86400  # The longest timeout that a policy takes.
_CLINE_KEYS = {"alwaysAllow", "autoApprove", "transportType"}
_CLINE_MAX_SECONDS = 3600
_FOLDERS_IN_SECONDS = (".roo", ".kilocode", ".zed", "zed")


class _CannotServe(ConfigError):
    """The entry is not a mistake in the file, so it stops only its own source."""


class Entry:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._name = server.name
        self._values = _flattened(server.entry)

    @property
    def is_blank(self) -> bool:
        return not self._url and not self._words

    @property
    def is_this_gateway(self) -> bool:
        """The file may be the one that `counterfoil connect` was pasted into. Serving ourselves would never end."""
        if self._url:
            return self._server.own_name == "counterfoil"
        return _starts_this_gateway(self._words)

    def as_source(self, path: Path, variables: AssistantVariables, amendment: JsonObject) -> SourceConfig:
        """`amendment` is what our own config adds to this source. One that cannot be served is returned stopped."""
        settings = AssistantSettings()
        try:
            settings = self._settings(path)
            fields = self._remote(variables) if self._url else self._program(variables)
            return self._validated(fields | amendment).with_assistant(settings)
        except ConfigError as error:
            # One file holds all of Claude Code's projects, and old ones are seldom kept in order.
            if not (isinstance(error, _CannotServe | Unfilled) or self._server.is_in_project):
                raise
            stopped = replace(settings, why_stopped=error.message.rstrip("."))
            return self._as_written(amendment).with_assistant(stopped)

    @property
    def _url(self) -> Any:
        if self._values.get("type") in ("stdio", "local") and self._words:
            return None
        urls = [self._values.get(key) for key in URL_KEYS]
        return next((url for url in urls if url and str(url).strip()), None)

    @property
    def _words(self) -> list[str]:
        """The command and its arguments, as text. It is for validation to complain of other types."""
        command = self._values.get("command") or []
        words = command if isinstance(command, list) else [command]
        if not words or not str(words[0]).strip():
            return []
        return [str(word) for word in (*words, *list_at(self._values, "args"))]

    def _settings(self, path: Path) -> AssistantSettings:
        filters = [*self._server.filters, *entry_filters(self._name, self._values)]
        if _server_behind_mcp_remote(self._words):
            filters.append(bridge_filter(self._words))
        return AssistantSettings(
            filters=tuple(each for each in filters if each.switches),
            timeout_seconds=_timeout_seconds(self._name, self._values, path),
        )

    def _remote(self, variables: AssistantVariables) -> JsonObject:
        headers = self._table("headers") | self._table("http_headers")
        for header, variable in self._table("env_http_headers").items():
            headers[header] = f"${{{variable}}}"
        if self._values.get("bearer_token_env_var"):
            headers["Authorization"] = f"Bearer ${{{self._values['bearer_token_env_var']}}}"
        is_sse = any(self._values.get(key) == "sse" for key in ("type", "transportType", "transport"))

        url = variables.fill_text(str(self._url), f"{self._name}.url").strip()
        if not url.lower().startswith(("http://", "https://")):
            raise _CannotServe("its url does not start with http:// or https://")
        return {
            "url": url,
            "headers": variables.fill(_without_nulls(headers), f"{self._name}.headers"),
            "transport": "sse" if is_sse else None,
        }

    def _program(self, variables: AssistantVariables) -> JsonObject:
        if read_flag(self._values, "sandboxEnabled", self._name):
            raise _CannotServe(_NO_SANDBOX)
        env = self._environment(variables)
        env_texts = {key: str(value) for key, value in env.items()}

        bridged = _server_behind_mcp_remote(self._words)
        if bridged:
            bridge_variables = replace(variables, environment={**variables.environment, **env_texts})
            return dict(bridge_variables.fill(bridged, self._name))

        variables = replace(variables, environment={**env_texts, **variables.environment})
        cwd = variables.fill(self._values.get("cwd") or "", f"{self._name}.cwd")
        folder = within(self._server.workspace, str(cwd))
        command, *args = self._command_line(variables, folder)
        if isinstance(command, str) and "/" in command:
            command = str(within(folder, command))
        return {"command": command, "args": args, "env": env, "cwd": str(folder)}

    def _command_line(self, variables: AssistantVariables, folder: Path) -> list[Any]:
        command = self._values["command"]
        args = self._values.get("args") or []
        if not isinstance(args, list):
            raise ConfigError(f"{self._name}.args: write a list.")
        if isinstance(command, list):
            words = [*command, *args]
        elif not args and _is_whole_line(command, folder):
            words = self._split(command)
        else:
            words = [command, *args]

        script = _script_position([str(word) for word in words])
        filled = [variables.fill(words[0], f"{self._name}.command")]
        for index, word in enumerate(words[1:], 1):
            filled.append(replace(variables, in_script=index == script).fill(word, f"{self._name}.args"))
        return filled

    def _split(self, line: str) -> list[str]:
        try:
            return shlex.split(line)
        except ValueError as error:
            raise ConfigError(f"{self._name}.command: {error}.") from None

    def _environment(self, variables: AssistantVariables) -> JsonObject:
        env: JsonObject = {}
        for item in list_at(self._values, "env_vars"):  # Codex passes these on.
            name = str(value_at(item, "name") or item)
            if name in variables.environment:
                env[name] = variables.environment[name]
        env |= self._env_file(variables)
        env |= variables.fill(self._table("env") | self._table("environment"), f"{self._name}.env")
        return _without_nulls(env)

    def _env_file(self, variables: AssistantVariables) -> dict[str, str]:
        name = self._values.get("envFile")
        if not name or not isinstance(name, str):
            return {}
        path = within(self._server.workspace, variables.fill(name, f"{self._name}.envFile"))
        try:
            return _read_env_file(path)
        except Problem as problem:
            raise _CannotServe(f"{self._name}.envFile: {problem.message}") from None

    def _table(self, key: str) -> JsonObject:
        table = self._values.get(key) or {}
        if not isinstance(table, dict):
            raise ConfigError(f"{self._name}.{key}: write an object of names and values.")
        return table

    def _validated(self, fields: JsonObject) -> SourceConfig:
        try:
            return SourceConfig.model_validate(fields)
        except ValidationError as error:
            raise ConfigError(f"{self._name}: {explain(error)}") from None

    def _as_written(self, amendment: JsonObject) -> SourceConfig:
        """Enough to show a source that is never started."""
        prefix = str(amendment.get("prefix", ""))
        if self._url:
            return SourceConfig.model_construct(url=str(self._url), transport="http", prefix=prefix)
        return SourceConfig.model_construct(command=self._words[0], args=self._words[1:], prefix=prefix)


def _flattened(entry: JsonObject) -> JsonObject:
    """Cline may nest the keys under `transport`, and Zed under `command`."""
    entry = entry | object_at(entry, "transport")
    nested = object_at(entry, "command")
    if isinstance(entry.get("command"), dict):
        return entry | nested | {"command": nested.get("path")}
    return entry


def _is_whole_line(command: Any, folder: Path) -> bool:
    """Cursor takes `"command": "npx -y server"`. A path with a space in it is one word."""
    if not isinstance(command, str) or len(command.split()) < 2:
        return False
    if re.search(r"[/\\$]", command.split()[0]):
        return False
    return not os.path.exists(folder / command)  # noqa: PTH110 (pathlib raises for a name that is too long)


def _without_nulls(table: JsonObject) -> JsonObject:
    return {name: value for name, value in table.items() if value is not None}


def _read_env_file(path: Path) -> dict[str, str]:
    """Values are taken as they are written: a ${NAME} in one is not filled in."""
    # `dotenv_values` would only log a bad line, and start the source without that variable.
    from dotenv.parser import parse_stream

    env = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        if binding.error:
            text = binding.original.string
            blank_lines = text.removesuffix(text.lstrip()).count("\n")
            line = binding.original.line + blank_lines
            raise Problem("invalid_file", f"{path}: line {line} is not NAME=value. Check its quotes.")
        if binding.key and binding.value is not None:
            env[binding.key] = binding.value
    return env


# What a command line shows


def _starts_this_gateway(words: list[str]) -> bool:
    return bool(_COUNTERFOIL_STDIO.search(" ".join(words)))


def _script_position(words: list[str]) -> int | None:
    """The position of the script in `sh -c SCRIPT` or `node -e SCRIPT`, even behind `docker run` or `env`."""
    after_shell = False
    for index, (word, option) in enumerate(pairwise(words)):
        after_shell = after_shell or bool(_SHELL.fullmatch(word))
        if after_shell and re.fullmatch(r"-[a-z]*c|--?[cC]ommand", option):
            return index + 2
        if _INTERPRETER.fullmatch(word) and option in ("-c", "-e", "-r", "--eval"):
            return index + 2
    return None


def _server_behind_mcp_remote(words: list[str]) -> JsonObject | None:
    """The server behind `npx mcp-remote URL --header ...`, where we can reach it ourselves."""
    if not any(word.partition("@")[0] == "mcp-remote" for word in words):
        return None
    url = next((word for word in words if word.startswith(("http://", "https://"))), None)
    options = list(pairwise(words))
    headers = {}
    for option, value in options:
        if option == "--header":
            name, _, text = value.partition(":")
            headers[name.strip()] = text.strip()
    if not url or (not headers and url.startswith("https://")):
        return None  # mcp-remote may be there to sign in through a browser.
    transport = "sse" if ("--transport", "sse-only") in options else None
    return {"url": url, "headers": headers, "transport": transport}


# Timeouts


def _timeout_seconds(name: str, entry: JsonObject, path: Path) -> float | None:
    if entry.get("tool_timeout_sec"):
        seconds = _number(entry["tool_timeout_sec"], f"{name}.tool_timeout_sec")
    elif value_at(entry, "timeout", "execution"):
        seconds = _number(entry["timeout"]["execution"], f"{name}.timeout.execution") / 1000
    elif entry.get("timeout") and not isinstance(entry["timeout"], dict):
        number = _number(entry["timeout"], f"{name}.timeout")
        seconds = number if _is_in_seconds(number, entry, path) else number / 1000
    else:
        return None
    if seconds <= 0:
        return None
    return min(seconds, _MAX_SECONDS)


def _is_in_seconds(number: float, entry: JsonObject, path: Path) -> bool:
    """`timeout` is in seconds for Cline, Roo Code and Zed, and in milliseconds for the other assistants."""
    if number < 1000:
        return True  # Nobody gives a tool less than a second.
    if number > _CLINE_MAX_SECONDS:
        return False
    if path.name.endswith("mcp_settings.json") or path.parent.name in _FOLDERS_IN_SECONDS:
        return True
    return not _CLINE_KEYS.isdisjoint(entry)


def _number(value: object, where: str) -> float:
    try:
        return TypeAdapter(FiniteFloat).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{where}: write a number.") from None
