"""Step 5 of the loop: gathers a turn's calls and text, and has them judged. It stores nothing."""

from dataclasses import dataclass, replace

import anyio
import sqlalchemy as sa

from counterfoil.calls.masking import Masker, column_text
from counterfoil.calls.store.copies import secrets_in
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import Outgoing, ReplyWriter
from counterfoil.chat.state import Round
from counterfoil.outcomes.states import Status
from counterfoil.runs.export import ChatRecord, DraftRecord, ReportedCall, order_of
from counterfoil.runs.lifecycle import Runs, mask_verdict
from counterfoil.runs.store import RunRecords, Snapshot, read_calls, read_lessons, read_snapshot
from counterfoil.storage.database import Database
from counterfoil.util.redaction import Redaction
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.claims.structured import is_json
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts.messages import ToolCall

LONG_TEXT = 4000  # Less than this is judged in less time than it takes to reach a thread and come back.
MAX_RECORDED_CALLS = 200
_DROPPED = "It was written beside calls, and they did not back it or meet the contract."


@dataclass(frozen=True)
class Judgement:
    case: Case
    verdict: Verdict
    snapshot: Snapshot
    answer: str
    """The model's text from all rounds, and then any answer that it gave as a call."""
    outgoing: Outgoing
    """What the client gets if the answer passes."""
    dropped: list[str]
    """Text that came with calls, and was left out of the answer because they do not back it."""
    masker: Masker
    """Knows every secret that the answer could repeat."""
    record: ChatRecord
    drafts: list[tuple[str, DraftRecord]]
    """The answers that were rejected, and then the texts that were dropped."""


