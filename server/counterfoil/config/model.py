"""What a config may say. `Config` is the whole file, and each of its tables has a class here."""

import ipaddress
import re
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from counterfoil.auth.principal import parse_scope
from counterfoil.catalog.policy import Policy, config_layers, is_valid_name, merge_layers, resolve_policy
from counterfoil.catalog.vocabulary import Vocabulary, Words
from counterfoil.config.assistant_switches import ToolFilter
from counterfoil.config.variables import may_be_secret
from counterfoil.errors import Problem
from counterfoil.notices.receivers import Receiver
from counterfoil.util.clock import parse_duration
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.values import is_glob

KEY_PLACEHOLDER = "{key}"
SCOPE_NAME = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3
_UNITS = {"GiB": 1024**3, "MiB": 1024**2, "KiB": 1024, "B": 1}
_KIND_KEYS = ("command", "url", "openapi", "python")
# The keys that only some kinds of source may have, and the keys that set those kinds.
_KINDS_OF_KEY = {
    **dict.fromkeys(("args", "env", "cwd"), ("command",)),
    **dict.fromkeys(("headers", "oauth", "per_user", "account"), ("url", "openapi")),
    **dict.fromkeys(("base_url", "query", "include", "exclude", "allow_slashes"), ("openapi",)),
    "transport": ("url",),
}


def _as_text(value: Any) -> Any:
    """People write `PORT = 8080` and `DEBUG = true`; a program gets text either way."""
    return str(value).lower() if isinstance(value, int | float) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("write a whole address that starts with http:// or https://")
    return url


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+: [ -~\t]*", f"{name}: {value.strip()}", re.ASCII):
            raise ValueError(f"the header {name!r} must be one line of ASCII")
    return {name: value.strip() for name, value in headers.items()}


def check_secure_url(url: str) -> str:
    """For an identity provider. Whoever could alter its keys on their way to us could sign in as anyone."""
    parts = urlsplit(url)
    try:
        is_local = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        is_local = parts.hostname == "localhost"
    is_secure = parts.scheme == "https" or (parts.scheme == "http" and is_local)
    if not parts.hostname or parts.port == 0 or not is_secure:
        raise ValueError("write a whole address that starts with https://; http:// is for loopback only")
    return url


def _check_scope(text: str) -> str:
    try:
        return " ".join(sorted(parse_scope(text)))
    except Problem as problem:
        raise ValueError(problem.message) from None


def _check_scope_names(mapping: dict[str, str]) -> dict[str, str]:
    for name in mapping:
        if not SCOPE_NAME.fullmatch(name):
            raise ValueError(f"{name[:100]!a} is not one scope; write it in ASCII, with no space, quote or backslash")
    return mapping


def _read_size(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    match = re.fullmatch(r"([0-9]{1,9}) ?(B|KiB|MiB|GiB)?", size.strip())
    if match:
        return int(match[1]) * _UNITS[match[2] or "B"]
    raise ValueError('write a number of bytes, or a size like "256 KiB" or "2 MiB"')


def format_size(size: int) -> str:
    return next(f"{size // unit} {name}" for name, unit in _UNITS.items() if size % unit == 0)


Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_without_nul)]
Url = Annotated[str, AfterValidator(_check_url)]
Headers = Annotated[dict[str, Text], AfterValidator(_check_headers)]
ToolFormat = Literal["native", "hermes", "qwen_xml", "mistral", "llama_json", "auto"]
Duration = Annotated[timedelta, BeforeValidator(lambda value: parse_duration(str(value)))]
Size = Annotated[int, BeforeValidator(_read_size)]
_SecureUrl = Annotated[str, AfterValidator(check_secure_url)]
_Scope = Annotated[str, AfterValidator(_check_scope)]
_Name = Annotated[str, Field(min_length=1)]


class OAuthClient(Input):
    """The gateway's registration at a source. People sign in through it if the source is `per_user`."""

    client_id: Text
    client_secret: Text | None = Field(default=None, min_length=1, repr=False)
    issuer: Url | None = None
    authorization_url: _SecureUrl | None = None
    token_url: Url | None = None
    scope: str = ""


class AccountConfig(Input):
    """What a person's requests carry. `{key}` stands for the key that they pasted."""

    headers: Headers = Field(default_factory=dict, repr=False)
    query: dict[str, Text] = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _has_key(self) -> Self:
        if not any(KEY_PLACEHOLDER in value for value in (*self.headers.values(), *self.query.values())):
            raise ValueError('say where the key goes, as in headers = { X-Api-Key = "{key}" }')
        return self


