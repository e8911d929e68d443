"""The client behind a request, as far as a source may reach it."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from counterfoil.jsontext import JsonObject

QUESTIONS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
"""Each request that a source can make of a client, and the capability that it needs."""


class Unanswered(Exception):
    """Its text says why a source's question gets no answer, in a phrase."""


@dataclass(frozen=True)
class Caller:
    identity: Hashable
    """Equal only where one person stands behind both: in one session, or one request."""
    party: Hashable
    """The client and its subject, which outlast a session or a request."""
    is_legacy: bool
    capabilities: JsonObject
    log_level: str | None
    """None if it has not chosen one."""
    ask: Callable[[JsonObject], Awaitable[JsonObject]]
    """Takes requests by key, and returns their results by key. Raises Unanswered."""
    notify: Callable[[str, JsonObject], None]
    """Takes a notification's method and params. It must not block."""
    fail: Callable[[JsonObject], None]
    """Takes a JSON-RPC error that the client can act on, and so must get as one."""

    @property
    def takes_questions(self) -> bool:
        return "elicitation" in self.capabilities or "sampling" in self.capabilities


def check_askable(caller: Caller | None, questions: JsonObject) -> Caller:
    if caller is None:
        raise Unanswered("no client is connected to this call")
    for question in questions.values():
        needed = QUESTIONS.get(question["method"], question["method"])
        if (declared := caller.capabilities.get(needed)) is None:
            raise Unanswered(f"this client does not support {needed}")
        if needed == "elicitation" and (mode := question.get("params", {}).get("mode") or "form") not in (
            declared or ["form"]
        ):
            raise Unanswered(f"this client does not support {mode} elicitation")
    return caller
