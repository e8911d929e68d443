"""Recognises our own earlier replies in a client's history, which holds only their text."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import Field

from counterfoil.chat.checkpoint import Round, Stored
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import scalars
from counterfoil.verdicts.transcripts.messages import Message, ToolCall

_MOST_TURNS = 100
_UNANSWERED = "\0"


class Memo(Stored):
    """What the history will not hold."""

    rounds: list[Round] = Field(default_factory=list)
    """For a reply with the client's calls: the gateway's rounds before it, and then its own."""
    reported: list[ToolCall] = Field(default_factory=list)
    """For an answer: the client's calls of that turn, since many clients drop them afterwards."""
    runs: list[str] = Field(default_factory=list)
    """For an answer: the runs of that turn's earlier requests."""


@dataclass(frozen=True)
class Exchange:
    """An earlier turn."""

    keys: list[str]
    """The most exact first."""
    has_calls: bool


class Thread:
    def __init__(self, salt: str, messages: Sequence[Message]) -> None:
        """`salt` is secret, and differs by client and subject."""
        self._salt, self._asked = salt, ""
        self._turns: list[tuple[str, list[Message]]] = []
        replies: list[Message] = []
        for message in messages:
            if message.role == "user":
                self._turns += [(self._asked, replies)] * bool(replies or self._asked)
                self._asked, replies = message.text.strip(), []
            elif message.role == "assistant":
                replies.append(message)
        self._before = "".join(self._loose_key(asked, _answer(said)) for asked, said in self._turns[-1:])

    def exchanges(self) -> list[Exchange]:
        found, before = list[Exchange](), ""
        for asked, replies in self._turns[-_MOST_TURNS:]:
            *keys, loose = self._keys(before, asked, _answer(replies))
            # Only the first may have lost what came before it.
            keys = [*keys, *[loose] * (not before), self._key(before, asked, _UNANSWERED)]
            found.append(Exchange(keys, any(reply.calls for reply in replies)))
            before = loose
        return found

    def answer_keys(self, answer: str) -> list[str]:
        return self._keys(self._before, self._asked, answer)

    @property
    def unanswered_key(self) -> str:
        """For this turn from its first action until its answer, which an error or a crash may keep from coming."""
        return self._key(self._before, self._asked, _UNANSWERED)

    @property
    def turn_key(self) -> str:
        """It changes whenever the user speaks."""
        return self._key("turn", str(len(self._turns)), self._before, self._asked)

    def calls_key(self, calls: Iterable[tuple[str, str, JsonObject]]) -> str:
        """For a message of the current turn, from its calls' ids, names and arguments."""
        spelt = [(call_id, name, sorted(scalars(arguments))) for call_id, name, arguments in calls]
        return self._key(self._before, self._asked, json.dumps(spelt))

    def _keys(self, before: str, asked: str, answer: str) -> list[str]:
        """Clients put reasoning and call blocks before an answer, and drop the oldest turns, so later keys ask less."""
        loose = self._loose_key(asked, answer)
        return [self._key(before, loose, answer.strip()), self._key(before, loose), loose]

    def _loose_key(self, asked: str, answer: str) -> str:
        return self._key(asked, answer.strip().rpartition("\n")[2].strip())

    def _key(self, *parts: str) -> str:
        joined = "".join(f"{len(part)}:{part}" for part in (self._salt, *parts))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:32]


def _answer(replies: Sequence[Message]) -> str:
    return replies[-1].text if replies else ""
