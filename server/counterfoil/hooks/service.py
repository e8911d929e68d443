"""Judges a turn that a hook reports, decides whether to send the assistant back, and stores the turn as a run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from counterfoil.auth.principal import OWNER, Principal
from counterfoil.calls.call import locks_for_run
from counterfoil.calls.masking import Masker, column_text
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import redaction_of
from counterfoil.config.model import Config
from counterfoil.errors import Problem
from counterfoil.hooks import notes, store
from counterfoil.hooks.journal import shortened
from counterfoil.hooks.reports import SERVER_SECONDS, TurnDecision, TurnReport
from counterfoil.notices.store import queue_notice
from counterfoil.runs.export import ChatRecord, DraftRecord, ReportedCall, order_of
from counterfoil.runs.lifecycle import Runs, mask_verdict
from counterfoil.runs.store import read_lessons
from counterfoil.search.tools import CALL_TOOL
from counterfoil.storage import keyring
from counterfoil.storage.database import Database
from counterfoil.util import clock, jsontext
from counterfoil.util.concurrency import compute
from counterfoil.util.credentials import find_credentials
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.base import Lesson
from counterfoil.verdicts.contracts import RunTerms
from counterfoil.verdicts.evidence import ObservedCall, left_undone
from counterfoil.verdicts.judge import Case, Verdict
from counterfoil.verdicts.transcripts.sessions import AssistantCall, SessionJudge, Turn, as_direct_calls
from counterfoil.verdicts.transcripts.transcript import LayersOf

MAX_STORED_CALLS = 1000
MAX_STORED_EARLIER_CALLS = 20  # Besides those that back a claim. Every turn of a session stores them again.
MAX_STORED_ARGUMENT = 2000


@dataclass(frozen=True)
class _Stored:
    """What is read from the database to judge a turn."""

    records: list[ObservedCall | None]
    """For the earlier calls, and then for the turn's own."""
    lessons: list[Lesson]
    run: JsonObject | None


@dataclass(frozen=True)
class HookTurns:
    database: Database
    runs: Runs
    catalog: Catalog
    config: Config
    layers_of: LayersOf
    has_server: bool = True

    async def judge(self, principal: Principal, report: TurnReport) -> TurnDecision:
        report = self._with_direct_calls(report)
        # The owner's assistant reaches /mcp under a name of its own, so any client's calls may be its calls.
        is_owner = principal == OWNER
        client = (report.client or report.assistant) if is_owner else principal.client
        clock_offset = 0 if is_owner else time.time() - report.sent_at  # The owner is on this machine.

        def read(connection: sa.Connection) -> _Stored:
            keyring.refresh(connection)
            reported = [*report.earlier_calls, *report.calls]
            return _Stored(
                records=store.find_records(connection, reported, None if is_owner else client, clock_offset),
                lessons=read_lessons(connection, client),
                run=store.find_sent_back_run(connection, report.run, client),
            )

        stored = await self.database.read(read)
        decision, run = await compute(client, self._decide, replace(principal, client=client), report, stored)
        if is_owner and self.has_server and time.time() > report.sent_at + SERVER_SECONDS:
            raise Problem("conflict", "The report is too old. Its hook has stored the turn itself by now.")
        own_records = stored.records[len(report.earlier_calls) :]
        call_ids = [record.id for record in own_records if record and _is_stored(record)]

        def save(connection: sa.Connection) -> bool:
            is_saved = store.save_run(connection, run, call_ids, is_new=not stored.run)
            if is_saved and decision.note:
                queue_notice(connection, "answer_withheld", run["id"], run=run["id"], client=client)
            return is_saved

        if not await self.database.write(save, locks_for_run(run)):
            raise Problem("conflict", f"{run['id']} was finished while its correction was being judged.")
        return decision

    def _with_direct_calls(self, report: TurnReport) -> TurnReport:
        def is_reachable(name: str) -> bool:
            """A source may have a `call_tool` of its own, and then the gateway's record is under that name."""
            return bool(self.catalog.get(name)) or not self.catalog.get(CALL_TOOL)

        calls = as_direct_calls(report.calls, is_reachable)
        earlier_calls = as_direct_calls(report.earlier_calls, is_reachable)
        return report.model_copy(update={"calls": calls, "earlier_calls": earlier_calls})

    def _decide(self, principal: Principal, report: TurnReport, stored: _Stored) -> tuple[TurnDecision, JsonObject]:
        """Returns the decision, and the run's row."""
        guard = self.config.guard
        session = SessionJudge(guard, self.layers_of, stored.lessons)
        case = _build_case(session, report, stored.records)
        masker = self._masker(session, report)
        terms = RunTerms(task=report.task, mode=guard.mode)
        verdict = mask_verdict(session.judge(case), masker, case.answer, terms)
        verdict = verdict.model_copy(update={"message": masker.text(verdict.message)})

        # An open run's terms are shown without this masker, so they are masked now.
        masked_terms = terms.model_copy(update={"task": masker.prose(terms.task)})
        run = stored.run or self.runs.new_row(principal, masked_terms, case.task)
        if verdict.evidence == "signed" and self.has_server:  # A signature names the server that gave it.
            verdict = self.runs.sign(verdict, run, case.answer)

        objects = notes.is_faulty(verdict) and report.answer is not None and not guard.watches(principal.client)
        sends_back = objects and report.times_sent_back < guard.retries and guard.on_failure != "flag"
        masked_calls = [replace(call, arguments=_masked(call, session, masker).arguments) for call in _undone(case)]
        decision = TurnDecision(
            run=run["id"],
            verdict=verdict,
            note=notes.note_for_assistant(verdict, masked_calls) if sends_back else None,
            message=notes.message_for_user(verdict, run["id"]) if objects and not sends_back else None,
        )

        columns = self.runs.verdict_columns(verdict, case.answer, terms, masker)
        drafts = [masker.prose(draft) for draft in run.get("withheld") or ()]
        record = self._record(report, case, verdict, stored, session, masker)
        record.drafts = _earlier_drafts(run, drafts)
        if sends_back:
            drafts.append(columns["answer"])
            draft = DraftRecord(after=len(case.calls), reason=verdict.message, claims=verdict.claims, is_answer=True)
            record.drafts.append(draft)
        columns |= {"withheld": drafts, "has_withheld": bool(drafts), "active_at": clock.now()}
        columns["chat"] = record.model_dump(mode="json", exclude_defaults=True)
        if not sends_back:
            columns |= {"closed_at": clock.now(), "terms": None}
        return decision, run | columns

    def _masker(self, session: SessionJudge, report: TurnReport) -> Masker:
        """It knows every secret in the report, since one call's result can turn up in another's command."""
        masker = Masker(None, self.config.traces.max_body)
        for text in (report.task, report.answer, *(report.earlier_tasks or ())):
            masker.hide(find_credentials(text or ""))
        for call in (*report.earlier_calls, *report.calls):
            secrets: set[str] = set()
            redaction = redaction_of(session.policy(call.tool))
            redaction.mask(call.arguments, secrets)
            redaction.mask(call.result, secrets)
            for text in jsontext.leaves([call.arguments, call.result]):
                secrets |= find_credentials(text) if isinstance(text, str) else set()
            masker.hide(secrets)
            if call.mcp_tool:
                masker.learn(self.catalog.get(call.mcp_tool), call.arguments)
        return masker

    def _record(
        self, report: TurnReport, case: Case, verdict: Verdict, stored: _Stored, session: SessionJudge, masker: Masker
    ) -> ChatRecord:
        in_run = {record.id for record in stored.records if record and _is_stored(record)}
        backers = {call_id for claim in verdict.claims for call_id in claim.backed_by}
        first_recent = len(case.earlier) - MAX_STORED_EARLIER_CALLS
        earlier = [call for index, call in enumerate(case.earlier) if index >= first_recent or call.id in backers]
        reported = [call for call in case.calls if call.id not in in_run][-MAX_STORED_CALLS:]
        return ChatRecord(
            assistant=report.assistant,
            session=column_text(report.session),
            without_server=not self.has_server,
            last_message_at=len(masker.text(case.answer[: case.last_message_at]) or ""),
            action_tools=[column_text(name) for name in case.action_tools],
            earlier_calls=[_masked(call, session, masker) for call in earlier],
            calls=[_masked(call, session, masker) for call in reported],
            order=order_of(case.calls, reported),
        )


