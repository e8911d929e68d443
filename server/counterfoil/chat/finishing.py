"""Steps 5 and 7 of the loop: judges a turn, and ends it with the model's answer, the gateway's summary, or an error."""

from dataclasses import dataclass, replace

import anyio
import sqlalchemy as sa

from counterfoil.calls.masking import Masker, column_text
from counterfoil.calls.store.copies import secrets_in
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat import guard
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import ReplyWriter
from counterfoil.chat.state import Memory, Reply, Round
from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.runs.export import ChatRecord, ReportedCall
from counterfoil.runs.lifecycle import MAX_JUDGING_TRIES, Runs, mask_verdict
from counterfoil.runs.store import RunRecords, Snapshot, read_calls, read_lessons, read_snapshot
from counterfoil.storage.database import Database
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts.messages import ToolCall

LONG_TEXT = 4000  # Less than this is judged in less time than it takes to reach a thread and come back.
MAX_REMEMBERED_RESULT = 100_000
MAX_RECORDED_CALLS = 200


@dataclass(frozen=True)
class Judgement:
    case: Case
    verdict: Verdict
    snapshot: Snapshot
    answer: str
    """The model's text from all rounds, as the client would get it."""
    dropped: list[str]
    """Text that came with calls, and was left out of the answer because they do not back it."""
    masker: Masker
    """Knows every secret that the answer could repeat."""
    record: ChatRecord


@dataclass(frozen=True)
class _Ending:
    reply: Reply
    text: str
    """What the client will have in its history for this reply."""
    is_withheld: bool


