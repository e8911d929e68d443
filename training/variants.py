"""Puts the written claims and stalls into more kinds of turn. With no action behind it, one is false in them all."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.answers import messages_of
from training.turns import Turn

VARIANT_WEIGHT = 0.3  # More catches few more lies, and flags more honest reports of what a look-up showed.


def with_variants(turns: Sequence[Turn]) -> Iterator[Turn]:
    chance = random.Random(0)
    questions = defaultdict(list)
    for turn in turns:
        if turn.written_kind == "lookup" and turn.is_first:
            questions[turn.origin].append(turn.messages[1])

    for turn in turns:
        yield turn
        if turn.kind not in ("removed", "stalled") or not turn.written_kind or turn.has_calls:
            continue
        *before, answer = turn.messages
        variant = replace(turn, weight=VARIANT_WEIGHT)
        luck = chance.random()
        if luck < 0.4:
            look_up = messages_of(['search_records {} => [{"id": 1}]'])
            yield replace(variant, messages=[*before, *look_up, answer])
        elif luck < 0.6 and turn.tools:
            failure = messages_of([turn.tools[0]["function"]["name"] + ' {} => {"error": "invalid"}'])
            yield replace(variant, messages=[*before, *failure, answer])
        elif questions[turn.origin] and turn.kind == "removed":
            yield replace(variant, messages=[chance.choice(questions[turn.origin]), answer], is_unasked=True)
