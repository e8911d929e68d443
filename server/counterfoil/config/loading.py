"""Reads a config file, with its imports."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterfoil.config import assistants
from counterfoil.config.model import Config, ModelConfig, SourceConfig
from counterfoil.config.secrets import secrets_in
from counterfoil.config.variables import Variables
from counterfoil.errors import ConfigError, Problem, suggest
from counterfoil.files import read_text
from counterfoil.jsontext import JsonObject

EXAMPLE = Path(__file__).parent.parent / "example" / "counterfoil.toml"
_AMENDABLE = {"enabled", "prefix", "protocol", "questions", "transport"}
_OFF = {"command": "false", "enabled": False}
_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?\*/|(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|["'\\/bfnrt\r\n]|(?P<unknown>.))""")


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
    document = _read(path, environment, used)
    amendments = _take_amendments(document)
    config = _config_of(document, path)
    sources, off = dict(config.sources), {name for name, entry in amendments.items() if _is_off(entry)}
    for name in config.imports:
        document = _read(other := _within(path.parent, name), environment, used, off=off)
        for source, entry in _sources_in(document).items():
            entry |= amendments.pop(source, {})
        imported = _config_of(document, other)
        if imported.model_fields_set - {"sources"}:
            raise ConfigError(f"{path}: {name} holds more than sources, and only sources can be imported.")
        if twice := sorted(imported.sources.keys() & sources.keys()):
            raise ConfigError(f"{path}: the source '{twice[0]}' is defined again in {name}. Remove one of them.")
        sources |= imported.sources
    if amendments:
        name = next(iter(amendments))
        message = f"sources.{name} has no command, url or python, and no imported file serves a source of that name."
        raise ConfigError(f"{path}: {message}{suggest(name, sources)}")
    sources = {name: source for name, source in sources.items() if source.enabled}
    return LoadedConfig(
        path, config.model_copy(update={"sources": sources}), secrets_in(sources.values(), config.model, used)
    )


def load_rules(given: Path | None) -> Config:
    """A config's policies and guard alone, so that the secrets of its sources need not be set."""
    path = find_config(given)
    if path == EXAMPLE:
        return Config()
    return _config_of(_read(path, os.environ, {}, leave_out=("sources", "import", "model")), path)


def _read(
    path: Path,
    environment: Mapping[str, str],
    used: dict[str, str],
    leave_out: Collection[str] = (),
    off: Collection[str] = (),
) -> JsonObject:
    """In our own shape, with its variables filled in. Those of a source that is off need not be set."""
    text, folder = read_text(path), path.absolute().parent
    with _naming(path):
        document = {key: value for key, value in _parse(text, path.suffix.lower()).items() if key not in leave_out}
        servers = assistants.servers_in(document)
        if servers is None or "sources" in document or (path.suffix == ".toml" and "mcp_servers" not in document):
            for name, entry in _sources_in(document).items():
                if name in off or _is_off(entry):  # its name stays, so that a clash with an import is still reported
                    document["sources"][name] = {"enabled": False} if _amends(entry, document) else dict(_OFF)
            filled: JsonObject = Variables(environment, folder, used=used).fill(document)
            return filled
        wanted = {name: entry for name, entry in servers.items() if name not in off}
        sources = assistants.as_sources(wanted, Variables(environment, folder, True, used))
        return {"sources": sources | {name: dict(_OFF) for name in servers if name in off}}


def _config_of(document: JsonObject, path: Path) -> Config:
    with _naming(path):
        config, folder = Config.parse(document, "invalid_config"), path.absolute().parent
    anchored = {name: _anchor(source, folder) for name, source in config.sources.items()}
    model = {"model": _anchor_model(config.model, folder)} if config.model else {}
    return config.model_copy(update={"sources": anchored, **model})


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise ConfigError(f"{path}: {problem.message}") from None


def _sources_in(document: JsonObject) -> dict[str, JsonObject]:
    """Those that are tables. It is for validation to complain of the rest."""
    sources = document["sources"] if isinstance(document.get("sources"), dict) else {}
    return {name: entry for name, entry in sources.items() if isinstance(entry, dict)}


def _is_off(entry: JsonObject) -> bool:
    return entry.get("enabled") is False


def _amends(entry: JsonObject, document: JsonObject) -> bool:
    """Whether it sets, for an imported source, what an assistant's file has no way to say."""
    return bool(document.get("import") and entry) and entry.keys() <= _AMENDABLE


def _take_amendments(document: JsonObject) -> dict[str, JsonObject]:
    names = [name for name, entry in _sources_in(document).items() if _amends(entry, document)]
    return {name: document["sources"].pop(name) for name in names}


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
        return json.loads(text, object_pairs_hook=_as_object)
    except ValueError:
        _check_escapes(text)
        import json5  # slow, so kept for files with comments or trailing commas

        return json5.loads(text, object_pairs_hook=_as_object)


def _as_object(pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    """Repeated plain values pass, as people repeat a key such as "//" for comments."""
    found: JsonObject = {}
    for key, value in pairs:
        if isinstance(found.get(key), dict) and found[key] != value:
            raise ConfigError(f"'{key}' is defined twice. Rename or remove one of them.")
        found[key] = value
    return found


def _check_escapes(text: str) -> None:
    """JSON5 drops the backslash of an escape that it does not know, which would garble a Windows path."""
    for token in _COMMENT_OR_STRING.finditer(text):
        for escape in _ESCAPE.finditer(token["string"] or ""):
            if escape["unknown"]:
                line = text.count("\n", 0, token.start() + escape.start()) + 1
                raise ValueError(rf"line {line} has {escape[0]}, which is not an escape. Write each backslash as \\")


def _within(folder: Path, path: str) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)


def _anchor(source: SourceConfig, folder: Path) -> SourceConfig:
    """Makes paths relative to the file that names them. Arguments follow, through the working directory."""
    update = {"cwd": str(_within(folder, source.cwd or ""))}
    if source.command and "/" in source.command:
        update["command"] = str(_within(folder, source.command))
    if source.python and source.python.endswith(".py"):
        update["python"] = str(_within(folder, source.python))
    return source.model_copy(update=update)


def _anchor_model(model: ModelConfig, folder: Path) -> ModelConfig:
    update = {}
    if model.local and (_within(folder, model.local).is_dir() or model.local.startswith((".", "~"))):
        update["local"] = str(_within(folder, model.local))
    if model.chat_template:
        update["chat_template"] = str(_within(folder, model.chat_template))
    return model.model_copy(update=update)
