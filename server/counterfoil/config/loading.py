"""Reads a config file with its imports, and collects the secrets in them so that they can be masked."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, unquote_plus, urlsplit

from counterfoil.config.assistant_entries import Entry
from counterfoil.config.assistant_files import Server, is_assistants_file, servers_in
from counterfoil.config.assistant_switches import is_disabled
from counterfoil.config.documents import list_at, object_at, read_document, within
from counterfoil.config.model import KEY_PLACEHOLDER, Config, ModelConfig, SourceConfig
from counterfoil.config.variables import AssistantVariables, Variables, may_be_secret
from counterfoil.errors import ConfigError, Problem, suggest
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import secret_texts

EXAMPLE = Path(__file__).parent.parent / "example" / "counterfoil.toml"
# What our own config may set for a source that it imports. An assistant's file has no way to say these.
_AMENDABLE = {"enabled", "prefix", "protocol", "questions", "renamed_from", "transport"}
_OFF: JsonObject = {"command": "false", "enabled": False}
"""Stands in for a source that is off, so that a clash of names is still reported."""
# NAME=value, NAME: value or "NAME": "value", as in an option, a header, a query, a connection string or JSON.
_PAIR = re.compile(r"""(?<![\w-])(?=([\w-]+)["']?\s*[=:]\s*["']?([^"';&,]+))""")
_TABLES = [field.alias or name for name, field in Config.model_fields.items()]
_WITH_SECRETS = ("sources", "import", "model", "identity", "notify")


@dataclass(frozen=True)
class LoadedConfig:
    path: Path
    config: Config
    secrets: frozenset[str]
    """Values to keep out of logs and traces."""
    warnings: tuple[str, ...] = ()
    """About servers in an assistant's file that were skipped."""


def find_config(given: Path | None) -> Path:
    local = Path("counterfoil.toml")
    return (given or (local if local.exists() else EXAMPLE)).absolute()


def load_config(path: Path, environment: Mapping[str, str] = os.environ) -> LoadedConfig:
    reader = _Reader(environment)
    config = reader.read(path)
    sources = dict(config.sources)
    for name in config.imports:
        imported = reader.read(within(path.parent, name))
        if imported.model_fields_set - {"sources"}:
            raise ConfigError(f"{path}: {name} holds more than sources, and only sources can be imported.")
        twice = sorted(imported.sources.keys() & sources.keys())
        if twice:
            raise ConfigError(f"{path}: the source '{twice[0]}' is defined again in {name}. Remove one of them.")
        sources |= imported.sources
    for name in reader.amendments:
        if name not in reader.names:
            message = f"sources.{name} has no command, url or python, and no imported file has a source of that name."
            raise ConfigError(f"{path}: {message}{suggest(name, sources)}")
    sources = {name: source for name, source in sources.items() if source.enabled}
    with _errors_prefixed_with(path):
        _check_renames(sources)
    if config.identity and config.identity.client_secret:
        reader.secrets.add(config.identity.client_secret)
    for receiver in config.notify:
        reader.secrets.update(filter(None, (receiver.url, receiver.secret)))
    secrets = _secrets_in(sources.values(), config.model, reader.secrets)
    return LoadedConfig(path, config.model_copy(update={"sources": sources}), secrets, tuple(reader.warnings))


def _check_renames(sources: Mapping[str, SourceConfig]) -> None:
    """Otherwise one source could be given the names of another that is being served."""
    old_names = [source.renamed_from for source in sources.values()]
    for name, source in sources.items():
        old = source.renamed_from
        if old in sources:
            raise ConfigError(f"sources.{name}.renamed_from: '{old}' is still a source. Remove it, or this key.")
        if old and old_names.count(old) > 1:
            raise ConfigError(f"sources.{name}.renamed_from: another source is renamed from '{old}' too.")


def load_policies(path: Path) -> dict[str, JsonObject]:
    """A file's `[tools]` tables alone, for a CI job that has none of its other secrets."""
    document = read_document(path)
    if is_assistants_file(document, path):
        raise ConfigError(f"{path} is an assistant's list of MCP servers, which holds no policies.")
    with _errors_prefixed_with(path):
        # This names a misspelt table, such as [tool.refund], whose policy would otherwise be removed.
        Config.parse({key: value for key, value in document.items() if key not in _TABLES}, "invalid_config")
        filled = Variables(os.environ).fill({key: document[key] for key in ("tools", "guard") if key in document})
        return Config.parse(filled, "invalid_config").policies


def load_rules(given: Path | None) -> Config:
    """A config's policies and guard alone, so that the secrets of its sources need not be set."""
    path = find_config(given)
    if path == EXAMPLE:
        return Config()
    document = read_document(path)
    if is_assistants_file(document, path):
        return Config()
    rules = {key: value for key, value in document.items() if key not in _WITH_SECRETS}
    with _errors_prefixed_with(path):
        return Config.parse(Variables(os.environ).fill(rules), "invalid_config")