class TurnJudge:
    def __init__(
        self,
        context: TurnContext,
        database: Database,
        runs: Runs,
        reader: ClaimReader,
        checkpointer: Checkpointer,
        writer: ReplyWriter,
    ) -> None:
        self._context = context
        self._checkpoint = context.checkpoint
        self._database = database
        self._runs = runs
        self._reader = reader
        self._checkpointer = checkpointer
        self._writer = writer

    async def judge(self) -> Judgement:
        """Judges the turn as it is now."""
        context = self._context
        size = sum(len(said_in(round_)) for round_ in self._checkpoint.rounds)
        size += sum(len(step.result or "") for step in self._checkpoint.steps)
        judgement = await self._judge(size, size > LONG_TEXT or self._may_depend_on_earlier_turns())
        # That does not foresee a stall, or a claim that only a label reveals. Earlier turns bear on those too.
        found_fault = judgement.verdict.status == "failed" or judgement.verdict.unbacked or judgement.dropped
        if found_fault and not context.history.is_recalled:
            return await self._judge(size, needs_earlier_turns=True)
        return judgement

    async def _judge(self, size: int, needs_earlier_turns: bool) -> Judgement:
        context = self._context
        if needs_earlier_turns:
            await self._database.catch_up()  # The previous turn's record may still be in the write queue.

        provider_calls = context.provider_calls

        def read(connection: sa.Connection) -> tuple[RunRecords, list[ObservedCall]]:
            if needs_earlier_turns:
                context.history.recall_earlier_turns(connection)
            this_run = [self._checkpoint.run] if self._checkpointer.is_run_stored else []
            reported = context.reported
            if provider_calls:
                contract = context.terms.contract
                reported = context.history.read_reported_calls(
                    connection, contract, provider_calls, self._checkpoint.run
                )
            records = RunRecords(
                secrets=secrets_in(connection, [*this_run, *context.history.runs]),
                calls=read_calls(connection, this_run),
                snapshot=read_snapshot(connection, self._checkpointer.run),
                lessons=read_lessons(connection, context.principal.client),
            )
            return records, reported

        records, reported = await self._database.read(read)
        if size >= LONG_TEXT or context.history.is_large:
            return await anyio.to_thread.run_sync(self._judge_records, records, reported)
        return self._judge_records(records, reported)

    def _may_depend_on_earlier_turns(self) -> bool:
        context = self._context
        if context.terms.contract or context.terms.mode == "strict":
            return True
        return any(self._reader.may_have_claims(said_in(round_), context.task) for round_ in self._checkpoint.rounds)

    def _judge_records(self, records: RunRecords, reported: list[ObservedCall]) -> Judgement:
        context = self._context
        *before, last = self._checkpoint.rounds
        case = _build_case(context, records, reported)
        if context.streams_live:
            outgoing = Outgoing(self._writer.sent_text, before, last)
            dropped: list[str] = []
        else:
            outgoing, dropped = self._assemble_reply(case)
        answer = _joined(outgoing.text, last.answer or "")

        # The client gets its calls without any text that was dropped, but the verdict says what was wrong with it.
        judged_text = answer
        if last.awaits_results and last.text.strip() in dropped:
            judged_text = f"{answer}\n\n{dropped[-1]}"

        masker = self._runs.masker(context.terms, records.secrets | _secrets_in_messages(context))
        last_message_at = _last_message_at(judged_text, last)
        verdict = judge(replace(case, answer=judged_text, last_message_at=last_message_at), self._reader)
        verdict = mask_verdict(verdict, masker, judged_text, context.terms)
        record = _record_of(context, case, reported, masker, judged_text[:last_message_at])
        drafts = self._drafts(case, dropped, masker)
        return Judgement(case, verdict, records.snapshot, answer, outgoing, dropped, masker, record, drafts)

    def _drafts(self, case: Case, dropped: list[str], masker: Masker) -> list[tuple[str, DraftRecord]]:
        """Each is judged again here, since only now are all the secrets known that its verdict must not quote."""
        rounds = self._checkpoint.rounds
        rejected: list[tuple[str, DraftRecord]] = []
        left_out: list[tuple[str, DraftRecord]] = []
        for number, round_ in enumerate(rounds):
            if not round_.rejected and round_.text.strip() not in dropped:
                continue
            later_ids = {step.call or step.id for later in rounds[number:] for step in later.steps}
            made_before = [call for call in case.calls if call.id not in later_ids]
            if round_.rejected:
                text = said_in(round_)
                draft_case = replace(case, answer=text, calls=made_before, awaits_client=False)
            else:
                text = round_.text.strip()
                draft_case = replace(case, answer=text)
            verdict = mask_verdict(judge(draft_case, self._reader), masker, text, self._context.terms)
            reason = verdict.message if round_.rejected else _DROPPED
            record = DraftRecord(after=len(made_before), reason=masker.text(reason) or "", claims=verdict.claims)
            (rejected if round_.rejected else left_out).append((text, record))
        return [*rejected, *left_out]

    def _assemble_reply(self, case: Case) -> tuple[Outgoing, list[str]]:
        """Joins the text that came with calls to the final answer. Returns that, and the texts that were dropped."""
        *before, last = self._checkpoint.rounds
        dropped: list[str] = []

        def if_backed(round_: Round) -> str:
            text = round_.text.strip()
            if not text or self._context.only_flags or self._is_backed(text, case):
                return text
            dropped.append(text)
            return ""

        is_one_value = self._context.request.wants_json or (last.is_answer and is_json(last.text))
        joinable = [] if is_one_value else before
        earlier_text = _joined(*(if_backed(round_) for round_ in joinable if not round_.rejected))
        own_text = last.text if last.is_answer else if_backed(last)
        drops_own_text = bool(last.text.strip()) and not own_text
        return Outgoing(_joined(earlier_text, own_text), before, last, earlier_text, drops_own_text), dropped

    def _is_backed(self, text: str, case: Case) -> bool:
        return not case.unmet_entries() and not judge(replace(case, answer=text), self._reader).unbacked


