"""The keys under which a conversation's replies are remembered. They are stored, so they must not change.

A client's history has the text of earlier replies, but not the calls that the gateway made for them. So each reply is
remembered under keys made from what the client will have, and a later request makes the same keys from its messages.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from counterfoil.util.values import scalars
from counterfoil.verdicts.transcripts.messages import Message, ToolCall

MAX_RECALLED_TURNS = 100
MAX_MARKS = 3
_NO_ANSWER = "\0"
_HANDED_OFF = "\1"


@dataclass(frozen=True)
class EarlierTurn:
    keys: list[str]
    """Where it may be remembered, the most exact first."""
    has_calls: bool
    """The client's messages still have the calls that it made in this turn."""


@dataclass(frozen=True)
class EarlierReply:
    position: int
    is_in_this_turn: bool
    own_keys: list[str]
    """Made from its calls or its marks, which another conversation does not have."""
    text_key: str | None
    """For an answer. An identical conversation has the same."""
    call_ids: frozenset[str]


@dataclass
class _Exchange:
    """A message of the user's, and the assistant's messages after it."""

    previous: str
    """Identifies the exchange before this one."""
    question: str
    messages: list[Message] = field(default_factory=list)

    @property
    def answer(self) -> str:
        return self.messages[-1].text if self.messages else ""

    @property
    def replies(self) -> list[list[Message]]:
        return [list(reply) for _, reply in groupby(self.messages, key=lambda message: message.position)]


class MemoryKeys:
    def __init__(self, salt: str, messages: Sequence[Message]) -> None:
        """`salt` is secret, and differs by client and subject."""
        self._salt = salt
        self._earlier: list[_Exchange] = []
        current = _Exchange("", "")
        for message in messages:
            if message.role == "user":
                previous = current.previous
                if current.question or current.messages:
                    self._earlier.append(current)
                    previous = self._loose_key(current.question, current.answer)
                current = _Exchange(previous, message.text.strip())
            elif message.role == "assistant":
                current.messages.append(message)
        self._current = current

    @property
    def turn(self) -> str:
        """Changes whenever the user speaks."""
        return self._hash("turn", str(len(self._earlier)), self._current.previous, self._current.question)

    @property
    def unanswered(self) -> str:
        """For this turn between its first action and its answer, which an error or a crash may prevent."""
        return self._hash(self._current.previous, self._current.question, _NO_ANSWER)

    @property
    def handoff(self) -> str:
        """For this turn once it has passed to another agent, who may be shown none of its calls."""
        return self._hash(self._current.previous, self._current.question, _HANDED_OFF)

    def for_answer(self, answer: str) -> list[str]:
        """For this turn's answer."""
        loose = self._loose_key(self._current.question, answer)
        return [*self._placed_keys(self._current.previous, loose, answer), loose]

    def for_reply(self, reply: Sequence[Message]) -> list[str]:
        """For a reply of this turn. Empty if it has neither calls nor marks."""
        return self._own_keys(self._current, [message for message in reply if message.role == "assistant"])

    def for_earlier_replies(self) -> list[EarlierReply]:
        """All that the client's messages have, oldest first."""
        found = []
        for exchange in (*self._earlier, self._current):
            for reply in exchange.replies:
                text_key = None
                if exchange is not self._current and reply[-1] is exchange.messages[-1]:
                    loose = self._loose_key(exchange.question, exchange.answer)
                    text_key, _ = self._placed_keys(exchange.previous, loose, exchange.answer)
                own_keys = self._own_keys(exchange, reply)
                call_ids = frozenset(call.id for message in reply for call in message.calls)
                found.append(EarlierReply(reply[0].position, exchange is self._current, own_keys, text_key, call_ids))
        return found

    def for_earlier_turns(self) -> list[EarlierTurn]:
        turns = []
        for exchange in self._earlier[-MAX_RECALLED_TURNS:]:
            loose = self._loose_key(exchange.question, exchange.answer)
            keys = [key for reply in exchange.replies[-1:] for key in self._own_keys(exchange, reply)]
            keys += self._placed_keys(exchange.previous, loose, exchange.answer)
            if not exchange.previous:  # Clients drop their oldest turns, so this one may have followed another.
                keys.append(loose)
            keys.append(self._hash(exchange.previous, exchange.question, _NO_ANSWER))
            turns.append(EarlierTurn(keys, has_calls=any(message.calls for message in exchange.messages)))
        return turns

    def _own_keys(self, exchange: _Exchange, reply: Sequence[Message]) -> list[str]:
        calls = [call for message in reply for call in message.calls]
        if len(calls) > 1:  # A client may put each call beside its result, so the first alone finds the reply too.
            return [self._calls_key(exchange, calls), self._calls_key(exchange, calls[:1])]
        if calls:
            return [self._calls_key(exchange, calls)]
        # Some servers give every reply the same id, so a mark counts only together with the text.
        text = "".join(message.text.strip() for message in reply)
        marks = [mark for message in reply for mark in message.marks]
        return [self._hash(exchange.previous, exchange.question, text, mark) for mark in marks[-MAX_MARKS:]]

    def _calls_key(self, exchange: _Exchange, calls: Iterable[ToolCall]) -> str:
        described = [(call.id, call.name, sorted(scalars(call.arguments))) for call in calls]
        return self._hash(exchange.previous, exchange.question, json.dumps(described))

    def _loose_key(self, question: str, answer: str) -> str:
        """Uses only the answer's last line, because some clients put reasoning and call blocks before an answer."""
        _, _, last_line = answer.strip().rpartition("\n")
        return self._hash(question, last_line.strip())

    def _placed_keys(self, previous: str, loose: str, answer: str) -> list[str]:
        """Keys that also depend on the turn before: one with the whole answer, and one without."""
        return [self._hash(previous, loose, answer.strip()), self._hash(previous, loose)]

    def _hash(self, *parts: str) -> str:
        joined = "".join(f"{len(part)}:{part}" for part in (self._salt, *parts))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:32]
