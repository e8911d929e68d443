"""Operations on runs and their verdicts: an agent opens and finishes its own, and an auditor reads and checks any."""

import logging
from collections.abc import AsyncIterator
from datetime import datetime
from functools import cached_property, partial
from operator import itemgetter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, StrictStr
from sqlalchemy import Connection

from counterfoil.errors import Problem
from counterfoil.hooks.reports import TurnDecision, TurnReport
from counterfoil.hooks.service import HookTurns
from counterfoil.outcomes.states import OPEN
from counterfoil.runs.export import ChatRecord, ReportedCall, read_stored_run
from counterfoil.runs.store import find_label, read_lessons
from counterfoil.storage import keyring, traces
from counterfoil.storage.engine import keys_of
from counterfoil.storage.paging import DECODING_ERRORS
from counterfoil.util.concurrency import compute, concurrency_limit
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.claims.base import Label as RunLabel
from counterfoil.verdicts.claims.base import TaskClass
from counterfoil.verdicts.contracts import RunTerms
from counterfoil.verdicts.judge import ClaimView, Verdict, VerdictStatus
from counterfoil.verdicts.transcripts.conversation import Conversation, check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation
from counterfoil_admin.operations import proofs, store
from counterfoil_admin.operations.base import Context, Label, Search, operation
from counterfoil_admin.operations.proofs import CheckView, ProofView, failed, not_checked, passed
from counterfoil_admin.operations.traces import EXPORT_MEDIA_TYPES, Time, TraceView, json_line
from counterfoil_admin.operations.views import (
    Download,
    Page,
    Paging,
    RowProblem,
    StoredView,
    View,
    fetch_all,
    fetch_page,
    shaped_like,
)

log = logging.getLogger(__name__)

_HIDDEN_FROM_CALLERS = {"source_arguments": None, "preview": None}
_MAX_BODIES_BYTES = 8 * 1024 * 1024
_MAX_CALLS_CHECKED = 200  # each takes several queries


class Answer(Input):
    answer: str | None = Field(default=None, description="What the agent said.")


class RunFilter(Input):
    search: Search | None = Field(
        default=None, description="Words that must each be in the run's id, client, subject, task, answer or drafts."
    )
    client: Label | None = None
    loose: bool = Field(default=False, description="A `client` that no run has matches part of a name.")
    status: VerdictStatus | None = Field(default=None, description="The verdict's.")
    code: Label | None = Field(default=None, description="The verdict's, such as unbacked_claim or stalled.")
    withheld: bool | None = Field(default=None, description="Whether any of the model's text was kept from the client.")
    label: RunLabel | None = None
    review: Literal["flagged", "passed"] | None = Field(
        default=None,
        description="Only final answers with no label: those that failed or had text withheld, or all the others.",
    )
    since: Time | None = Field(
        default=None,
        description="Runs that opened at or after this: an ISO 8601 time (UTC if it names no zone), "
        "or an age such as 15m.",
    )
    until: Time | None = Field(default=None, description="Runs that opened before this.")


class RunQuery(RunFilter, Paging):
    pass


class _Expectation(View):
    tool: StrictStr
    arguments: Any
    min: StrictInt
    max: StrictInt | None


class _Terms(View):
    task: StrictStr | None = None
    mode: StrictStr | None = None
    expect: list[_Expectation] | None = None
    allow: list[StrictStr] = Field(default_factory=list)


class RunSummary(StoredView):
    id: str
    client: str
    subject: str
    state: Literal["open", "expired", "closed"]
    created_at: datetime | None
    closed_at: datetime | None
    task_class: TaskClass | None
    task_reason: str
    terms: Annotated[dict[str, Any], shaped_like(_Terms)] | None = Field(
        validation_alias="shown", description="As it was opened, masked; null once bodies have expired."
    )
    verdict: Verdict | None
    has_withheld: Annotated[bool, BeforeValidator(bool)] = Field(description="Some text was kept from the client.")
    label: RunLabel | None = Field(description="What a person found the answer to be.")
    problem: RowProblem = None


