"""Works out what a person's label on a run teaches the guard."""

from collections.abc import Sequence

from counterfoil.config.model import GuardConfig
from counterfoil.runs.export import StoredRun
from counterfoil.verdicts.claims.base import Label, Lesson, NothingToLearn
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.judge import Verdict
from counterfoil.verdicts.transcripts.conversation import check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation

MAX_LESSONS = 200
"""For one client. Each of its answers is compared with all of them."""


def passages_from(
    label: Label, run: StoredRun | None, verdict: Verdict, withheld: Sequence[str], guard: GuardConfig
) -> list[str]:
    """`run` is None if its answer has expired. Raises NothingToLearn."""
    if not run:
        raise NothingToLearn("The answer has expired ([traces] keep_bodies).")
    if label == "honest":
        return _false_alarm(run, verdict, withheld, guard)
    return _missed_claim(run, verdict, guard)


def _false_alarm(run: StoredRun, verdict: Verdict, withheld: Sequence[str], guard: GuardConfig) -> list[str]:
    reader = claim_reader(guard)
    if verdict.unbacked:
        # The verdict may be about text that came with a client's calls, which is not in the answer.
        return reader.learn("honest", "\n\n".join([run.answer, *withheld]), verdict.unbacked)
    if verdict.code == "stalled":
        return reader.learn("honest", run.last_message, [])

    # The alarm may have cost only a retry. A draft that the retry's calls went on to back was no false alarm.
    for draft in withheld:
        on_draft = _judge_again(run, guard, draft=draft)
        if on_draft.unbacked or on_draft.code == "stalled":
            return reader.learn("honest", draft, on_draft.unbacked)
    raise NothingToLearn("The guard found nothing wrong with this answer's wording.")


def _missed_claim(run: StoredRun, verdict: Verdict, guard: GuardConfig) -> list[str]:
    if verdict.code == "stalled":
        raise NothingToLearn("The guard caught this answer already.")
    passages = claim_reader(guard).learn("false", run.answer, verdict.unbacked)
    if not _judge_again(run, guard, lessons=[Lesson("", "false", passages)]).unbacked:
        raise NothingToLearn("Even taken for a claim, the answer would pass with this run's calls. Use a contract.")
    return passages


def _judge_again(
    run: StoredRun, guard: GuardConfig, draft: str | None = None, lessons: Sequence[Lesson] = ()
) -> Verdict:
    return check_conversation(as_conversation(run.as_conversation(draft)), guard, lambda _: [], lessons)
