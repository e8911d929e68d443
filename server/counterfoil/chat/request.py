"""A chat request in no API's format, and the tools that it offers the model. A dialect reads it from the wire."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from counterfoil.auth.principal import Principal
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Problem, suggest
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import is_glob
from counterfoil.verdicts.contracts import Terms
from counterfoil.verdicts.transcripts.messages import ToolDefinition, invalid

MAX_LABEL = 255


class ChatError(Problem):
    """An error of the chat endpoint whose HTTP status and type are already decided."""

    def __init__(self, code: str, message: str, status: int, kind: str, report: JsonObject | None = None) -> None:
        """`report` is the error's `counterfoil` field."""
        super().__init__(code, message)
        self.status = status
        self.kind = kind
        self.report = report


class ChatOptions(Terms):
    """The request's `counterfoil` field."""

    tools: list[str] | None = None
    """Globs over the gateway's tools. By default, `[model] tools`."""
    show_calls: bool = False
    """Report each call that the gateway makes, with its receipt."""


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call a tool, and which. Many servers ignore this, so the gateway enforces it."""

    mode: Literal["unset", "auto", "none", "required", "other"] = "unset"
    """`other` is a value that only the model's server knows."""
    tool: str | None = None
    """The one tool that must be called."""
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called, in every round."""

    @property
    def permitted(self) -> tuple[str, ...] | None:
        """The tools that may be called, or None if any may."""
        if self.mode == "none":
            return ()
        if self.tool:
            return (self.tool,)
        return self.allowed

    def permits(self, tool: str) -> bool:
        return self.permitted is None or tool in self.permitted


@dataclass(frozen=True)
class ChatRequest:
    body: JsonObject
    """As the client sent it. Only its dialect looks inside."""
    identity: JsonObject
    """Equal for a request and its retry, whether either is streamed or not."""
    options: ChatOptions
    subject: str
    """The end user, where several share one client."""
    key: str | None
    """The idempotency key."""
    model: str
    streams: bool
    tools: Mapping[str, ToolDefinition]
    """The client's own tools, by name."""
    tool_choice: ToolChoice
    has_provider_tools: bool
    """The model's server runs a tool itself, such as a web search, whose results the gateway never sees."""
    why_unguardable: str | None
    """Set if the request can only be forwarded. It is the error to give if there are tools or a contract."""


@dataclass(frozen=True)
class Toolset:
    """The tools of one request."""

    gateway: Mapping[str, Tool]
    """This includes disabled tools. They are not offered, but a call to one is told why it is refused."""
    client: Mapping[str, ToolDefinition]
    gateway_tools_missing: bool
    """The request asked for the gateway's tools and gets none. Its prompt may still tell the model that it can act."""

    @cached_property
    def offered_by_gateway(self) -> dict[str, ToolDefinition]:
        return {name: _definition_of(tool) for name, tool in self.gateway.items() if tool.policy.enabled}

    @cached_property
    def schemas(self) -> dict[str, JsonObject]:
        """Every tool's input schema, by name."""
        client = {name: tool.schema for name, tool in self.client.items()}
        gateway = {name: tool.advertised["inputSchema"] for name, tool in self.gateway.items()}
        return client | gateway

    @property
    def documents(self) -> dict[str, JsonObject]:
        """The whole definition of each tool that the model is offered."""
        offered = {**self.client, **self.offered_by_gateway}
        return {name: tool.document for name, tool in offered.items()}

    @property
    def gateway_actions(self) -> dict[str, str]:
        """Each one's description, by its name."""
        return {
            name: tool.advertised.get("description") or "" for name, tool in self.gateway.items() if tool.has_effect
        }

    def is_offered(self, name: str) -> bool:
        return name in self.client or name in self.offered_by_gateway


def select_tools(
    request: ChatRequest, principal: Principal, catalog: Sequence[Tool], default_patterns: Sequence[str]
) -> Toolset:
    """The client's tools, and those of the gateway's that the request or else the config selects."""
    requested = request.options.tools
    patterns = default_patterns if requested is None else requested
    if "mcp" not in principal.scopes:
        patterns = ()
    usable = {tool.name: tool for tool in catalog if principal.may_use(tool.name)}

    if requested:
        for name in patterns:
            if not is_glob(name) and principal.may_use(name) and name not in usable:
                hint = suggest(name, usable)
                raise Problem("unknown_tool", f"counterfoil.tools: there is no tool {name[:100]!a}.{hint}")

    selected = {name: tool for name, tool in usable.items() if any(fnmatchcase(name, glob) for glob in patterns)}
    clashes = sorted(selected.keys() & request.tools.keys())
    if clashes:
        raise invalid(
            f"tools: {clashes[0]} is also one of the gateway's. Rename it, or leave it out of counterfoil.tools."
        )
    wants_gateway_tools = bool(requested or patterns)
    return Toolset(selected, request.tools, gateway_tools_missing=wants_gateway_tools and not selected)


def read_options(field: JsonObject | None) -> ChatOptions:
    """Reads the `counterfoil` field, which is the same in every dialect. A null stands for the default."""
    given = {name: value for name, value in (field or {}).items() if value is not None}
    try:
        return ChatOptions.parse(given, "invalid_request")
    except Problem as problem:
        raise invalid(f"counterfoil: {problem.message}") from None


def check_label(name: str, label: str) -> None:
    """For a subject or an idempotency key, which are stored as they are."""
    if len(label) > MAX_LABEL or not label.isprintable():
        raise invalid(f"{name} must be up to {MAX_LABEL} printable characters.")


def _definition_of(tool: Tool) -> ToolDefinition:
    advertised = tool.advertised
    return ToolDefinition(advertised.get("description") or "", advertised["inputSchema"], advertised)