def _build_case(context: TurnContext, records: RunRecords, reported: list[ObservedCall]) -> Case:
    """A case with no answer yet."""
    history = context.history
    last = context.checkpoint.rounds[-1]
    for_client = _calls_for_client(context, last)
    traces = {call.id: call for call in records.calls}
    by_client = [_with_trace(call, traces.pop(history.joined.get(call.id, ""), None)) for call in reported]

    # In the order in which they were made: by the gateway in earlier requests, by the client, and in this request.
    inherited_ids = {step.call for step in history.inherited_steps}
    inherited = [call for call in traces.values() if call.id in inherited_ids]
    new = [call for call in traces.values() if call.id not in inherited_ids]
    calls = [*inherited, *by_client, *new, *for_client]

    # The gateway signs a verdict only if its own records are all the evidence.
    has_other_tools = context.tools.client or context.request.built_in_tools
    relies_on_client = (
        any(call.id not in history.joined for call in reported)
        or for_client
        or any(call.action for call in history.earlier_client_calls)
        or (has_other_tools and not context.tools.gateway and not history.joined)
    )
    return Case(
        task=context.task,
        calls=calls,
        answer="",
        evidence="reported" if relies_on_client else "signed",
        mode=context.terms.mode or context.guard_config.mode,
        contract=context.terms.contract,
        earlier=history.earlier_calls,
        action_tools=context.action_tools,
        lessons=records.lessons,
        acted_elsewhere=records.snapshot.acted_elsewhere,
        awaits_client=last.awaits_results,
    )


def _with_trace(reported: ObservedCall, trace: ObservedCall | None) -> ObservedCall:
    """The trace's digest has shown that the reported arguments are the real ones, and they are not masked."""
    if not trace:
        return reported
    return replace(trace, arguments=reported.arguments, fits=trace.fits or reported.fits)


def said_in(round_: Round) -> str:
    return _joined(round_.text, round_.answer or "")


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _last_message_at(answer: str, last: Round) -> int:
    """Text that came with calls is no stall. So if the turn did not end on an answer, this is the end."""
    text = last.answer or last.text.strip()
    if not text or not last.is_answer:
        return len(answer)
    return max(answer.rfind(text), 0)


def _record_of(
    context: TurnContext, case: Case, reported: list[ObservedCall], masker: Masker, before_last_message: str
) -> ChatRecord:
    if case.awaits_client:
        return ChatRecord(awaits_client=True)  # The turn's last request will have all of its calls.
    history = context.history
    untraced = [call for call in reported if call.id not in history.joined]

    def masked(calls: list[ObservedCall]) -> list[ReportedCall]:
        return [
            ReportedCall.of(call, redaction_of(history.transcript.policy(call.tool)), masker)
            for call in calls[-MAX_RECORDED_CALLS:]
        ]

    called = {call.tool for call in (*history.earlier_client_calls, *untraced)}
    return ChatRecord(
        last_message_at=len(masker.text(before_last_message) or ""),
        action_tools=[column_text(name) for name in case.action_tools],
        descriptions={column_text(name): masker.prose(case.action_tools.get(name)) or "" for name in called},
        earlier_runs=history.earlier_runs,
        earlier_calls=masked(history.earlier_client_calls),
        runs=[run for run in history.this_turns_runs if run != context.checkpoint.run],
        calls=masked(untraced),
        order=order_of(case.calls, untraced[-MAX_RECORDED_CALLS:]),
    )


def _calls_for_client(context: TurnContext, last: Round) -> list[ObservedCall]:
    """The calls that the client is about to make, which the judge sees as still running."""
    if not last.awaits_results:
        return []
    has_effect = context.history.transcript.has_effect
    calls = [ToolCall(step.id, step.tool, step.arguments) for step in last.steps]
    calls += [call for call in last.provider_calls if call.result is None]
    return [
        ObservedCall(call.id, call.name, Status.RUNNING, action=has_effect(call.name), arguments=call.arguments)
        for call in calls
    ]


def _secrets_in_messages(context: TurnContext) -> set[str]:
    """The values that policies mask in the client's calls and in this turn's steps. The answer may repeat them."""
    transcript = context.history.transcript.with_calls(context.provider_calls)

    def redaction_for(name: str) -> Redaction:
        tool = context.tools.gateway.get(name) or context.history.fronted.get(name)
        return tool.caller_redaction if tool else redaction_of(transcript.policy(name))

    secrets: set[str] = set()
    for call in transcript.earlier_calls():
        redaction_for(call.name).mask(call.arguments, secrets)
    for call in transcript.last_turn_calls():
        redaction = redaction_for(call.name)
        redaction.mask(call.arguments, secrets)
        redaction.mask(call.result, secrets)
    for step in context.checkpoint.steps:
        redaction_for(step.tool).mask(step.arguments, secrets)
    return secrets
