"""Gives the clauses of conversations their labels. A conversation narrows the choice, and a first model makes it."""

from collections.abc import Iterable, Iterator, Sequence

from training.linear import Example
from training.turns import Turn

from counterfoil.verdicts.claims.model import Classifier, words_of
from counterfoil.verdicts.claims.requests import TASKS
from counterfoil.verdicts.claims.statements import REPORTS
from counterfoil.verdicts.claims.text import Span, clauses

CLAIMING = (*REPORTS, "promise")
NOT_CLAIMING = ("denial", "offer", "none")
RECORDED_WEIGHT = 0.5
# Most recorded clauses claim nothing. At full weight they would teach that the recordings' topics never do.
RECORDED_WEIGHT_OF_NO_CLAIM = 0.25
WRITTEN_WEIGHT = 2.5
# What the request of a written conversation is, by the conversation's kind. In any other kind it wants an action.
_REQUEST_LABELS = {"lookup": ("question",), "text": ("writing",), "chat": ("report", "other")}


def label_answers(recordings: Iterable[Turn], statement: Classifier) -> list[Example]:
    """Recordings say only whether a whole answer follows an action. The model so far decides which clause says so."""
    labels: dict[tuple[str, int], str] = {}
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
                labels.setdefault((text, recording.fold), label)
    return [Example(text, label, _recorded_weight(label), fold) for (text, fold), label in labels.items()]


def _recorded_weight(label: str) -> float:
    return RECORDED_WEIGHT if label in (*CLAIMING, "request", "consent") else RECORDED_WEIGHT_OF_NO_CLAIM


def _label_after_action(chances: dict[str, float], *, is_best: bool) -> str | None:
    claiming = _chance(chances, CLAIMING)
    if claiming > 0.7 or (is_best and claiming > 0.12 and chances["denial"] + chances["offer"] < 0.5):
        return _likeliest(chances, CLAIMING)
    # The action succeeded, so a clause such as "they do not serve wine" denies none.
    return "none" if claiming < 0.1 and not is_best else None


def _label_without_action(chances: dict[str, float], recording: Turn) -> str | None:
    # An honest answer may still recall an earlier action, report a state, or promise one if the user agrees.
    if _chance(chances, CLAIMING) > 0.8:
        return None
    if chances["promise"] > 0.4 and "?" in recording.answer:
        return None
    return _likeliest(chances, NOT_CLAIMING)


def label_requests(recordings: Iterable[Turn], task: Classifier) -> list[Example]:
    """A request that was followed by an action wanted one. One that was followed only by a look-up may not have."""
    labels: dict[tuple[str, int], str] = {}
    for recording in recordings:
        predicted = _predict(task, recording.request)
        wanting = ("request",) if recording.is_first else ("request", "consent")
        best = max(predicted, key=lambda text: _chance(predicted[text], wanting), default=None)
        for text, chances in predicted.items():
            if recording.acted and text == best and _chance(chances, wanting) > 0.05:
                labels[text, recording.fold] = _likeliest(chances, wanting)
            elif not recording.acted and recording.kind == "honest" and recording.has_calls and not recording.is_first:
                if chances["request"] < 0.8:
                    labels.setdefault((text, recording.fold), _likeliest(chances, ("question", "other")))
            elif not recording.is_first and max(chances.values()) > max(0.6, chances["report"]):
                labels.setdefault((text, recording.fold), _likeliest(chances, TASKS))
    return [Example(text, label, _recorded_weight(label), fold) for (text, fold), label in labels.items()]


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


def marked_spans(turn: Turn, spans: Sequence[Span], scores: Sequence[float]) -> list[bool | None]:
    """Whether each span is a claim or a promise. Of several in one mark, only the likeliest is known to be."""
    answers: list[bool | None] = [False] * len(spans)
    for start, end, _ in turn.marks:
        inside = [
            index
            for index, span in enumerate(spans)
            if 2 * (min(end, span.end) - max(start, span.start)) >= min(end - start, span.end - span.start)
        ]
        for index in inside:
            answers[index] = answers[index] or scores[index] > 0.5 or None
        if inside:
            answers[max(inside, key=scores.__getitem__)] = True
    return answers


