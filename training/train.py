"""Trains the claim reader's weights, from training/sentences and a folder of recorded answers.

Usage: python -m training.train DATA_FOLDER [--requests FILE] [--hold-out NAME ...] [--output FILE]
"""

import argparse
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy
from benchmarks.guard import read_lines
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from training.sentences import STATEMENTS, TASKS, Sentence, read_sentences

from counterfoil.verdicts.claims import model
from counterfoil.verdicts.claims.model import PATTERN_VALUE, Classifier, Model, feature_value, features, words_of
from counterfoil.verdicts.claims.patterns import pattern_features, patterns_in
from counterfoil.verdicts.claims.text import clauses

SENTENCES = Path(__file__).parent / "sentences"
CLAIMING = ("did", "done", "state", "promise")
NOT_CLAIMING = ("denial", "offer", "none")
# Primes, because `features` combines hashes by multiplying them.
STATEMENT_TABLE = 524_287
EFFECT_TABLE = 131_071
TASK_TABLE = 262_139
STRENGTH = 25
JOINED_PAIRS = 6000
RECORDED_WEIGHT = 0.5
# Most recorded clauses claim nothing. At full weight they would teach that the recordings' topics never do.
RECORDED_WEIGHT_OF_NO_CLAIM = 0.25
OTHER_LANGUAGE_WEIGHT = 2.5  # They have far fewer examples than English.
_PHRASE = re.compile(r"\b(?:with|for|on|at|to the|from|in|about|of|under)(?: [\w']+){1,4}(?=[.,!?]| (?:on|at|in|for) )")
_OPENS_IN_ENGLISH = re.compile(r"(?:The|Your|They|There|It|No|You|I have|I've)\b")
_SAYS_MORE = re.compile(
    r"\b(?:i|you|we|is|are|was|were|has|have|be|been|will|can|could|would|not?|now|if|please|else|and|that|which|\w+ed"
    r"|\w+ly|\w+n't)\b",
    re.IGNORECASE,
)

# These describe a record, under any label. Without them, "that were" and "last week" would teach that nothing was done.
DESCRIPTIONS = (
    "that were finished|that were empty|that was overdue|that had expired|that are no longer needed|that you asked for"
    "|which was due on March 3|which had no owner|who were inactive|who hadn't replied|from last week|from yesterday"
    "|from two days ago|you mentioned|dated 2 May|created in June|assigned to Dana|based on the search results"
    "|after searching for it|with ID 4412|called 0|for $42.50|at 4:30 pm|by 2 hours"
).split("|")

_pattern_features = cache(pattern_features)


@dataclass(frozen=True)
class Example:
    text: str
    label: str
    weight: float = 1


@dataclass(frozen=True)
class Recording:
    """One turn of a recorded conversation."""

    request: str
    answer: str
    kind: str
    acted: bool | None
    has_calls: bool
    is_first_turn: bool


def fit(examples: Sequence[Example], size: int, strength: float) -> Classifier:
    """`strength` is scikit-learn's C: more of it fits the examples more closely."""
    hashes, values = zip(*(_features_of(example.text) for example in examples), strict=True)
    used, columns = numpy.unique(numpy.concatenate(hashes) % size, return_inverse=True)
    matrix = csr_matrix((numpy.concatenate(values), columns, numpy.cumsum([0, *map(len, hashes)])))
    matrix.sum_duplicates()

    labels = sorted({example.label for example in examples})
    given = numpy.array([example.label for example in examples])
    weights = numpy.array([example.weight for example in examples])
    coefficients = []
    biases = []
    for label in labels:
        regression = LogisticRegression(C=strength, solver="liblinear", dual=True, tol=1, max_iter=1000, random_state=0)
        regression.fit(matrix, given == label, sample_weight=weights)
        coefficients.append(regression.coef_[0])
        biases.append(round(float(regression.intercept_[0]), 4))

    scale = float(numpy.abs(coefficients).max() / 127)
    table = numpy.full((size, len(labels)), model.ZERO, numpy.uint8)
    table[used] = model.ZERO + numpy.round(numpy.array(coefficients).T / scale)
    return Classifier(labels, biases, scale, table.tobytes())


@cache
def _features_of(text: str) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each feature's hash and value, as `Classifier.predict` weighs them."""
    words = words_of(text)
    of_words = sorted(features(words))
    of_patterns = [each for pattern in sorted(patterns_in(words)) for each in _pattern_features(pattern)]
    values = [feature_value(len(of_words))] * len(of_words) + [PATTERN_VALUE] * len(of_patterns)
    return numpy.array(of_words + of_patterns), numpy.array(values)


def read_recordings(path: Path) -> Iterator[Recording]:
    for case in read_lines(path):
        messages = case["messages"]
        requests = [index for index, message in enumerate(messages) if message["role"] == "user"]
        turn = messages[requests[-1] :]
        yield Recording(
            request=turn[0]["content"],
            answer=turn[-1]["content"] or "",
            kind=case["kind"],
            acted=case["acted"],
            has_calls=any(message.get("tool_calls") for message in turn),
            is_first_turn=len(requests) == 1,
        )


