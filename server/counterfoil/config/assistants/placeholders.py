"""The placeholders that assistants' files have besides `${NAME}`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.config.documents import within
from counterfoil.config.secrets import may_be_secret
from counterfoil.config.variables import BRACED, NAME, Unfilled, Variables
from counterfoil.errors import ConfigError, Problem
from counterfoil.util.files import read_text
from counterfoil.util.jsontext import JsonObject

_PLACEHOLDER = re.compile(rf"{BRACED}|\{{(?P<opencode>(?:env|file):[^{{}}]*)\}}|(?<!\$)\$(?P<bare>{NAME})\b")
# Every shell sets these, so they are no answer to an input called `user` or `path`.
_SHELL_VARIABLES = {"HOME", "HOST", "HOSTNAME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TERM", "USER", "USERNAME"}


@dataclass(kw_only=True)
class AssistantVariables(Variables):
    folder: Path
    """The file's own."""
    workspace: Path
    inputs: dict[str, JsonObject] = field(default_factory=dict)
    """VS Code's prompts, by id."""
    in_script: bool = False
    """Leave $NAME for the shell or interpreter that will read the text."""

    def fill_text(self, text: str, where: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._replace(match, where), text)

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
        variable = variable_for_input(input_id)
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


def variable_for_input(input_id: str) -> str:
    """`api-key` and `apiKey` both give `API_KEY`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", input_id)
    variable = re.sub(r"[^A-Z0-9]", "_", words.upper())
    if variable in _SHELL_VARIABLES or not re.fullmatch(NAME, variable):
        return f"INPUT_{variable}"
    return variable