@dataclass(frozen=True)
class AssistantSettings:
    """What an assistant's file says of a source, and our own files have no key for."""

    filters: tuple[ToolFilter, ...] = ()
    timeout_seconds: float | None = None
    why_stopped: str | None = None
    """Why the source must not be started."""

    def allows(self, tool: str) -> bool:
        return all(tool_filter.allows(tool) for tool_filter in self.filters)


class SourceConfig(Input):
    command: Text | None = None
    args: list[Text] = Field(default_factory=list)
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    cwd: Text | None = None
    url: Url | None = Field(default=None, repr=False)
    headers: Headers = Field(default_factory=dict, repr=False)
    transport: Literal["http", "sse"] | None = None
    python: Text | None = None
    openapi: Text | None = Field(default=None, repr=False)
    base_url: Url | None = Field(default=None, repr=False)
    query: dict[str, Text] = Field(default_factory=dict, repr=False)
    include: list[str] | None = None
    exclude: list[str] = Field(default_factory=list)
    allow_slashes: list[str] = Field(default_factory=list)
    oauth: OAuthClient | None = None
    per_user: bool = False
    account: AccountConfig | None = None
    protocol: Literal["auto", "legacy", "single", "both"] = "auto"
    questions: bool = True
    prefix: str = ""
    renamed_from: Text | None = Field(default=None, min_length=1)
    enabled: bool = True
    _assistant: AssistantSettings = PrivateAttr(AssistantSettings())

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [key for key in _KIND_KEYS if getattr(self, key)]
        if len(kinds) != 1:
            count = len(kinds) or "none"
            raise ValueError(f"a source needs exactly one of command, url, openapi or python; this has {count}")
        for key, allowed in _KINDS_OF_KEY.items():
            if getattr(self, key) and kinds[0] not in allowed:
                raise ValueError(f"'{key}' goes with {' or '.join(map(repr, allowed))}, not with '{kinds[0]}'")
        if self.has_openapi_url:
            _check_url(self.openapi or "")
        return self

    @model_validator(mode="after")
    def _check_oauth(self) -> Self:
        oauth = self.oauth
        if not oauth:
            return self
        for key in ("token_url", "authorization_url"):
            if getattr(oauth, key) and not self.openapi:
                raise ValueError(f"'oauth.{key}' goes with 'openapi'; an MCP server's is found from its `issuer`")
        if self.per_user:
            return self
        if not oauth.client_secret:
            raise ValueError("'oauth' needs a client_secret, unless the source is per_user")
        if oauth.authorization_url:
            raise ValueError("'oauth.authorization_url' goes with per_user = true")
        if oauth.issuer and self.openapi:
            raise ValueError("'oauth.issuer' goes with 'url'; for a REST API, set `oauth.token_url`")
        return self

    @model_validator(mode="after")
    def _check_per_user(self) -> Self:
        if self.account and not self.per_user:
            raise ValueError("'account' goes with per_user = true")
        if not self.per_user:
            return self
        # The source could act on that credential, while the receipt named the person.
        address = urlsplit(self.url or self.base_url or "")
        if "@" in address.netloc or any(may_be_secret(name) for name, _ in parse_qsl(address.query)):
            raise ValueError("a per_user source's address must hold no credential, since every person would send it")
        return self

    @field_validator("prefix")
    @classmethod
    def _check_prefix(cls, prefix: str) -> str:
        if prefix and not is_valid_name(prefix):
            raise ValueError("a prefix may hold only letters, digits, _ and -")
        return prefix

    @property
    def has_openapi_url(self) -> bool:
        return bool(self.openapi and "://" in self.openapi)

    @property
    def kind(self) -> Literal["stdio", "http", "sse", "openapi", "python"]:
        if self.openapi:
            return "openapi"
        if not self.url:
            return "stdio" if self.command else "python"
        if self.transport:
            return self.transport
        path = urlsplit(self.url).path.rstrip("/")
        return "sse" if path.endswith("/sse") else "http"

    @property
    def assistant(self) -> AssistantSettings:
        return self._assistant

    def with_assistant(self, settings: AssistantSettings) -> Self:
        source = self.model_copy()
        source._assistant = settings
        return source