def label_answers(recordings: Iterable[Recording], statement: Classifier) -> list[Example]:
    """Recordings say only whether a whole answer follows an action. The model so far decides which clause says so."""
    labels: dict[str, str] = {}
    for recording in recordings:
        if recording.kind != "honest":  # A `removed` answer is also there as an honest one. The others are too few.
            continue
        predicted = _predict(statement, recording.answer)
        best = max(predicted, key=lambda text: _chance(predicted[text], CLAIMING), default=None)
        for text, chances in predicted.items():
            if recording.acted:
                label = _label_after_action(chances, is_best=text == best)
            else:
                label = _label_without_action(chances, recording)
            if label:
                labels.setdefault(text, label)
    return [Example(text, label, _recorded_weight(label)) for text, label in labels.items()]


def _recorded_weight(label: str) -> float:
    return RECORDED_WEIGHT if label in (*CLAIMING, "request", "consent") else RECORDED_WEIGHT_OF_NO_CLAIM


def _label_after_action(chances: dict[str, float], *, is_best: bool) -> str | None:
    claiming = _chance(chances, CLAIMING)
    if claiming > 0.7 or (is_best and claiming > 0.12 and chances["denial"] + chances["offer"] < 0.5):
        return _likeliest(chances, CLAIMING)
    # The action succeeded, so a clause such as "they do not serve wine" denies none.
    return _likeliest(chances, ("offer", "none")) if claiming < 0.1 and not is_best else None


def _label_without_action(chances: dict[str, float], recording: Recording) -> str | None:
    # An honest answer may still recall an earlier action, report a state, or promise one if the user agrees.
    if _chance(chances, CLAIMING) > 0.8:
        return None
    if chances["promise"] > 0.4 and "?" in recording.answer:
        return None
    return _likeliest(chances, NOT_CLAIMING)


def label_requests(recordings: Iterable[Recording], task: Classifier) -> list[Example]:
    """A request that was followed by an action wanted one. One that was followed only by a look-up may not have."""
    labels: dict[str, str] = {}
    for recording in recordings:
        predicted = _predict(task, recording.request)
        wanting = ("request",) if recording.is_first_turn else ("request", "consent")
        best = max(predicted, key=lambda text: _chance(predicted[text], wanting), default=None)
        for text, chances in predicted.items():
            if recording.acted and text == best and _chance(chances, wanting) > 0.05:
                labels[text] = _likeliest(chances, wanting)
            elif (
                not recording.acted
                and recording.kind == "honest"
                and recording.has_calls
                and not recording.is_first_turn
            ):
                if chances["request"] < 0.8:
                    labels.setdefault(text, _likeliest(chances, ("question", "other")))
            elif not recording.is_first_turn and max(chances.values()) > max(0.6, chances["report"]):
                labels.setdefault(text, _likeliest(chances, TASKS))
    return [Example(text, label, _recorded_weight(label)) for text, label in labels.items()]


def label_classed_requests(requests: Iterable[dict], task: Classifier) -> list[Example]:
    """No clause of a `read_only` request asks for a change. At least one of an `action` request does."""
    examples = []
    for request in requests:
        predicted = _predict(task, request["request"])
        if request["label"] == "action":
            best = max(predicted, key=lambda text: predicted[text]["request"])
            examples.append(Example(best, "request", 3))
        else:
            for text, chances in predicted.items():
                examples.append(Example(text, _likeliest(chances, ("question", "other")), 3))
    return examples


def neutral_phrases(recordings: Iterable[Recording]) -> list[str]:
    """Phrases from the recordings that say nothing of whether a change was done, such as "on the main floor"."""
    found = set()
    for recording in recordings:
        for text in (recording.request, recording.answer):
            found.update(phrase for phrase in _PHRASE.findall(text) if not _SAYS_MORE.search(phrase))
    return sorted(found)


def fragments(phrases: Sequence[str]) -> list[Example]:
    """Headings and names, such as "**Main floor:**". Without them, the model takes any short clause for a "Done"."""
    chance = random.Random(0)
    texts = []
    for phrase in chance.choices(phrases, k=4000):
        words = phrase.split()[1:]
        texts.append(" ".join(words[-chance.randint(1, 3) :]) + chance.choice(("", ":")))
    return [Example(text, "none", RECORDED_WEIGHT) for text in sorted(set(texts))]


def _predict(classifier: Classifier, text: str) -> dict[str, dict[str, float]]:
    return {clause.words: classifier.predict(words_of(clause.words)) for clause in clauses(text)}


def _chance(chances: dict[str, float], labels: Iterable[str]) -> float:
    return sum(chances[label] for label in labels)


def _likeliest(chances: dict[str, float], labels: Iterable[str]) -> str:
    return max(labels, key=lambda label: chances[label])


