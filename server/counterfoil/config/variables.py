"""Fills in the placeholders that config files use for secrets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from counterfoil.errors import ConfigError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BODY = reduce(lambda inner, _: rf"[^{{}}]*(?:(?<=\$)\{{{inner}\}}[^{{}}]*)*", range(8), "[^{}]*")  # ${A:-${B}}
_BRACED = rf"(?P<escape>\$)?\$\{{(?P<body>{_BODY})\}}"
_OURS = re.compile(_BRACED)
_THEIRS = re.compile(rf"{_BRACED}|\{{(?P<opencode>(?:env|file):[^{{}}]*)\}}|(?<!\$)\$(?P<bare>{_NAME})\b")
_VARIABLE = re.compile(rf"(?:env:)?({_NAME})(?::-(.*))?", re.DOTALL)


@dataclass
class Variables:
    environment: Mapping[str, str]
    folder: Path
    foreign: bool = False
    """Also read the spellings of assistants' own files."""
    used: dict[str, str] = field(default_factory=dict)
    in_script: bool = False
    """Leave $NAME for the shell or interpreter that will read the text."""

    @property
    def workspace(self) -> Path:
        return self.folder.parent if self.folder.name in (".vscode", ".cursor") else self.folder

    def fill(self, value: Any, where: str = "") -> Any:
        if isinstance(value, dict):
            return {key: self.fill(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, where) for item in value]
        if isinstance(value, str):
            return (_THEIRS if self.foreign else _OURS).sub(lambda match: self._resolve(match, where), value)
        return value

    def _resolve(self, match: re.Match[str], where: str) -> str:
        groups = match.groupdict()
        if groups["escape"]:
            return match[0][1:]
        bare = groups.get("bare")
        if bare and self._is_literal(match):
            return match[0]
        body = groups["body"] or groups.get("opencode") or bare or ""
        places = {
            "workspaceFolder": self.workspace,
            "workspaceFolderBasename": self.workspace.name,
            "userHome": Path.home(),
        }
        if self.foreign and (place := (places | dict.fromkeys(("pathSeparator", "/"), "/")).get(body)):
            return str(place)
        if not (variable := _VARIABLE.fullmatch(body)):
            raise ConfigError(
                f"{where}: {match[0]} cannot be filled in here. "
                "Put the value in an environment variable, and write ${NAME} in its place."
            )
        name, default = variable.groups()
        value = self.environment.get(name)
        if not value and default is not None:
            return _OURS.sub(lambda inner: self._resolve(inner, where), default)
        if value is None and bare:
            raise ConfigError(
                f"{where}: the variable {name} is not set. Export it. If the $ is part of the value, "
                "put the whole value in an environment variable, and write ${NAME} in its place."
            )
        if value is None:
            raise ConfigError(
                f"{where}: the variable {name} is not set. Export it, or give a default with ${{{name}:-value}}."
            )
        self.used[name] = value
        return value

    def _is_literal(self, match: re.Match[str]) -> bool:
        """Only Gemini CLI reads $NAME. In the others' files, a $ may be part of a password or a query."""
        name, before, after = match["bare"], match.string[: match.start()][-1:], match.string[match.end() :][:1]
        if before.isalnum():  # Pa$SW0RD
            return self.in_script or not (name.isupper() and name in self.environment)
        return self.in_script or (before in ("?", "&") and after == "=")  # OData's ?$filter=