class WithheldView(View):
    text: str
    reason: str = Field(default="", description="It may be empty for the answer, whose reason is the verdict.")
    claims: list[ClaimView] = Field(default_factory=list)
    after: int | None = Field(default=None, description="How many of `order` came before it, if that is known.")
    is_answer: bool = Field(default=False, description="It is the run's answer, or the end of that.")


_Event = TraceView | ReportedCall | WithheldView


class RunView(RunSummary):
    answer: str | None
    withheld: list[str] | None = Field(
        description="What the model said in a chat that was kept from the client, or the answers that a hook sent back."
    )
    drafts: list[WithheldView] = Field(default_factory=list, description="`withheld` again, each with why and when.")
    order: list[str] = Field(
        default_factory=list,
        description="For a turn: its calls as they were made, each a trace's id or `reported_N` in `reported_calls`.",
    )
    assistant: str | None = Field(default=None, description="For a turn that a hook reported.")
    session: str | None = Field(default=None, description="The assistant's id for the conversation.")
    reported_calls: list[ReportedCall] = Field(
        default_factory=list, description="The calls that the client made itself, masked. They have no traces."
    )
    lesson: list[str] = Field(description="The passages that the guard has learned from the label.")
    calls: list[TraceView] = Field(
        description="Where their bodies come to over 8 MiB, these are left out. Each call's own trace has them."
    )

    @cached_property
    def tools_by_call(self) -> dict[str, str]:
        return {call.id: call.tool for call in self.calls}

    @property
    def events(self) -> list[tuple[str, _Event]]:
        """Each `call`, `reported` call and `draft`, in the order in which they happened."""
        places = {name: place for place, name in enumerate(self.order)}
        end = len(self.order)
        placed: list[tuple[float, str, _Event]] = []
        for call in self.calls:
            placed.append((places.get(call.id, end), "call", call))
        for number, reported in enumerate(self.reported_calls):
            placed.append((places.get(f"reported_{number}", end), "reported", reported))
        for draft in self.drafts:
            if not draft.is_answer:
                placed.append((end if draft.after is None else draft.after - 0.5, "draft", draft))
        return [(kind, event) for _, kind, event in sorted(placed, key=itemgetter(0))]


class _ExportedRun(View):
    line: JsonObject


# For an agent


@operation("mcp")
async def open_run(context: Context, body: RunTerms, subject: str | None = None) -> RunView:
    """Open a run. Calls join it with the Counterfoil-Run header or, with `capture`, by naming no run."""
    if subject and not body.subject:
        body = RunTerms.parse(body.model_dump() | {"subject": subject}, "invalid_request")
    await context.node.sources.wait_briefly_for_tools()  # A contract can only name tools that are known.
    run_id = await context.node.runs.open(context.principal, body)
    return await get_own_run(context, run_id)


@operation("mcp")
async def finish_run(context: Context, run_id: str, body: Answer) -> Verdict:
    """Judge a run, and close it unless the verdict is `pending`. A closed run repeats its verdict."""
    await context.node.decisions.expire()
    return await context.node.runs.finish(context.principal, run_id, body.answer or "")


@operation("mcp")
async def get_own_run(context: Context, run_id: str) -> RunView:
    """Read one of this client's runs."""
    run = await _read_run(context, run_id, client=context.actor)
    calls = [call.model_copy(update=_HIDDEN_FROM_CALLERS) for call in run.calls]
    return run.model_copy(update={"calls": calls})


@operation("mcp", "chat")
async def check_messages(context: Context, body: Annotated[JsonObject, Conversation]) -> Verdict:
    """Judge the last turn of a conversation in OpenAI's format. Nothing is stored."""
    guard = context.node.loaded.config.guard
    layers_of = partial(context.node.catalog.layers_for, context.principal.may_use)
    lessons = await context.node.database.read(partial(read_lessons, client=context.actor))
    return await compute(context.actor, lambda: check_conversation(as_conversation(body), guard, layers_of, lessons))


@operation("mcp")
async def judge_turn(context: Context, body: TurnReport) -> TurnDecision:
    """Judge a coding assistant's turn and store it as a run. `counterfoil hook` sends this when the assistant stops."""
    node = context.node
    layers_of = partial(node.catalog.layers_for, context.principal.may_use)
    await node.decisions.expire()
    await context.flush_writes()
    turns = HookTurns(node.database, node.runs, node.catalog, node.loaded.config, layers_of)
    return await turns.judge(context.principal, body)


