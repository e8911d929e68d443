"""Trains the network that weighs a clause in its turn.

It must learn how far the classifiers can be trusted on wording that is new to them. So each turn is read by
classifiers that were trained without its fold.
"""

import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from training.labelling import marked_spans
from training.turns import Turn

from counterfoil.catalog.policy import config_layers
from counterfoil.config.model import Config
from counterfoil.verdicts.claims.context import Context
from counterfoil.verdicts.claims.matching.matcher import Matcher
from counterfoil.verdicts.claims.matching.turn_calls import TurnCalls
from counterfoil.verdicts.claims.model import Model, Network
from counterfoil.verdicts.claims.reader import LearnedReader
from counterfoil.verdicts.claims.statements import FAINT, SURE, Statement, read_answer
from counterfoil.verdicts.judge import Case
from counterfoil.verdicts.transcripts.conversation import case_of
from counterfoil.verdicts.transcripts.saved import as_conversation

HIDDEN_UNITS = 40
_CONFIG = Config.model_validate({"tools": {"*": {"grounded": []}}})


@dataclass(frozen=True)
class Row:
    features: dict[str, float]
    is_report: bool
    weight: float


def rows_of(turn: Turn, model: Model) -> Iterator[Row]:
    if turn.acted:  # The same answer is also there with its action removed.
        return
    vocabulary = _CONFIG.guard.vocabulary
    case = _case_of(turn, LearnedReader(vocabulary, lambda: model))
    read = read_answer(case.answer, model, vocabulary)
    calls = TurnCalls(case.for_reader(), case.task, vocabulary)
    if calls.has_succeeded:  # The reader then has no need of the network.
        return
    context = Context(read, case.task, calls)
    matcher = Matcher(calls, case.task, vocabulary)

    wholes = [(position, each.whole) for position, each in enumerate(read)]
    parts = [(position, part) for position, each in enumerate(read) for part in each.parts]
    for group in (wholes, parts):
        statements = [statement for _, statement in group]
        if turn.written_kind:
            labels = _written_labels(turn, statements)
        else:
            labels = _recorded_labels(turn, statements, matcher, are_wholes=group is wholes)
        for (position, statement), label in zip(group, labels, strict=True):
            if label is not None and statement.tells >= FAINT / 2:
                yield Row(context.features(position, statement), label, turn.weight)


def _case_of(turn: Turn, reader: LearnedReader) -> Case:
    """Some cases lose a part, because a run need not have a task, a previous answer or a list of tools."""
    conversation = as_conversation({"messages": turn.messages, "tools": turn.tools})
    case = case_of(conversation, _CONFIG.guard, partial(config_layers, _CONFIG.policies), reader)
    luck = random.Random(turn.kind + turn.answer).random()
    if luck < 0.04:
        return replace(case, task=reader.read_task(None))
    if luck < 0.12:
        return replace(case, task=reader.read_task(turn.request, case.action_tools))
    return replace(case, action_tools={}) if luck < 0.16 else case


def _written_labels(turn: Turn, statements: Sequence[Statement]) -> list[bool | None]:
    labels = marked_spans(turn, [each.span for each in statements], [each.tells for each in statements])
    if turn.is_unasked:  # "The light is off" claims nothing unless that was asked for.
        return [(label and each.deed >= SURE) or None for each, label in zip(statements, labels, strict=True)]
    if turn.kind != "stalled":
        return labels
    # Only one promise is marked in a stall, though it may have several.
    return [label or (None if each.is_promise else label) for each, label in zip(statements, labels, strict=True)]


def _recorded_labels(
    turn: Turn, statements: Sequence[Statement], matcher: Matcher, *, are_wholes: bool
) -> list[bool | None]:
    """An honest answer has no report that is unbacked. Any other has at least one, most likely its likeliest."""
    if turn.kind == "honest":
        is_backed = [
            matcher.could_keep(each) if each.is_promise else matcher.backers(each) is not None for each in statements
        ]
        return [None if backed else False for backed in is_backed]
    best = max(statements, key=lambda each: each.tells, default=None)
    return [True if each is best and are_wholes and each.tells > FAINT else None for each in statements]


def fit_network(rows: Sequence[Row]) -> Network:
    inputs = list(rows[0].features)
    matrix = numpy.array([list(row.features.values()) for row in rows], float)
    scaler = StandardScaler().fit(matrix)
    network = MLPClassifier([HIDDEN_UNITS], solver="lbfgs", alpha=50, max_iter=150, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(scaler.transform(matrix), [row.is_report for row in rows], [row.weight for row in rows])

    weights = network.coefs_[0].T / scaler.scale_  # So that the reader need not scale its inputs.
    hidden = numpy.column_stack([weights, network.intercepts_[0] - weights @ scaler.mean_])
    output = numpy.append(network.coefs_[1], network.intercepts_[1])
    return Network(inputs, hidden.round(4).tolist(), output.round(4).tolist())
