"""Which tools a chat request offers the model."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from counterfoil.auth.principal import Principal
from counterfoil.catalog.tool import Tool
from counterfoil.chat.request import ChatRequest
from counterfoil.config.model import ModelConfig
from counterfoil.errors import Problem, suggest
from counterfoil.search.tools import DEFINITIONS, is_call_tool
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import is_glob
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, invalid

MIN_SIDE_TASK = 150
"""An app's own prompt quotes the conversation, so it is longer than a person's request for a title."""

# How chat apps open a prompt of their own that asks for a conversation's title.
_ASKS_FOR_TITLE = re.compile(
    r"\W*(?:you are an? (?:\w+ ){0,2}title generator"
    r"|you need to decompose the user.s input into"
    r"|(?:you are asked to |please |based on [^.\n]{0,80}, )?(?:generate|create|write|provide) an? (?:[\w,-]+ ){0,5}"
    r"(?:(?:chat|conversation) title|title [^.\n]{0,40}(?:the|this) (?:following )?(?:chat|conversation)))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Toolset:
    """The tools of one request."""

    gateway: Mapping[str, Tool]
    """This includes disabled tools. They are not offered, but a call to one is told why it is refused."""
    client: Mapping[str, ToolDefinition]
    gateway_tools_missing: bool
    """The request asked for the gateway's tools and gets none. Its prompt may still tell the model that it can act."""
    over_limit: Collection[str] = ()
    """The gateway's tools for which the provider has no room."""
    has_search: bool = False
    """The model is offered `search_tools` and `call_tool` in place of the gateway's tools."""
    chosen: Collection[str] = ()
    """The tools that the request's `tool_choice` names. A provider refuses a choice that is not on offer."""

    @cached_property
    def offered_by_gateway(self) -> dict[str, ToolDefinition]:
        offered = [tool for tool in self.gateway.values() if tool.policy.enabled and tool.name not in self.over_limit]
        definitions = {tool.name: tool.advertised for tool in offered}
        if self.has_search:
            definitions = {name: definitions[name] for name in self.chosen if name in definitions} | DEFINITIONS
        return {name: _definition_of(definition) for name, definition in definitions.items()}

    @cached_property
    def schemas(self) -> dict[str, JsonObject]:
        """Every tool's input schema, by name."""
        client = {name: tool.schema for name, tool in self.client.items()}
        gateway = {name: tool.advertised["inputSchema"] for name, tool in self.gateway.items()}
        search = {name: definition["inputSchema"] for name, definition in DEFINITIONS.items() if self.has_search}
        return client | gateway | search

    @property
    def client_has_search(self) -> bool:
        """Whether the client's tools include a `call_tool`, which leads to tools that the request does not list."""
        return any(map(is_call_tool, self.client))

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

    def is_findable(self, name: str) -> bool:
        return self.has_search and name in self.gateway and self.gateway[name].policy.enabled


def select_tools(request: ChatRequest, principal: Principal, catalog: Sequence[Tool], config: ModelConfig) -> Toolset:
    """The client's tools, and those of the gateway's that the request or else the config selects."""
    requested = request.options.tools
    patterns = config.tools if requested is None else requested
    if "mcp" not in principal.scopes:
        patterns = []
    usable = {tool.name: tool for tool in catalog if principal.may_use(tool.name)}

    if requested:
        for name in patterns:
            if not is_glob(name) and principal.may_use(name) and name not in usable:
                hint = suggest(name, usable)
                raise Problem("unknown_tool", f"counterfoil.tools: there is no tool {name[:100]!a}.{hint}")

    selected = {name: tool for name, tool in usable.items() if any(fnmatchcase(name, glob) for glob in patterns)}
    has_search = bool(selected) and (config.tool_search or principal.tool_search)
    taken = {*selected, *DEFINITIONS} if has_search else selected.keys()
    clashes = sorted(taken & request.tools.keys())
    if clashes:
        raise invalid(
            f"tools: {clashes[0]} is also one of the gateway's. Rename it, or leave it out of counterfoil.tools."
        )
    is_missing = bool(requested or patterns) and not selected
    chosen = request.tool_choice.permitted or ()
    return Toolset(selected, request.tools, gateway_tools_missing=is_missing, has_search=has_search, chosen=chosen)


def within_limit(tools: Toolset, room: int, preferred: Iterable[str]) -> Toolset:
    """Keeps `room` of the gateway's tools: first the `preferred` ones, in that order, and then any."""
    offered = tools.offered_by_gateway
    best_first = [name for name in dict.fromkeys([*preferred, *offered]) if name in offered]
    return replace(tools, over_limit=frozenset(best_first[max(room, 0) :]))


def fronted_tools(names: Iterable[str], usable: Mapping[str, Tool]) -> dict[str, Tool]:
    """The gateway's tools that a client's own may lead to through /mcp. Clients put a server's name in front."""
    found = {}
    for name in names:
        endings = [name, *(name[separator.end() :] for separator in re.finditer(r"[_.:/-]", name[:200]))]
        tool = next((usable[ending] for ending in endings if ending in usable), None)
        if tool:
            found[name] = tool
    return found


def is_side_task(messages: Sequence[Message]) -> bool:
    """Whether a chat app asks for a title, tags or follow-up questions. That quotes orders which were carried out."""
    prompts = [message.text for message in messages if message.role in ("system", "user")]
    if not prompts or sum(map(len, prompts)) < MIN_SIDE_TASK:
        return False
    last = prompts[-1]
    opening = prompts[0] if messages[0].role == "system" else ""
    is_from_open_webui = last.startswith("### Task:") and last.rstrip().endswith("</chat_history>")
    is_from_dify = "help me predict the three most likely questions" in last[-2000:]
    return is_from_open_webui or is_from_dify or any(_ASKS_FOR_TITLE.match(text) for text in (opening, last))


def _definition_of(advertised: JsonObject) -> ToolDefinition:
    return ToolDefinition(advertised.get("description") or "", advertised["inputSchema"], advertised)
