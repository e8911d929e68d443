"""Who is asking, and what they hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from counterfoil.auth.scopes import SCOPES
from counterfoil.util.values import is_glob

OUTSIDE = "idp:"
"""Starts the name of a caller whom an outside provider vouches for."""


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
    operator: str | None = None
    """The person who is signed in, or who consented to the token."""

    def holds_any(self, scopes: Iterable[str]) -> bool:
        return not self.scopes.isdisjoint(scopes)

    def may_use(self, tool: str) -> bool:
        return self.tools is None or any(fnmatchcase(tool, pattern) for pattern in self.tools)

    def covers(self, pattern: str) -> bool:
        """Whether it may use every tool that `pattern` could ever match. In doubt, no."""
        if self.tools is None or pattern in self.tools:
            return True
        if not is_glob(pattern):
            return self.may_use(pattern)
        stems = (own[:-1] for own in self.tools if own.endswith("*"))
        return any(not is_glob(stem) and pattern.startswith(stem) for stem in stems)

    def reaches(self, path: str) -> bool:
        prefixes = (self.audience, "/v1/runs") if self.audience == "/mcp" else (self.audience,)
        return any(f"{path}/".startswith(f"{prefix}/") for prefix in prefixes)


def split_actor(actor: str) -> tuple[str, str | None]:
    """The client's id, and the operator if the name holds one. An outside provider's names may have any # in them."""
    client, _, operator = (actor, "", "") if actor.startswith(OUTSIDE) else actor.partition("#")
    return client, operator or None


OWNER = Principal("local", frozenset(SCOPES))
"""Whoever can read the home folder."""
ANONYMOUS = Principal("anonymous", frozenset({"mcp"}), audience="/mcp")
"""A caller with no token, under --no-auth."""
