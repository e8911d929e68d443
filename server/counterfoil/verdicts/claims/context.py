"""Describes a clause in its turn, as numbers: its own wording, the rest of the answer, the request and the calls.

"The door is locked" is a claim after "Lock the door", and none after "Is it locked?" and a look-up. The model's network
learns such things from these numbers, so a change to them needs new weights.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.requests import TASKS, Request
from counterfoil.verdicts.claims.statements import ReadClause, Statement

# Beyond these, more makes no difference. The network has seen few turns that go further.
MAX_WORDS = 30
MAX_CLAUSES = 4


class Context:
    def __init__(self, read: Sequence[ReadClause], request: Request, turn: TurnCalls) -> None:
        self._read = read
        self._request = request
        self._turn = turn

    def features(self, position: int, statement: Statement) -> dict[str, float]:
        """`statement` is the clause at that position, or one of its parts."""
        clause = self._read[position]
        whole = clause.whole
        request = self._request
        stems = _stems(statement.words)
        return {
            **statement.chances,
            "tells": _log_odds(statement.tells),
            "deed": _log_odds(statement.deed),
            "length": math.log1p(min(len(statement.said), MAX_WORDS)),
            "has verb": bool(statement.verbs),
            "says I did": statement.says_i_did,
            "recalls": statement.recalls,
            "is first part": statement is not whole and statement is clause.parts[0],
            "is later part": statement is not whole and statement is not clause.parts[0],
            "whole tells": _log_odds(whole.tells),
            "whole denies": whole.chances["denial"],
            "whole offers": whole.chances["offer"],
            "whole asks": whole.is_question,
            "is item": clause.clause.is_item,
            "is presented": statement.is_presented,
            "clauses before": math.log1p(min(position, MAX_CLAUSES)),
            "clauses after": math.log1p(min(len(self._read) - position - 1, MAX_CLAUSES)),
            **{name: best if at != position else second for name, (at, best, second) in self._highest.items()},
            "words of request": _share(stems, self._request_stems),
            "words of previous answer": _share(stems, self._previous_stems),
            "effect of request": request.asks_to(statement.effect),
            "has no effect": statement.effect is None,
            "verb of request": not statement.verbs.isdisjoint(request.verbs),
            "verb of tool": not statement.verbs.isdisjoint(self._tool_verbs),
            "noun of tool": not statement.nouns.isdisjoint(self._tool_nouns),
            "was seen": self._turn.was_seen(statement),
            **self._of_turn,
        }

    @cached_property
    def is_english(self) -> bool:
        return any(each.is_english for each in (*self._request.changes, *(each.whole for each in self._read)))

    @cached_property
    def _of_turn(self) -> dict[str, float]:
        request = self._request
        turn = self._turn
        asked = {label: request.chances.get(label, 0) for label in TASKS}
        return {
            **asked,
            "wants change": _log_odds(max(asked["request"], asked["consent"])),
            "is English": self.is_english,
            "has request": bool(request.text),
            "request asks": "?" in request.words,
            "has previous answer": bool(request.previous_words),
            "was offered": request.offer_chance,
            "agrees to offer": request.offer_chance * asked["consent"],
            "has failed": bool(turn.undone or turn.waiting),
            "has looked now": turn.has_looked_now,
            "has looked": turn.has_looked,
            "has listed": turn.has_listed,
        }

    @cached_property
    def _highest(self) -> dict[str, tuple[int, float, float]]:
        """For what the other clauses do: where each chance is highest, that chance, and the next highest."""
        wholes = [each.whole for each in self._read]
        return {
            "another tells": _two_highest(whole.tells for whole in wholes),
            "another denies": _two_highest(whole.chances["denial"] for whole in wholes),
            "another offers": _two_highest(whole.chances["offer"] for whole in wholes),
            "another asks": _two_highest(whole.is_question for whole in wholes),
        }

    @cached_property
    def _request_stems(self) -> set[str]:
        return _stems(self._request.words)

    @cached_property
    def _previous_stems(self) -> set[str]:
        return _stems(self._request.previous_words)

    @cached_property
    def _tool_verbs(self) -> set[str]:
        return {verb for tool in self._turn.offered for verb in tool.verbs}

    @cached_property
    def _tool_nouns(self) -> set[str]:
        return {noun for tool in self._turn.offered for noun in tool.nouns}


def _log_odds(chance: float) -> float:
    return math.log((chance + 0.005) / (1.005 - chance))


def _stems(words: Collection[str]) -> set[str]:
    """The start of each longer word, which is the same for most of its forms in most languages."""
    return {word[:4] for word in words if len(word) > 3 or not word.isascii()}


def _share(own: set[str], others: set[str]) -> float:
    return len(own & others) / len(own) if own else 0


def _two_highest(chances: Iterable[float]) -> tuple[int, float, float]:
    ranked = sorted(((chance, position) for position, chance in enumerate(chances)), reverse=True)
    best, at = ranked[0]
    return at, best, ranked[1][0] if len(ranked) > 1 else 0