class _Reader:
    """Reads a config and then its imports, and collects what they have in common."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.secrets: set[str] = set()
        self.warnings: list[str] = []
        self.amendments: dict[str, JsonObject] = {}
        """What the config sets for sources that it imports."""
        self.names: set[str] = set()
        """Of every source that was read, served or not."""

    def read(self, path: Path) -> Config:
        document = read_document(path)
        with _errors_prefixed_with(path):
            if is_assistants_file(document, path):
                return self._read_assistants_file(document, path.absolute())
            return self._read_own_file(document, path.absolute().parent)

    def _read_own_file(self, document: JsonObject, folder: Path) -> Config:
        for name, entry in _sources_in(document).items():
            # The variables of a source that is off need not be set.
            if _is_off(entry) or _is_off(self.amendments.get(name, {})):
                document["sources"][name] = {"enabled": False} if _amends(entry, document) else dict(_OFF)
        document = Variables(self._environment, self.secrets).fill(document)
        for name, entry in _sources_in(document).items():
            if _amends(entry, document):
                self.amendments[name] = document["sources"].pop(name)
            else:
                entry |= self.amendments.get(name, {})
                self.names.add(name)

        config = Config.parse(document, "invalid_config")
        sources = {name: _with_absolute_paths(source, folder) for name, source in config.sources.items()}
        update: JsonObject = {"sources": sources}
        if config.model:
            update["model"] = _model_with_absolute_paths(config.model, folder)
        return config.model_copy(update=update)

    def _read_assistants_file(self, document: JsonObject, path: Path) -> Config:
        home = Path(self._environment.get("HOME") or Path.home())
        inputs = {str(prompt.get("id")): prompt for prompt in _prompts_in(document)}
        sources: dict[str, SourceConfig] = {}
        for server in servers_in(document, path, home):
            self.names.add(server.name)
            amendment = self.amendments.get(server.name, {})
            if _is_off(amendment):
                sources[server.name] = SourceConfig(**_OFF)
            elif self._is_served(server, path):
                variables = AssistantVariables(
                    self._environment, self.secrets, folder=path.parent, workspace=server.workspace, inputs=inputs
                )
                sources[server.name] = Entry(server).as_source(path, variables, amendment)
        return Config.parse({"sources": sources}, "invalid_config")

    def _is_served(self, server: Server, path: Path) -> bool:
        entry = Entry(server)
        if is_disabled(server.name, server.entry) or entry.is_this_gateway or server.excluded_by == path.name:
            return False
        if server.excluded_by:
            self.warnings.append(f"{path}: skipped {server.name!a}, which is switched off in {server.excluded_by}.")
            return False
        if entry.is_blank:
            self.warnings.append(f"{path}: skipped {server.name!a}, which has no command or url.")
            return False
        return True


@contextmanager
def _errors_prefixed_with(path: Path) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise ConfigError(f"{path}: {problem.message}") from None


def _sources_in(document: JsonObject) -> dict[str, JsonObject]:
    """Those that are tables. It is for validation to complain of the rest."""
    return {name: entry for name, entry in object_at(document, "sources").items() if isinstance(entry, dict)}


def _prompts_in(document: JsonObject) -> list[JsonObject]:
    prompts = list_at(document, "inputs") + list_at(document, "mcp", "inputs")
    return [prompt for prompt in prompts if isinstance(prompt, dict)]


def _is_off(entry: JsonObject) -> bool:
    return entry.get("enabled") is False


def _amends(entry: JsonObject, document: JsonObject) -> bool:
    """Whether it only adds to a source that is imported."""
    return bool(document.get("import") and entry) and entry.keys() <= _AMENDABLE


def _with_absolute_paths(source: SourceConfig, folder: Path) -> SourceConfig:
    """Paths are relative to the file that names them. So are those in `args`, through the working directory."""
    update = {"cwd": str(within(folder, source.cwd or ""))}
    if source.command and "/" in source.command:
        update["command"] = str(within(folder, source.command))
    if source.python and source.python.endswith(".py"):
        update["python"] = str(within(folder, source.python))
    if source.openapi and not source.has_openapi_url:
        update["openapi"] = str(within(folder, source.openapi))
    return source.model_copy(update=update)


def _model_with_absolute_paths(model: ModelConfig, folder: Path) -> ModelConfig:
    update = {}
    if model.local and (within(folder, model.local).is_dir() or model.local.startswith((".", "~"))):
        update["local"] = str(within(folder, model.local))
    if model.chat_template:
        update["chat_template"] = str(within(folder, model.chat_template))
    return model.model_copy(update=update)


def _secrets_in(sources: Iterable[SourceConfig], model: ModelConfig | None, filled_in: Iterable[str]) -> frozenset[str]:
    """In every spelling that may turn up. `filled_in` are the secrets that took the place of placeholders."""
    found = {value.strip() for value in filled_in}
    for source in sources:
        found |= _secrets_of_source(source)
    for server in model.servers if model else ():
        found |= _secrets_of_source(SourceConfig(url=server.base_url or "http://localhost", headers=server.headers))
        # Local servers take any key, and people put "ollama" or "none". Masking such a word would spoil every trace.
        is_plain_word = len(server.api_key) < 8 and server.api_key.isalpha()
        if not is_plain_word:
            found.add(server.api_key)
    found |= {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in found}
    return frozenset(secret_texts([[value, unquote(value), unquote_plus(value)] for value in found]))


def _secrets_of_source(source: SourceConfig) -> set[str]:
    found = set()
    if source.oauth and source.oauth.client_secret:
        found.add(source.oauth.client_secret.strip())
    named_values = [*source.env.items(), *source.headers.items(), *source.query.items(), *pairwise(source.args)]
    if source.account:
        for_everyone = source.account.headers | source.account.query
        named_values += [(name, value) for name, value in for_everyone.items() if KEY_PLACEHOLDER not in value]
    addresses = [source.url or "", source.openapi or "", source.base_url or ""]
    for text in (*addresses, *source.args, *source.env.values(), *source.headers.values()):
        named_values += _PAIR.findall(text)
        with suppress(ValueError):
            url = urlsplit(text)
            if url.password:
                found.add(url.password)
            elif url.username and url.scheme in ("http", "https"):  # A token, as in https://TOKEN@host.
                found.add(url.username)
    return found | {value.strip() for name, value in named_values if may_be_secret(name)}
