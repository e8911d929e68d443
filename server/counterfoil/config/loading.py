"""Reads a config file, with its imports."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from counterfoil.config import assistants
from counterfoil.config.model import Config, SourceConfig
from counterfoil.config.variables import Variables
from counterfoil.errors import ConfigError, Problem
from counterfoil.files import read_text
from counterfoil.jsontext import JsonObject
from counterfoil.redaction import is_secret_name, secret_texts

EXAMPLE = Path(__file__).parent.parent / "example" / "counterfoil.toml"


@dataclass(frozen=True)
class LoadedConfig:
    path: Path
    config: Config
    secrets: frozenset[str]
    """Values to keep out of logs and traces."""


def find_config(given: Path | None) -> Path:
    local = Path("counterfoil.toml")
    return (given or (local if local.exists() else EXAMPLE)).absolute()


def load_config(path: Path, environment: Mapping[str, str] = os.environ) -> LoadedConfig:
    used: dict[str, str] = {}
    config = _read(path, environment, used)
    sources = dict(config.sources)
    for name in config.imports:
        imported = _read(path.parent / Path(name).expanduser(), environment, used)
        if imported.model_fields_set - {"sources"}:
            raise ConfigError(f"{path}: {name} holds more than sources, and only sources can be imported.")
        if twice := sorted(imported.sources.keys() & sources.keys()):
            raise ConfigError(f"{path}: the source '{twice[0]}' is defined again in {name}. Remove one of them.")
        sources |= imported.sources
    sources = {name: source for name, source in sources.items() if source.enabled}
    secrets = {value for name, value in used.items() if _may_be_secret(name)}
    secrets.update(*map(_secrets_of, sources.values()))
    return LoadedConfig(path, config.model_copy(update={"sources": sources}), frozenset(secret_texts(list(secrets))))


def _read(path: Path, environment: Mapping[str, str], used: dict[str, str]) -> Config:
    text, folder = read_text(path), path.absolute().parent
    try:
        document = _parse(text, path.suffix.lower())
        servers = assistants.servers_in(document)
        if servers is None or "sources" in document or (path.suffix == ".toml" and "mcp_servers" not in document):
            document = Variables(environment, folder, used=used).fill(document)
        else:
            document = {"sources": assistants.as_sources(servers, Variables(environment, folder, True, used))}
        config = Config.parse(document, "invalid_config")
    except Problem as problem:
        raise ConfigError(f"{path}: {problem.message}") from None
    anchored = {name: _anchor(source, folder) for name, source in config.sources.items()}
    return config.model_copy(update={"sources": anchored})


def _parse(text: str, suffix: str) -> JsonObject:
    is_json = suffix in (".json", ".jsonc") or (suffix != ".toml" and text.lstrip()[:1] in ("{", "/"))
    try:
        document = _parse_json(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("<string>:", "line ")
        raise ConfigError(f"this is not valid {'JSON' if is_json else 'TOML'}: {reason}.") from None
    if not isinstance(document, dict):
        raise ConfigError('the file must hold one object, such as {"mcpServers": {...}}.')
    return document


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        import json5  # slow, so kept for files with comments or trailing commas

        return json5.loads(text)


def _anchor(source: SourceConfig, folder: Path) -> SourceConfig:
    """Makes paths relative to the file that names them. Arguments follow, through the working directory."""
    update = {"cwd": str(folder / Path(source.cwd or "").expanduser())}
    if source.command and "/" in source.command:
        update["command"] = str(folder / Path(source.command).expanduser())
    if source.python and source.python.endswith(".py"):
        update["python"] = str(folder / Path(source.python).expanduser())
    return source.model_copy(update=update)


def _may_be_secret(name: str) -> bool:
    return is_secret_name(name) or name.upper().endswith(("KEY", "AUTH", "_PAT", "_PASS", "_DSN"))


def _secrets_of(source: SourceConfig) -> set[str]:
    named = [*source.env.items(), *source.headers.items(), *pairwise(source.args)]
    named += [(name, value) for name, _, value in (arg.partition("=") for arg in source.args)]
    secrets = set()
    for text in (source.url or "", *source.args, *source.env.values()):
        try:
            parts = urlsplit(text)
        except ValueError:
            continue
        secrets.add(parts.password or "")
        named += parse_qsl(parts.query)
    values = {value for name, value in named if _may_be_secret(name)}
    return secrets | values | {value.removeprefix("Bearer ") for value in values}
