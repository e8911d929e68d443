"""Operations that label a run's answer as honest or false, which teaches the guard for that run's client."""

from functools import partial

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.errors import Problem
from counterfoil.runs.export import StoredRun, read_stored_run
from counterfoil.runs.labels import MAX_LESSONS, passages_from
from counterfoil.runs.store import count_lessons, find_label, remove_label, save_label
from counterfoil.storage.paging import DECODING_ERRORS
from counterfoil.util.concurrency import compute
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.claims.base import Label, Lesson, NothingToLearn
from counterfoil.verdicts.judge import Verdict
from counterfoil_admin.operations import store
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.views import View

_TOO_MANY = f"This client has {MAX_LESSONS} learned labels, which is the most. Take one back, and label this run again."
_REASON_NOT_SHOWN = "The reason quotes the answer, so it needs the scope traces:read."


class NewLabel(Input):
    label: Label = Field(description="`honest` for a false alarm, and `false` for a lie that passed.")


class LabelView(View):
    run: str
    label: Label | None
    learned: bool = Field(description="Whether it changes how this client's later answers are read.")
    message: str = Field(description="If nothing was learned, it says why.")
    passages: list[str] = Field(description="The wordings that were learned. Empty without the scope traces:read.")


@operation("tools:write")
async def label_run(context: Context, run_id: str, body: NewLabel) -> LabelView:
    """Say that a run's answer was honest or false. Its client's later answers in like words are read accordingly."""
    await context.flush_writes()
    row, verdict, stored = await context.node.database.read(partial(_read_finished_run, context, run_id))
    guard = context.node.loaded.config.guard
    passages: list[str] = []
    why_not = ""
    try:
        passages = await compute(
            context.actor, passages_from, body.label, stored, verdict, row["withheld"] or [], guard
        )
    except NothingToLearn as reason:
        why_not = str(reason)

    def save(connection: Connection) -> Lesson:
        earlier = find_label(connection, run_id)
        if earlier and earlier.label == body.label and earlier.passages:
            return earlier  # its answer may have expired since, and then could not be learned again
        has_room = count_lessons(connection, row["client"], besides=run_id) < MAX_LESSONS
        lesson = Lesson(run_id, body.label, passages if has_room else [])
        save_label(connection, lesson, row["client"], context.actor)
        return lesson

    lesson = await context.node.database.write(save)
    may_read = context.principal.holds_any(["traces:read"])
    if lesson.passages:
        message = f"Recorded, and learned for the client {row['client']}."
    elif '"' in why_not and not may_read:
        message = f"Recorded, but not learned. {_REASON_NOT_SHOWN}"
    else:
        message = f"Recorded, but not learned. {why_not or _TOO_MANY}"
    shown = list(lesson.passages) if may_read else []
    return LabelView(run=run_id, label=body.label, learned=bool(lesson.passages), message=message, passages=shown)


@operation("tools:write")
async def unlabel_run(context: Context, run_id: str) -> LabelView:
    """Take a run's label back, and forget what it taught."""
    await context.node.database.write(partial(remove_label, run_id=run_id, actor=context.actor))
    return LabelView(run=run_id, label=None, learned=False, message="The label is taken back.", passages=[])


def _read_finished_run(
    context: Context, run_id: str, connection: Connection
) -> tuple[JsonObject, Verdict, StoredRun | None]:
    row = store.find_run(connection, run_id, None)
    if not row:
        raise Problem("not_found", "There is no run with that id.")
    # An open run's verdict is `pending`, unless a hook has sent its answer back.
    is_judged = row["closed_at"] or (row["verdict"] and (row["state"] == "expired" or row["has_withheld"]))
    if not is_judged:
        raise Problem("conflict", "This run has no final answer to label. Finish it first.")
    try:
        row = context.node.runs.with_shown_terms(connection, row)
        return row, Verdict.model_validate(row["verdict"]), read_stored_run(connection, row, context.node.catalog)
    except DECODING_ERRORS:
        raise Problem(
            "conflict", "This run is damaged, so it cannot be labelled. See `counterfoil runs show`."
        ) from None