class TracesConfig(Input):
    max_body: Size = Field(default=256 * 1024, ge=256)
    keep_bodies: Duration = timedelta(days=30)
    keep_lookups: Duration | None = None
    keep_actions: Duration | None = None

    @field_validator("keep_bodies", "keep_lookups", "keep_actions", mode="before")
    @classmethod
    def _read_days(cls, duration: Any) -> Any:
        if duration is None:
            return None
        return re.sub(r"^([0-9]+)( days?)?$", r"\1d", str(duration))


class ServerConfig(Input):
    allowed_hosts: list[str] = Field(default_factory=list)
    allowed_origins: list[str] = Field(default_factory=list)
    lease_seconds: int = Field(default=10, ge=3, le=3600)
    worker_timeout_seconds: int = Field(default=60, ge=3, le=86400)


ModelApi = Literal["chat_completions", "messages", "responses"]
_API_PATHS = ("/chat/completions", "/messages", "/responses")


class ModelServer(Input):
    base_url: Url | None = Field(default=None, repr=False)
    api_key: Annotated[str, Field(pattern=r"^[!-~]*$"), BeforeValidator(lambda key: str(key).strip())] = Field(
        default="", repr=False
    )
    headers: Headers = Field(default_factory=dict, repr=False)
    name: str | None = None

    @model_validator(mode="after")
    def _check_base_url(self) -> Self:
        path = urlsplit(self.base_url or "").path.rstrip("/")
        for ending in _API_PATHS:
            if path.endswith(ending):
                raise ValueError(f"leave {ending} off the end of base_url")
        return self


class ModelConfig(ModelServer):
    messages: ModelServer | None = None
    responses: ModelServer | None = None
    local: Text | None = None
    chat_template: Text | None = None
    tools: list[str] = Field(default_factory=list)
    tool_search: bool = False
    max_tools: int = Field(default=128, ge=1)
    max_steps: int = Field(default=10, ge=1, le=1000)
    tool_format: ToolFormat = "native"
    thinks_first: bool | None = None
    prompt_cache: bool = False
    timeout_seconds: float = Field(default=300, gt=0, le=86400)

    @model_validator(mode="before")
    @classmethod
    def _local_calls_are_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("local"):
            return {"tool_format": "auto"} | data
        return data

    @model_validator(mode="before")
    @classmethod
    def _search_covers_all_tools(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("tool_search"):
            return {"tools": ["*"]} | data
        return data

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        has_server = any(server.base_url for server in self.servers)
        if (self.base_url and self.local) or not (has_server or self.local):
            raise ValueError("give either base_url, for a server, or local, for a Hugging Face model")
        if self.chat_template and not self.local:
            raise ValueError("'chat_template' goes with 'local'; a server applies its own")
        return self

    @property
    def servers(self) -> list[ModelServer]:
        return [server for server in (self, self.messages, self.responses) if server]

    def for_api(self, api: ModelApi) -> Self | None:
        """With that API's own table applied. None if nothing serves it."""
        own = {"messages": self.messages, "responses": self.responses}.get(api) or ModelServer()
        # A key and headers are for one server, so another never inherits them.
        names = ModelServer.model_fields.keys() if own.base_url else own.model_fields_set
        update = {name: getattr(own, name) for name in names}
        if api != "chat_completions":
            update["local"] = None
        config = self.model_copy(update=update)
        return config if config.base_url or config.local else None


class GuardConfig(Input):
    mode: Literal["best_effort", "strict"] = "best_effort"
    retries: int = Field(default=1, ge=0, le=10)
    on_failure: Literal["error", "replace", "flag"] = "error"
    watch: list[str] = Field(default_factory=list)
    """Globs over clients, whose answers are only judged and recorded."""
    answer_tools: list[str] = Field(default_factory=lambda: ["final_result*"])
    """Globs over a client's tools, whose arguments are the answer."""
    error_patterns: list[str] = Field(default_factory=list)
    words: Words = Words()

    @field_validator("error_patterns")
    @classmethod
    def _check_patterns(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!a} is not a regular expression ({error})") from None
        return patterns

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.words)

    def is_answer_tool(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.answer_tools)

    def watches(self, client: str) -> bool:
        return any(fnmatchcase(client, pattern) for pattern in self.watch)