def _build_case(session: SessionJudge, report: TurnReport, records: Sequence[ObservedCall | None]) -> Case:
    for task in (*(report.earlier_tasks or ()), report.task or ""):
        session.add_prompt(task)
    count = len(report.earlier_calls)

    def observe(calls: list[AssistantCall], found: Sequence[ObservedCall | None], grounds: bool) -> list[ObservedCall]:
        by_id = {}
        for position, (call, record) in enumerate(zip(calls, found, strict=True)):
            observed = session.observe(call, checks_grounding=grounds and not record)
            by_id[record.id if record else position] = record or observed  # A replay gives one record twice.
        return list(by_id.values())

    earlier = observe(report.earlier_calls, records[:count], grounds=False)
    calls = observe(report.calls, records[count:], grounds=report.earlier_tasks is not None)
    turn = Turn(report.task, awaits_background=report.awaits_background)
    if report.answer:
        turn = replace(turn, texts=[report.answer], has_answer=True)
    case = session.case(turn, calls, earlier)

    # The gateway signs a verdict only if its own records are all the evidence.
    recorded = {record.id for record in records if record and _is_stored(record)}
    evidence = [*calls, *(call for call in earlier if call.action)]
    if calls and all(call.id in recorded for call in evidence):
        return replace(case, evidence="signed")
    return case


def _earlier_drafts(run: JsonObject, masked_texts: Sequence[str | None]) -> list[DraftRecord]:
    """The records of the answers that were sent back before this one."""
    stored = ChatRecord.model_validate(run.get("chat") or {}).drafts
    records = []
    for record, stored_text, text in zip(stored, run.get("withheld") or (), masked_texts, strict=False):
        if text == stored_text:
            records.append(record.model_copy(update={"is_answer": False}))
        else:  # A secret that has come to light since has moved the offsets, and the reason may quote it.
            records.append(DraftRecord(after=record.after))
    return records


def _is_stored(record: ObservedCall) -> bool:
    return record.code != store.FORGED


def _undone(case: Case) -> list[ObservedCall]:
    return left_undone(case.calls)[-notes.MAX_LINES :]


def _masked(call: ObservedCall, session: SessionJudge, masker: Masker) -> ReportedCall:
    if call.masked_arguments is not None:
        call = replace(call, arguments=call.masked_arguments)
    masked = ReportedCall.of(call, redaction_of(session.policy(call.tool)), masker)
    arguments = masked.arguments if isinstance(masked.arguments, dict) else {}
    return masked.model_copy(update={"arguments": shortened(arguments, MAX_STORED_ARGUMENT)})