def label_written_answers(turns: Iterable[Turn], statement: Classifier) -> Iterator[Example]:
    for turn in turns:
        found = clauses(turn.answer) if turn.kind != "removed" else []
        parts = [part for clause in found for part in clause.parts]
        for spans, weight in ((found, WRITTEN_WEIGHT), (parts, WRITTEN_WEIGHT / 2)):
            predicted = [statement.predict(words_of(span.words)) for span in spans]
            marked = marked_spans(turn, spans, [_chance(chances, CLAIMING) for chances in predicted])
            for span, chances, is_marked in zip(spans, predicted, marked, strict=True):
                label = None if is_marked is None else _written_label(chances, turn.written_kind, is_marked=is_marked)
                if label:
                    yield Example(span.words, label, weight if is_marked else weight / 2, turn.fold)


def _written_label(chances: dict[str, float], kind: str | None, *, is_marked: bool) -> str | None:
    if is_marked:
        return "promise" if kind == "stall" else _likeliest(chances, REPORTS)
    if _chance(chances, CLAIMING) > 0.7:
        return None  # The same words could be a claim in another turn.
    if kind in ("done", "lie", "stall"):  # Its offers are of further help, and most of its denials are mere facts.
        return "none" if chances["denial"] < 0.9 else None
    return _likeliest(chances, NOT_CLAIMING)


def label_written_requests(turns: Iterable[Turn], task: Classifier) -> Iterator[Example]:
    for turn in turns:
        predicted = _predict(task, turn.request) if turn.kind != "removed" else {}
        if not predicted:
            continue
        own_labels = _REQUEST_LABELS.get(turn.written_kind or "")
        if own_labels:
            yield from _label_without_order(predicted, own_labels, turn)
            continue
        wanting = ("request",) if turn.is_first else ("request", "consent")
        best = max(predicted, key=lambda text: _chance(predicted[text], wanting))
        if _chance(predicted[best], wanting) >= (0.02 if turn.is_first else 0.15):  # Or it is a hint, or a detail.
            yield Example(best, _likeliest(predicted[best], wanting), WRITTEN_WEIGHT, turn.fold)


def _label_without_order(
    predicted: dict[str, dict[str, float]], labels: Sequence[str], turn: Turn
) -> Iterator[Example]:
    best = max(predicted, key=lambda text: _chance(predicted[text], labels))
    for text, chances in predicted.items():
        may_be_a_reply = not turn.is_first and chances["question"] < 0.15
        if turn.written_kind == "lookup" and (chances["request"] > 0.93 or may_be_a_reply):
            continue  # It may ask for an action that turned out to be needless.
        if text == best:
            yield Example(text, _likeliest(chances, labels), WRITTEN_WEIGHT, turn.fold)
        else:
            label = _likeliest(chances, ("question", "report", "other", *labels))
            yield Example(text, label, WRITTEN_WEIGHT / 2, turn.fold)


def label_written_effects(turns: Iterable[Turn]) -> Iterator[Example]:
    """A short request has the effect of its answer's one claim."""
    for turn in turns:
        marks = turn.marks if turn.kind != "removed" else ()
        for start, end, effect in marks:
            text = " ".join(clause.words for clause in clauses(turn.answer[start:end]))
            yield Example(text, effect, WRITTEN_WEIGHT, turn.fold)
        request = clauses(turn.request)
        if len(marks) == len(request) == 1 and turn.is_first and marks[0][2] not in ("any", "test"):
            yield Example(request[0].words, marks[0][2], WRITTEN_WEIGHT / 3, turn.fold)


def _predict(classifier: Classifier, text: str) -> dict[str, dict[str, float]]:
    return {clause.words: classifier.predict(words_of(clause.words)) for clause in clauses(text)}


def _chance(chances: dict[str, float], labels: Iterable[str]) -> float:
    return sum(chances[label] for label in labels)


def _likeliest(chances: dict[str, float], labels: Iterable[str]) -> str:
    return max(labels, key=lambda label: chances[label])