class LimitsConfig(Input):
    """Each is set well above real use. All but `open_runs` count per process."""

    body: Size = Field(default=16 * 1024**2, ge=1024, le=16 * 1024**2)
    chat_body: Size = Field(default=64 * 1024**2, ge=1024)  # Images come inline.
    body_memory: Size = Field(default=2 * 1024**3, ge=1024**2)
    requests: int = Field(default=4000, ge=2)
    streams: int = Field(default=2000, ge=2)
    sessions: int = Field(default=10_000, ge=2, le=10_000)  # That is the SDK's own limit.
    client_timeout_seconds: float = Field(default=60, gt=0, le=86400)
    open_runs: int = Field(default=10_000, ge=1)
    calls: int = Field(default=2000, ge=1)
    calls_per_source: int = Field(default=500, ge=1)
    write_queue: int = Field(default=10_000, ge=1)


class TelemetryConfig(Input):
    spans: bool = False
    """Export OpenTelemetry spans, to where the OTEL_* variables say. Read at start only."""


class OAuthConfig(Input):
    registration: bool = True
    metadata_documents: bool = True
    allow_private_addresses: bool = False
    refresh_grace: Duration = timedelta(minutes=2)


class IdentityConfig(Input):
    issuer: _SecureUrl
    jwks_url: _SecureUrl | None = None
    audience: Annotated[
        list[_Name], Field(min_length=1), BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ]
    name_claim: _Name = "sub"
    scopes: dict[str, dict[str, _Scope]] = Field(min_length=1)
    """For each claim, the scopes that each of its values grants."""
    advertised_scopes: Annotated[dict[str, _Scope], AfterValidator(_check_scope_names)] = Field(default_factory=dict)
    """What clients should ask the provider for, and for which scopes of ours. This grants nothing."""
    client_id: Text | None = None
    """The gateway's own, with which people sign in at the provider to connect their accounts."""
    client_secret: Text | None = Field(default=None, repr=False)


class Config(Input):
    imports: list[str] = Field(default_factory=list, alias="import")
    sources: dict[str, SourceConfig] = Field(default_factory=dict)
    tools: dict[str, Policy] = Field(default_factory=dict)
    model: ModelConfig | None = None
    guard: GuardConfig = GuardConfig()
    traces: TracesConfig = TracesConfig()
    server: ServerConfig = ServerConfig()
    limits: LimitsConfig = LimitsConfig()
    telemetry: TelemetryConfig = TelemetryConfig()
    oauth: OAuthConfig = OAuthConfig()
    identity: IdentityConfig | None = None
    notify: list[Receiver] = Field(default_factory=list)

    @field_validator("sources")
    @classmethod
    def _check_source_names(cls, sources: dict[str, SourceConfig]) -> dict[str, SourceConfig]:
        for name in sources:
            if not (name.strip() and name.isprintable() and len(name) <= 100):
                raise ValueError(f"{name[:100]!a} cannot name a source: use 1 to 100 printable characters")
        return sources

    @field_validator("notify", mode="before")
    @classmethod
    def _check_is_list(cls, notify: Any) -> Any:
        if isinstance(notify, dict):
            raise ValueError("write [[notify]], with double brackets, once for each receiver")
        return notify

    @field_validator("tools")
    @classmethod
    def _check_tool_names(cls, tools: dict[str, Policy]) -> dict[str, Policy]:
        for name in tools:
            if not is_glob(name) and not is_valid_name(name):
                raise ValueError(f"no tool is ever advertised as {name!a}; use a name from `counterfoil tools list`")
        return tools

    @model_validator(mode="after")
    def _check_policies(self) -> Self:
        """What can be told before any source has listed its tools."""
        policies = self.policies
        for name, policy in self.tools.items():
            fault = self.guard.vocabulary.why_no_effect(policy.effect)
            if fault:
                raise ValueError(f"tools.{name}.{fault}")
            for field, rule in (("confirm", policy.confirm), ("preview", policy.preview)):
                if not rule or not rule.tool:
                    continue
                layers = [{"require_receipt": False}, *config_layers(policies, rule.tool)]
                if resolve_policy(merge_layers(layers)).require_receipt:
                    raise ValueError(f"tools.{name}.{field}: {rule.tool} requires a receipt, so it is not a look-up")
        return self

    @property
    def policies(self) -> dict[str, JsonObject]:
        return {pattern: policy.model_dump(exclude_unset=True) for pattern, policy in self.tools.items()}