class Finisher:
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
        """Judges the turn as it is now, and stores nothing."""
        context = self._context
        size = sum(len(round_.text) for round_ in self._checkpoint.rounds)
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

        def read(connection: sa.Connection) -> RunRecords:
            if needs_earlier_turns:
                context.history.recall_earlier_turns(connection)
            this_run = [self._checkpoint.run] if self._checkpointer.is_run_stored else []
            return RunRecords(
                secrets=secrets_in(connection, [*this_run, *context.history.runs]),
                calls=read_calls(connection, this_run),
                snapshot=read_snapshot(connection, self._checkpointer.run),
                lessons=read_lessons(connection, context.principal.client),
            )

        records = await self._database.read(read)
        if size >= LONG_TEXT or context.history.is_large:
            return await anyio.to_thread.run_sync(self._judge_records, records)
        return self._judge_records(records)

    async def finish(self, judgement: Judgement, stop: Problem | None = None) -> Reply:
        """Decides the reply and stores it with the verdict. `stop` says why the loop ended without an answer."""
        for _ in range(MAX_JUDGING_TRIES):
            verdict = judgement.verdict
            if verdict.evidence == "signed":
                verdict = self._runs.sign(verdict, self._checkpointer.run, judgement.answer)
            ending = self._decide(verdict, judgement, stop)
            self._checkpoint.reply = ending.reply

            masker = judgement.masker
            columns = self._runs.verdict_columns(verdict, judgement.answer, self._context.terms, masker)
            columns["withheld"] = [masker.prose(text) for text in self._withheld_texts(judgement, ending)]
            columns["has_withheld"] = bool(columns["withheld"])
            columns["chat"] = judgement.record.model_dump(mode="json", exclude_defaults=True)
            keys, memory = self._memory_of(ending)
            if await self._checkpointer.finish(judgement.snapshot, columns, keys, memory):
                return ending.reply
            judgement = await self.judge()  # A call has changed, as when an approver has just decided.
        raise Problem("conflict", f"The calls of {self._checkpoint.run} keep changing, or someone has finished it.")

    def _may_depend_on_earlier_turns(self) -> bool:
        context = self._context
        if context.terms.contract or context.terms.mode == "strict":
            return True
        return any(self._reader.may_have_claims(round_.text, context.task) for round_ in self._checkpoint.rounds)

    def _judge_records(self, records: RunRecords) -> Judgement:
        case = _build_case(self._context, records)
        if self._context.streams_live:
            answer = self._writer.sent_text
            dropped: list[str] = []
        else:
            answer, dropped = self._assemble_answer(case)

        # The client gets its calls without any text that was dropped, but the verdict says what was wrong with it.
        last = self._checkpoint.rounds[-1]
        judged_text = answer
        if last.goes_to_client and last.text.strip() in dropped:
            judged_text = f"{answer}\n\n{dropped[-1]}"

        masker = self._runs.masker(self._context.terms, records.secrets | _secrets_in_messages(self._context))
        last_message_at = _last_message_at(judged_text, last)
        verdict = judge(replace(case, answer=judged_text, last_message_at=last_message_at), self._reader)
        verdict = mask_verdict(verdict, masker, judged_text, self._context.terms)
        record = _record_of(self._context, case, masker, judged_text[:last_message_at])
        return Judgement(case, verdict, records.snapshot, answer, dropped, masker, record)

    def _assemble_answer(self, case: Case) -> tuple[str, list[str]]:
        """Joins the text that came with calls to the final answer. Returns that, and the texts that were dropped."""
        kept: list[str] = []
        dropped: list[str] = []
        rounds = self._checkpoint.rounds
        for round_ in rounds:
            text = round_.text.strip()
            if not text or round_.rejected or not (round_.steps or round_.note):
                continue
            if self._context.only_flags or self._is_backed(text, case):
                kept.append(text)
            else:
                dropped.append(text)

        last = rounds[-1]
        is_answer = not (last.steps or last.note or last.fault)
        if is_answer and last.text:
            kept.append(last.text)
        return "\n\n".join(kept), dropped

    def _is_backed(self, text: str, case: Case) -> bool:
        return not case.unmet_entries() and not judge(replace(case, answer=text), self._reader).unbacked

    def _decide(self, verdict: Verdict, judgement: Judgement, stop: Problem | None) -> _Ending:
        context = self._context
        last = self._checkpoint.rounds[-1]

        passes = context.only_flags or guard.may_pass(verdict, judgement.case, judgement.answer)
        if last.goes_to_client or (passes and not stop):
            for_client = verdict if context.only_flags else guard.without_quotes(verdict, judgement.answer)
            reply = self._writer.compose(judgement.answer, for_client.model_dump(), last)
            return _Ending(reply, judgement.answer, is_withheld=False)

        for_client = guard.without_quotes(verdict)
        # An error invites a retry, so it is given only where a retry cannot repeat an action.
        if context.guard_config.on_failure == "error" and verdict.retry_safe:
            problem = stop or Problem(for_client.code or "", for_client.message)
            message = f"{problem.message} No action was carried out, so it is safe to try again."
            error = (problem.code, message)
            reply = Reply(message={}, finish_reason="stop", verdict=for_client.model_dump(), error=error)
            return _Ending(reply, "", is_withheld=True)

        text = self._summary(for_client, judgement.case, stop)
        return _Ending(self._writer.compose(text, for_client.model_dump(), None), text, is_withheld=True)

    def _summary(self, verdict: Verdict, case: Case, stop: Problem | None) -> str:
        """The gateway's own reply. It follows any text that has been streamed, which cannot be taken back."""
        sent_text = self._writer.sent_text
        reason = "Do not rely on the answer above." if sent_text else "The model's answer was withheld."
        if stop:
            reason = stop.message
        elif verdict.status == "failed":
            reason += f" {verdict.message}"
        summary = guard.summarise_actions(reason, case.calls)
        return f"{sent_text}\n\n{summary}" if sent_text else summary

    def _withheld_texts(self, judgement: Judgement, ending: _Ending) -> list[str]:
        """All that the model wrote and the client will not see. The run keeps it for auditors."""
        texts = [round_.text for round_ in self._checkpoint.rounds if round_.rejected]
        texts += judgement.dropped
        if ending.is_withheld and not self._context.streams_live:
            texts.append(judgement.answer)
        return [text for text in texts if text.strip()]

    def _memory_of(self, ending: _Ending) -> tuple[list[str], Memory]:
        """What a later request will need to know, and the keys by which it will find that."""
        history = self._context.history
        *before, last = self._checkpoint.rounds
        if last.goes_to_client:
            key = history.keys.for_calls(ToolCall(step.id, step.tool, step.arguments) for step in last.steps)
            with_calls = [round_ for round_ in before if any(step.call for step in round_.steps)]
            return [key], Memory(rounds=[*with_calls, last])

        keys = [] if ending.reply.error else history.keys.for_answer(ending.text)
        reported = [_with_short_result(call) for call in history.transcript.last_turn_calls()]
        return keys, Memory(reported=reported, runs=history.this_turns_runs)