# For an auditor


@operation("traces:read")
async def list_runs(context: Context, query: RunQuery) -> Page[RunSummary]:
    """List runs, newest first."""

    def fetch(connection: Connection, count: int, cursor: str | None) -> store.Batch:
        rows, next_cursor = store.page_runs(connection, count, cursor, dict(query))
        return _prepare_rows(context, connection, rows), next_cursor

    await context.flush_writes()
    return await fetch_page(context, RunSummary, fetch, query)


@operation("traces:read")
async def export_runs(context: Context, query: RunFilter) -> Download:
    """Stream every matching run that has an answer, newest first, as conversations that `counterfoil check` reads."""

    def fetch(connection: Connection, count: int, cursor: str | None) -> store.Batch:
        rows, next_cursor = store.page_runs(connection, count, cursor, dict(query))
        lines = [_export_line(context, connection, run) for run in _prepare_rows(context, connection, rows)]
        return [{"line": line} for line in lines if line], next_cursor

    await context.flush_writes()
    batches = fetch_all(context, _ExportedRun, fetch)
    first_batch = await anext(batches)  # read before the download starts, so a failure is not just an empty file

    async def chunks() -> AsyncIterator[str]:
        yield "".join(json_line(run.line) for run in first_batch)
        async for batch in batches:
            yield "".join(json_line(run.line) for run in batch)

    return Download("runs.jsonl", EXPORT_MEDIA_TYPES["jsonl"], chunks())


@operation("traces:read")
async def get_run(context: Context, run_id: str) -> RunView:
    """Read a run, with its calls and its verdict."""
    return await _read_run(context, run_id, client=None)


@operation("traces:read")
async def verify_run(context: Context, run_id: str) -> ProofView:
    """Check one run's verdict against its signature, and its actions against their receipts and the ledger."""
    return await check_run(context, await get_run(context, run_id))


@operation("traces:read")
async def check_run(context: Context, run: RunView) -> ProofView:
    """Check a run that has already been read, so that a page checks exactly what it shows."""

    def check(connection: Connection) -> ProofView:
        keyring.refresh(connection)  # another node may have signed with a key that is new to this one
        verdict = _check_verdict(connection, run)
        checks = [*verdict.checks, *_check_calls(connection, run)]
        if run.problem and run.problem not in verdict.faults:
            checks.insert(0, failed(run.problem))
        return ProofView(claims=verdict.claims, checks=checks)

    return await context.slow_read(check)


# Reading


async def _read_run(context: Context, run_id: str, client: str | None) -> RunView:
    def read(connection: Connection) -> RunView:
        row = store.find_run(connection, run_id, client)
        if not row:
            raise Problem("not_found", "There is no run with that id.")
        [run] = _prepare_rows(context, connection, [row])
        lesson = find_label(connection, run_id) if run["label"] else None
        passages = list(lesson.passages) if lesson else []
        details = {"calls": _read_calls(connection, run_id), "lesson": passages}
        return RunView.model_validate(run | details | _reported_fields(run))

    await context.flush_writes()
    async with concurrency_limit("run", context.actor):  # agents wait for this, so it does not queue behind slow reads
        return await context.node.database.read(read)


def _prepare_rows(context: Context, connection: Connection, rows: list[JsonObject]) -> list[JsonObject]:
    """Adds to each run its masked terms, and a `problem` if its verdict is not the one that was signed."""
    if any(row["verdict"] for row in rows):
        keyring.refresh(connection)  # another node may have signed with a key that is new to this one
    jwks = keys_of(connection).jwks
    prepared = []
    for row in rows:
        run = row | {"problem": _verdict_problem(RunSummary.model_validate(row), jwks)}
        try:
            run = context.node.runs.with_shown_terms(connection, run)
        except (Problem, TypeError, ValueError):
            run["problem"] = "Its stored terms, or the masked values of its calls, cannot be read."
        prepared.append(run)
    return prepared


