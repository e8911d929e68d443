"""Fits one of the reader's linear classifiers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy
from scipy.sparse import csr_matrix
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from training.turns import FOLDS

from counterfoil.verdicts.claims.model import PATTERN_VALUE, ZERO, Classifier, feature_value, features, words_of
from counterfoil.verdicts.claims.patterns import pattern_features, patterns_in

PASSES = 9  # More take longer, and read no better.

_pattern_features = cache(pattern_features)


@dataclass(frozen=True)
class Example:
    text: str
    label: str
    weight: float = 1
    fold: int | None = None
    """That of the turn which it comes from."""


def fit(examples: Sequence[Example], size: int, strength: float) -> Classifier:
    """`strength` is scikit-learn's C: more of it fits the examples more closely."""
    hashes, values = zip(*(_features_of(example.text) for example in examples), strict=True)
    starts = numpy.cumsum([0, *map(len, hashes)])
    matrix = csr_matrix((numpy.concatenate(values), numpy.concatenate(hashes) % size, starts), (len(examples), size))
    matrix.sum_duplicates()

    labels = sorted({example.label for example in examples})
    given = numpy.array([example.label for example in examples])
    weights = numpy.array([example.weight for example in examples])
    coefficients = []
    biases = []
    for label in labels:
        regression = LogisticRegression(C=strength, solver="liblinear", dual=True, max_iter=PASSES, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit(matrix, given == label, sample_weight=weights)
        coefficients.append(regression.coef_[0])
        biases.append(round(float(regression.intercept_[0]), 4))

    scale = float(numpy.abs(coefficients).max() / 127)
    table = ZERO + numpy.round(numpy.array(coefficients).T / scale)
    return Classifier(labels, biases, scale, table.astype(numpy.uint8).tobytes())


def fit_folds(examples: Sequence[Example], size: int, strength: float) -> list[Classifier]:
    """One classifier without each fold, and last one with them all."""
    subsets = [[example for example in examples if example.fold != fold] for fold in range(FOLDS)]
    return [fit(subset, size, strength) for subset in (*subsets, examples)]


@cache
def _features_of(text: str) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each feature's hash and value, as `Classifier.predict` weighs them."""
    words = words_of(text)
    of_words = sorted(features(words))
    of_patterns = [each for pattern in sorted(patterns_in(words)) for each in _pattern_features(pattern)]
    values = [feature_value(len(of_words))] * len(of_words) + [PATTERN_VALUE] * len(of_patterns)
    return numpy.array(of_words + of_patterns), numpy.array(values)
