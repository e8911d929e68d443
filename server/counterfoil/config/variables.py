"""Fills in placeholders: `${NAME}` in any config, and the other forms that assistants' files have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterfoil.config.documents import within
from counterfoil.errors import ConfigError, Problem
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_secret_name


def _nested_text(depth: int) -> str:
    """A pattern for text that may itself hold placeholders, as the default in ${A:-${B}} does."""
    plain = "[^{}]*"
    if depth == 0:
        return plain
    return rf"{plain}(?:(?<=\$)\{{{_nested_text(depth - 1)}\}}{plain})*"


_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BRACED = rf"(?P<escape>\$)?\$\{{(?P<body>{_nested_text(8)})\}}"  # ${BODY}, or $${BODY} to keep it as text
_OPENCODE = r"\{(?P<opencode>(?:env|file):[^{}]*)\}"  # {env:NAME} or {file:PATH}
_BARE = rf"(?<!\$)\$(?P<bare>{_NAME})\b"  # $NAME
_PLACEHOLDER = re.compile(_BRACED)
_ASSISTANT_PLACEHOLDER = re.compile(f"{_BRACED}|{_OPENCODE}|{_BARE}")
_VARIABLE = re.compile(rf"(?:env:)?({_NAME})(?::-(.*))?", re.DOTALL)  # A body, with its name and its default
# Every shell sets these, so they are no answer to an input called `user` or `path`.
_SHELL_VARIABLES = {"HOME", "HOST", "HOSTNAME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TERM", "USER", "USERNAME"}


class Unfilled(ConfigError):
    """A placeholder whose value only an assistant has, such as a prompt's."""


@dataclass
class Variables:
    environment: Mapping[str, str]
    secrets: set[str] = field(default_factory=set)
    """Collects the secret values that were filled in."""

    def fill(self, value: Any, where: str = "") -> Any:
        """In every string of a value. `where` is the value's path, for error messages."""
        if isinstance(value, dict):
            return {key: self.fill(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, where) for item in value]
        if isinstance(value, str):
            return self.fill_text(value, where)
        return value

    def fill_text(self, text: str, where: str) -> str:
        def replace(match: re.Match[str]) -> str:
            if match["escape"]:
                return match[0][1:]
            return self.resolve(match["body"], where)

        return _PLACEHOLDER.sub(replace, text)

    def resolve(self, body: str, where: str) -> str:
        """The value of `${body}`."""
        variable = _VARIABLE.fullmatch(body)
        if not variable:
            raise Unfilled(
                f"{where}: ${{{body}}} cannot be filled in here. "
                "Put the value in an environment variable, and write ${NAME} in its place."
            )
        name, default = variable.groups()
        value = self.environment.get(name)
        if not value and default is not None:
            return Variables.fill_text(self, default, where)  # A default has only the braced form, in any file.
        if value is None:
            raise ConfigError(
                f"{where}: the variable {name} is not set. Export it, or give a default with ${{{name}:-value}}."
            )
        if may_be_secret(name):
            self.secrets.add(value)
        return value


@dataclass(kw_only=True)
class AssistantVariables(Variables):
    folder: Path
    """The folder that holds the file."""
    workspace: Path
    inputs: dict[str, JsonObject] = field(default_factory=dict)
    """VS Code's prompts, by id."""
    in_script: bool = False
    """Leave $NAME for the shell or interpreter that will read the text."""

    def fill_text(self, text: str, where: str) -> str:
        return _ASSISTANT_PLACEHOLDER.sub(lambda match: self._replace(match, where), text)

    def _replace(self, match: re.Match[str], where: str) -> str:
        if match["escape"]:
            return match[0][1:]
        if match["bare"]:
            return self._bare(match, where)
        if match["opencode"] and match["opencode"].startswith("file:"):
            return self._file(match["opencode"].removeprefix("file:"), where)
        return self.resolve(match["opencode"] or match["body"], where)

    def resolve(self, body: str, where: str) -> str:
        if body.startswith("input:"):
            return self._input(body.removeprefix("input:"), where)
        places = {
            "workspaceFolder": self.workspace,
            "workspaceRoot": self.workspace,
            "workspaceFolderBasename": self.workspace.name,
            "userHome": Path.home(),
            "pathSeparator": "/",
            "/": "/",
            "extensionPath": self.folder,
            "CLAUDE_PLUGIN_ROOT": self.environment.get("CLAUDE_PLUGIN_ROOT", self.folder),
            "CLAUDE_PROJECT_DIR": self.environment.get("CLAUDE_PROJECT_DIR", self.workspace),
        }
        if body in places:
            return str(places[body])
        return super().resolve(body, where)

    def _bare(self, match: re.Match[str], where: str) -> str:
        name = match["bare"]
        if self._is_literal(match):
            return match[0]
        if name not in self.environment:
            raise ConfigError(
                f"{where}: the variable {name} is not set. Export it. If the $ is part of the value, "
                "put the whole value in an environment variable, and write ${NAME} in its place."
            )
        return super().resolve(name, where)

    def _is_literal(self, match: re.Match[str]) -> bool:
        """Only Gemini CLI reads $NAME. In the others' files, a $ may be part of a password or a query."""
        if self.in_script:
            return True
        name = match["bare"]
        before = match.string[: match.start()][-1:]
        after = match.string[match.end() :][:1]
        if before.isalnum():  # Pa$SW0RD
            return not (name.isupper() and name in self.environment)
        return before in ("?", "&") and after == "="  # OData's ?$filter=

    def _input(self, input_id: str, where: str) -> str:
        prompt = self.inputs.get(input_id, {})
        variable = _variable_for_input(input_id)
        value = self.environment.get(variable)
        if input_id not in _SHELL_VARIABLES:
            value = self.environment.get(input_id) or value
        if not value and isinstance(prompt.get("default"), str):
            value = prompt["default"]
        if not value:
            raise Unfilled(f"{where}: ${{input:{input_id}}} has no value. Set the environment variable {variable}.")
        if prompt.get("password") or may_be_secret(variable):
            self.secrets.add(value)
        return value

    def _file(self, name: str, where: str) -> str:
        try:
            value = read_text(within(self.folder, name)).strip()
        except Problem as problem:
            raise Unfilled(f"{where}: {problem.message}") from None
        self.secrets.add(value)
        return value


def _variable_for_input(input_id: str) -> str:
    """`api-key` and `apiKey` both give `API_KEY`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", input_id)
    variable = re.sub(r"[^A-Z0-9]", "_", words.upper())
    if variable in _SHELL_VARIABLES or not re.fullmatch(_NAME, variable):
        return f"INPUT_{variable}"
    return variable


def may_be_secret(name: str) -> bool:
    """For the name of a variable, a header or an option."""
    return is_secret_name(name) or name.upper().endswith(("KEY", "AUTH", "_PAT", "_PASS", "_DSN"))
