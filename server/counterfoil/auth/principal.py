"""Who is making a request, and which scopes and tools they hold. No scope implies another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from counterfoil.errors import Problem, suggest
from counterfoil.util.values import is_glob

SCOPES = {
    "mcp": "Call tools, open runs and check conversations",
    "chat": "Use the chat endpoint, and check conversations",
    "tools:read": "Read tools and sources",
    "tools:write": "Change tools and sources",
    "traces:read": "Read traces, runs, statistics and the change log",
    "calls:decide": "Approve, deny and settle calls",
    "access:write": "Manage clients, tokens, operators and keys",
}
CALLER_SCOPES = frozenset({"mcp", "chat"})
MCP_SCOPES = {"/mcp": ("mcp",), "/admin/mcp": ("tools:read", "tools:write", "traces:read")}
"""What a client of each MCP endpoint is told to ask for. It asks for all of them, so /mcp names no admin scope."""
OUTSIDE = "idp:"
"""Starts the name of a caller who signed in through an outside identity provider."""


@dataclass(frozen=True)
class Principal:
    client: str
    """Who is acting: a client's id, followed by `#` and the operator's name where operators share that id."""
    scopes: frozenset[str]
    tools: tuple[str, ...] | None = None
    """Globs over advertised names; None for all."""
    audience: str = ""
    """The path of the resource that the token was asked for; empty for all."""
    creators: tuple[str, ...] = ()
    """Who created it, who created them, and so on."""
    operator: str | None = None
    """The person who is signed in, or who consented to the token."""
    operators_tools: tuple[str, ...] | None = None
    """Those of the operator who consented to the token. They bound `tools`."""
    tool_search: bool = False
    """It is offered `search_tools` and `call_tool` in place of its tools."""

    def with_settings(self, tools: Iterable[str] | None, tool_search: bool | None) -> "Principal":
        """With its client's tool list and choice of search, as they are stored."""
        own = None if tools is None else tuple(tools)
        if self.operators_tools is not None and (own is None or "*" in own):
            own = self.operators_tools
        return replace(self, tools=own, tool_search=bool(tool_search))

    @property
    def person(self) -> str | None:
        """Whose connected accounts it may use. A subject does not count, since a client can name any."""
        if self.client.startswith(OUTSIDE):
            return self.client
        return self.operator

    def holds_any(self, scopes: Iterable[str]) -> bool:
        return not self.scopes.isdisjoint(scopes)

    def may_use(self, tool: str) -> bool:
        return matches(self.tools, tool) and matches(self.operators_tools, tool)

    def covers(self, pattern: str) -> bool:
        """Whether it may use every tool that `pattern` could ever match. In doubt, no."""
        return includes(self.tools, pattern) and includes(self.operators_tools, pattern)

    def reaches(self, path: str) -> bool:
        """Whether the token's audience includes this URL path."""
        if f"{path}/".startswith(f"{self.audience}/"):
            return True
        return self.audience == "/mcp" and f"{path}/".startswith("/v1/runs/")  # An MCP client may also open runs.


def matches(globs: Sequence[str] | None, tool: str) -> bool:
    """None stands for every tool."""
    return globs is None or any(fnmatchcase(tool, glob) for glob in globs)


def includes(globs: Sequence[str] | None, pattern: str) -> bool:
    """Whether they match every tool that `pattern` could ever match. In doubt, no."""
    if globs is None or pattern in globs:
        return True
    if not is_glob(pattern):
        return matches(globs, pattern)
    prefixes = [glob.removesuffix("*") for glob in globs if glob.endswith("*")]
    return any(not is_glob(prefix) and pattern.startswith(prefix) for prefix in prefixes)


def split_actor(actor: str) -> tuple[str, str | None]:
    """The client's id, and the operator if the name holds one."""
    if actor.startswith(OUTSIDE):  # An identity provider's names may have any # in them.
        return actor, None
    client, _, operator = actor.partition("#")
    return client, operator or None


OWNER = Principal("local", frozenset(SCOPES))
"""Whoever can read the home folder."""
ANONYMOUS = Principal("anonymous", frozenset({"mcp"}), audience="/mcp")
"""A caller with no token, under --no-auth."""


def parse_scope(text: str) -> frozenset[str]:
    names = text.replace(",", " ").split()
    if not names:
        raise Problem("invalid_scope", f"Name at least one scope: {', '.join(SCOPES)}.")
    for name in names:
        if name not in SCOPES:
            raise Problem("invalid_scope", f"There is no scope {name[:50]!a}.{suggest(name, SCOPES, or_list=True)}")
    return frozenset(names)


def format_scope(scopes: frozenset[str]) -> str:
    return " ".join(name for name in SCOPES if name in scopes)