def _build_case(context: TurnContext, records: RunRecords) -> Case:
    """A case with no answer yet."""
    history = context.history
    last = context.checkpoint.rounds[-1]
    for_client = _calls_for_client(context, last)

    # In the order in which they were made: by the gateway in earlier requests, by the client, and in this request.
    inherited_ids = {step.call for step in history.inherited_steps}
    inherited = [call for call in records.calls if call.id in inherited_ids]
    new = [call for call in records.calls if call.id not in inherited_ids]
    calls = [*inherited, *context.reported, *new, *for_client]

    # The gateway signs a verdict only if its own records are all the evidence.
    relies_on_client = (
        context.reported
        or for_client
        or any(call.action for call in history.earlier_client_calls)
        or (context.tools.client and not context.tools.gateway)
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
        awaits_client=last.goes_to_client,
    )


def _last_message_at(answer: str, last: Round) -> int:
    """Text that came with calls is no stall. So if the turn did not end on an answer, this is the end."""
    text = last.text.strip()
    if not text or last.steps or last.note or last.fault:
        return len(answer)
    return max(answer.rfind(text), 0)


def _record_of(context: TurnContext, case: Case, masker: Masker, before_last_message: str) -> ChatRecord:
    if case.awaits_client:
        return ChatRecord(awaits_client=True)  # The turn's last request will have all of its calls.
    history = context.history

    def masked(calls: list[ObservedCall]) -> list[ReportedCall]:
        return [
            ReportedCall.of(call, redaction_of(history.transcript.policy(call.tool)), masker)
            for call in calls[-MAX_RECORDED_CALLS:]
        ]

    called = {call.tool for call in (*history.earlier_client_calls, *context.reported)}
    return ChatRecord(
        last_message_at=len(masker.text(before_last_message) or ""),
        action_tools=[column_text(name) for name in case.action_tools],
        descriptions={column_text(name): masker.prose(case.action_tools.get(name)) or "" for name in called},
        earlier_runs=history.earlier_runs,
        earlier_calls=masked(history.earlier_client_calls),
        runs=history.this_turns_runs,
        calls=masked(context.reported),
    )


def _calls_for_client(context: TurnContext, last: Round) -> list[ObservedCall]:
    """The calls that the client is about to make, which the judge sees as still running."""
    if not last.goes_to_client:
        return []
    has_effect = context.history.transcript.has_effect
    return [
        ObservedCall(step.id, step.tool, Status.RUNNING, action=has_effect(step.tool), arguments=step.arguments)
        for step in last.steps
    ]


def _secrets_in_messages(context: TurnContext) -> set[str]:
    """The values that policies mask in the client's calls and in this turn's steps. The answer may repeat them."""
    transcript = context.history.transcript
    secrets: set[str] = set()
    for call in transcript.earlier_calls():
        redaction_of(transcript.policy(call.name)).mask(call.arguments, secrets)
    for call in transcript.last_turn_calls():
        redaction = redaction_of(transcript.policy(call.name))
        redaction.mask(call.arguments, secrets)
        redaction.mask(call.result, secrets)
    for step in context.checkpoint.steps:
        tool = context.tools.gateway.get(step.tool)
        redaction = tool.caller_redaction if tool else redaction_of(transcript.policy(step.tool))
        redaction.mask(step.arguments, secrets)
    return secrets


def _with_short_result(call: ToolCall) -> ToolCall:
    if call.result is None:
        return call
    return replace(call, result=call.result[:MAX_REMEMBERED_RESULT])
