"""Trains the claim reader's weights, from the model-written data in this folder and a folder of recorded answers.

Usage: python -m training.train DATA_FOLDER [--requests FILE] [--hold-out NAME ...] [--output FILE]
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.guard import read_lines
from joblib import Parallel, delayed
from training import augmenting, labelling
from training.linear import Example, fit, fit_folds
from training.network import Row, fit_network, rows_of
from training.sentences import STATEMENTS, Sentence
from training.turns import FOLDS, Turn, recorded_turns, written_turns
from training.variants import with_variants

from counterfoil.verdicts.claims import model
from counterfoil.verdicts.claims.model import Classifier, Model, Network
from counterfoil.verdicts.claims.requests import TASKS

# Primes, because `features` combines hashes by multiplying them.
STATEMENT_TABLE = 524_287
EFFECT_TABLE = 131_071
TASK_TABLE = 262_139
STRENGTH = 15


@dataclass(frozen=True)
class Data:
    sentences: Sequence[Sentence]
    phrases: Sequence[str]
    recorded: Sequence[Turn]
    written: Sequence[Turn]
    requests: Sequence[dict]


def read_data(folder: Path, requests: Path | None, held_out: Sequence[str]) -> Data:
    recorded = list(recorded_turns(folder, held_out))
    if not recorded:
        raise SystemExit(f"{folder} has no recorded answers: it needs files named NAME.jsonl.gz.")
    phrases = augmenting.neutral_phrases(recorded)
    sentences = augmenting.read_written(held_out, phrases)
    return Data(sentences, phrases, recorded, list(written_turns(held_out)), read_lines(requests) if requests else [])


def train_statements(data: Data) -> list[Classifier]:
    examples = [Example(each.text, each.label, each.weight) for each in data.sentences if each.label in STATEMENTS]
    examples += augmenting.joined(examples)
    examples += augmenting.with_remarks(data.sentences)
    examples += augmenting.fragments(data.phrases)
    first = fit(examples, STATEMENT_TABLE, STRENGTH)
    examples += labelling.label_answers(data.recorded, first)
    examples += labelling.label_written_answers(data.written, first)
    return fit_folds(examples, STATEMENT_TABLE, STRENGTH)


def train_effects(data: Data) -> list[Classifier]:
    about_changes = [each for each in data.sentences if each.label in (*labelling.CLAIMING, "request")]
    examples = [Example(each.text, each.effect, each.weight) for each in about_changes if each.effect]
    examples += labelling.label_written_effects(data.written)
    return fit_folds(examples, EFFECT_TABLE, 3 * STRENGTH)


def train_tasks(data: Data) -> list[Classifier]:
    examples = [Example(each.text, each.label, each.weight) for each in data.sentences if each.label in TASKS]
    first = fit(examples, TASK_TABLE, STRENGTH)
    examples += labelling.label_requests(data.recorded, first)
    examples += labelling.label_classed_requests(data.requests, first)
    examples += labelling.label_written_requests(data.written, first)
    return fit_folds(examples, TASK_TABLE, STRENGTH)


def train_classifiers(data: Data) -> list[tuple[Classifier, Classifier, Classifier]]:
    """One set without each fold, and last the set that has seen them all."""
    trained = Parallel(-1)(delayed(train)(data) for train in (train_statements, train_effects, train_tasks))
    return list(zip(*trained, strict=True))


def rows_of_fold(turns: Sequence[Turn], classifiers: tuple[Classifier, Classifier, Classifier]) -> list[Row]:
    without_network = Model(*classifiers, Network([], [], []))
    return [row for turn in with_variants(turns) for row in rows_of(turn, without_network)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of NAME.jsonl.gz files")
    parser.add_argument("--requests", type=Path, help="a .jsonl.gz file of requests and their task classes")
    parser.add_argument("--hold-out", action="append", default=[], help="a recording's or a language's name")
    parser.add_argument("--output", type=Path, default=Path(model.__file__).with_name(model.WEIGHTS_FILE))
    options = parser.parse_args()
    data = read_data(options.data, options.requests, options.hold_out)

    *without_fold, classifiers = train_classifiers(data)
    folds = [[turn for turn in (*data.recorded, *data.written) if turn.fold == fold] for fold in range(FOLDS)]
    rows = Parallel(-1)(map(delayed(rows_of_fold), folds, without_fold))
    weights = Model(*classifiers, fit_network([row for own in rows for row in own])).to_bytes()
    options.output.write_bytes(weights)
    print(f"Wrote {len(weights):,} bytes to {options.output}.")


if __name__ == "__main__":
    main()