def _reported_fields(run: JsonObject) -> JsonObject:
    try:
        record = ChatRecord.model_validate(run["chat"] or {})
    except DECODING_ERRORS:
        return {"problem": "The calls that its client reported cannot be read."}
    return {
        "assistant": record.assistant,
        "session": record.session,
        "reported_calls": record.calls,
        "order": record.order,
        "drafts": _drafts_of(run, record),
    }


def _drafts_of(run: JsonObject, record: ChatRecord) -> list[JsonObject]:
    texts = run["withheld"] if isinstance(run["withheld"], list) else []
    if len(record.drafts) == len(texts):
        return [dict(draft, text=text) for text, draft in zip(texts, record.drafts, strict=True)]
    # An earlier release stored only the texts. A retry may have ended in the same words, and passed.
    drafts = [{"text": text} for text in texts]
    if run["status"] == "failed" and texts[-1:] == [run["answer"]]:
        drafts[-1]["is_answer"] = True
    return drafts


def _export_line(context: Context, connection: Connection, run: JsonObject) -> JsonObject | None:
    try:
        stored = read_stored_run(connection, run, context.node.catalog)
    except DECODING_ERRORS:
        log.warning("%s is left out of an export, because it or one of its calls is damaged.", run["id"])
        return None
    if not stored or stored.chat.awaits_client:
        return None
    fields = {"id", "client", "subject", "created_at", "verdict", "label", "problem"}
    about = RunSummary.model_validate(run).model_dump(mode="json", include=fields)
    return about | {"withheld": run["withheld"] or []} | stored.as_conversation()


def _verdict_problem(run: RunSummary, jwks: JsonObject) -> str | None:
    if run.verdict:
        faults = proofs.check_verdict(run.verdict, run.id, run.client, jwks).faults
        return faults[0] if faults else None
    if run.closed_at:
        return "The run is closed, but its verdict is missing."
    return None


def _read_calls(connection: Connection, run_id: str) -> list[JsonObject]:
    if store.size_of_run_bodies(connection, run_id) <= _MAX_BODIES_BYTES:
        return traces.traces_of_run(connection, run_id)
    calls = []
    for call_id in store.call_ids_of_run(connection, run_id):  # one at a time, to bound the memory
        trace = traces.find_trace(connection, call_id) or {}
        truncated = {name: {"truncated": True} for name in traces.BODY_COLUMNS if trace[name] is not None}
        calls.append(trace | truncated)
    return calls


# Checking


def _check_verdict(connection: Connection, run: RunView) -> ProofView:
    if not run.verdict:
        return ProofView(claims=None, checks=[not_checked("There is no verdict to check.")])
    proof = proofs.check_verdict(run.verdict, run.id, run.client, keys_of(connection).jwks)
    if proof.faults or not proof.claims:
        return proof
    checks = [
        *proof.checks,
        proofs.check_answer(run.answer, proof.claims),
        not_checked("The task, the contract, drafts, look-ups and the verdict's wording are not signed."),
    ]
    stored_ids = {call.id for call in run.calls}
    missing = [call_id for call_id in run.verdict.calls if call_id not in stored_ids]
    if missing:
        checks.append(failed(f"The verdict rests on {missing[0]}, which is no longer among the run's calls."))
    return ProofView(claims=proof.claims, checks=checks)


def _check_calls(connection: Connection, run: RunView) -> list[CheckView]:
    """Checks the actions that have ended, the calls that the verdict rests on, and any that contradict themselves."""
    ended_ids = {call.id for call in run.calls if call.action and call.status not in OPEN}
    wanted_ids = ended_ids | set(run.verdict.calls if run.verdict else ())
    to_check = [call for call in run.calls if call.id in wanted_ids or proofs.find_contradictions(call)]
    checks = []
    for call in to_check[:_MAX_CALLS_CHECKED]:
        faults = proofs.check_trace(connection, call).faults
        if faults:
            checks.append(failed(f"{call.tool} ({call.id}): {faults[0]}"))
    if len(to_check) > _MAX_CALLS_CHECKED:
        message = f"Only its first {_MAX_CALLS_CHECKED} calls were checked. `counterfoil audit verify` checks all."
        checks.append(not_checked(message))
    if ended_ids and not checks:
        checks.append(passed("Its actions that have ended are as they entered the ledger."))
    return checks
