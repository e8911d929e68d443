"""Scopes. None implies another."""

from counterfoil.errors import Problem, suggest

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