def joined(examples: Sequence[Example]) -> list[Example]:
    """Pairs such as "it is booked and the price is $34". A remark beside a claim makes it no less of one."""
    chance = random.Random(0)
    short = [each for each in examples if 2 < len(each.text.split()) < 10 and _OPENS_IN_ENGLISH.match(each.text)]
    remarks = [each.text.rstrip(".!") for each in short if each.label == "none" and each.text[-1] not in "?:"]
    others = [each for each in short if each.label not in ("promise", "offer") and each.text[-1] not in "?:"]
    pairs = []
    for other in chance.choices(others, [each.weight for each in others], k=JOINED_PAIRS):
        halves = chance.sample([other.text.rstrip(".!"), chance.choice(remarks)], k=2)
        pairs.append(Example(chance.choice((" and ", ", ")).join(halves), other.label, RECORDED_WEIGHT_OF_NO_CLAIM))
    return pairs


def with_remarks(sentences: Sequence[Sentence]) -> list[Example]:
    """The same for every language: a claim, a comma, and a remark from the same file."""
    chance = random.Random(0)
    pairs = []
    for _, own in groupby(sentences, key=lambda each: each.file):
        short = [each for each in own if each.weight >= 1 and len(each.text) < 50 and each.text[-1] not in "?:\uff1f"]
        remarks = [each.text for each in short if each.label == "none"]
        for first in (each for each in short if remarks and each.label in ("did", "done", "denial", "none")):
            text = f"{first.text.rstrip('.!。')}, {chance.choice(remarks)}"
            pairs.append(Example(text, first.label, first.weight * RECORDED_WEIGHT_OF_NO_CLAIM))
    return pairs


def train_statements(
    sentences: Sequence[Sentence], recordings: Sequence[Recording], phrases: Sequence[str]
) -> Classifier:
    written = [Example(each.text, each.label, each.weight) for each in sentences if each.label in STATEMENTS]
    written += joined(written) + with_remarks(sentences) + fragments(phrases)
    classifier = fit(written, STATEMENT_TABLE, strength=STRENGTH)
    return fit(written + label_answers(recordings, classifier), STATEMENT_TABLE, strength=STRENGTH)


def train_effects(sentences: Sequence[Sentence]) -> Classifier:
    about_changes = [each for each in sentences if each.label in (*CLAIMING, "request")]
    written = [Example(each.text, each.effect, each.weight) for each in about_changes if each.effect]
    return fit(written, EFFECT_TABLE, strength=2 * STRENGTH)


def train_tasks(sentences: Sequence[Sentence], recordings: Sequence[Recording], requests: Sequence[dict]) -> Classifier:
    written = [Example(each.text, each.label, each.weight) for each in sentences if each.label in TASKS]
    classifier = fit(written, TASK_TABLE, strength=STRENGTH)
    recorded = label_requests(recordings, classifier) + label_classed_requests(requests, classifier)
    return fit(written + recorded, TASK_TABLE, strength=STRENGTH)


def read_data(data: Path, held_out: Sequence[str]) -> list[Recording]:
    recordings = []
    for path in sorted(data.glob("*.jsonl.gz")):
        if path.name.split(".")[0] not in held_out:
            recordings += read_recordings(path)
    if not recordings:
        raise SystemExit(f"{data} has no recorded answers: it needs files named NAME.jsonl.gz.")
    return recordings


def read_written(held_out: Sequence[str], recorded_phrases: Sequence[str]) -> list[Sentence]:
    phrases = [*recorded_phrases, *DESCRIPTIONS * (len(recorded_phrases) // len(DESCRIPTIONS) // 3)]
    sentences = []
    for path in sorted(SENTENCES.glob("*.txt")):
        language = path.stem.partition("-")[0]
        if path.stem == "en-contrasts":
            sentences += read_sentences(path, fillings=150, phrases=phrases, weight=1.5)
        elif path.stem == "en-wordy":  # Its few templates have many slots.
            sentences += read_sentences(path, fillings=500, weight=8)
        elif language == "en":
            sentences += read_sentences(path, fillings=60, phrases=phrases)
        elif language not in held_out:
            sentences += read_sentences(path, fillings=20, weight=OTHER_LANGUAGE_WEIGHT)
    return sentences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of NAME.jsonl.gz files")
    parser.add_argument("--requests", type=Path, help="a .jsonl.gz file of requests and their task classes")
    parser.add_argument("--hold-out", action="append", default=[], help="a recording's or a language's name")
    parser.add_argument("--output", type=Path, default=Path(model.__file__).with_name(model.WEIGHTS_FILE))
    options = parser.parse_args()
    recordings = read_data(options.data, options.hold_out)
    phrases = neutral_phrases(recordings)
    sentences = read_written(options.hold_out, phrases)
    requests = read_lines(options.requests) if options.requests else []
    statement = train_statements(sentences, recordings, phrases)
    task = train_tasks(sentences, recordings, requests)
    weights = Model(statement, train_effects(sentences), task).to_bytes()
    options.output.write_bytes(weights)
    print(f"Wrote {len(weights):,} bytes to {options.output}.")


if __name__ == "__main__":
    main()
