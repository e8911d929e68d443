"""Recognises our own earlier replies in a client's history, which holds only their text."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import Field

from counterfoil.chat.checkpoint import Round, Stored
from counterfoil.jsontext import JsonObject
from counterfoil.runs.messages import Message, ToolCall
from counterfoil.values import scalars

_MOST_TURNS = 100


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
        self._salt = salt
        self.exchanges: list[Exchange] = []
        self._before, self._asked = "", ""
        turn: list[Message] = []
        for message in messages:
            if message.role == "user":
                self._end_turn(turn)
                self._asked, turn = message.text.strip(), []
            elif message.role == "assistant":
                turn.append(message)
        del self.exchanges[:-_MOST_TURNS]

    def answer_keys(self, answer: str) -> list[str]:
        """Clients put reasoning and call blocks before an answer, and drop the oldest turns, so later keys ask less."""
        text = answer.strip()
        loose = self._key(self._asked, text.rpartition("\n")[2].strip())
        return [self._key(self._before, loose, text), self._key(self._before, loose), loose]

    def calls_key(self, calls: Iterable[tuple[str, str, JsonObject]]) -> str:
        """For a message of the current turn, from its calls' ids, names and arguments."""
        spelt = [(call_id, name, sorted(scalars(arguments))) for call_id, name, arguments in calls]
        return self._key(self._before, self._asked, json.dumps(spelt))

    def _end_turn(self, turn: Sequence[Message]) -> None:
        if turn:
            *keys, loose = self.answer_keys(turn[-1].text)
            # Only the first may have lost what came before it.
            self.exchanges.append(Exchange(keys if self._before else [*keys, loose], any(m.calls for m in turn)))
            self._before = loose

    def _key(self, *parts: str) -> str:
        joined = "".join(f"{len(part)}:{part}" for part in (self._salt, *parts))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:32]
