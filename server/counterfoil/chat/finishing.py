"""Steps 5 and 7 of the loop: judges a turn, and ends it with the model's answer, the gateway's summary, or an error."""

from contextlib import suppress
from dataclasses import dataclass, replace

import anyio
import sqlalchemy as sa

from counterfoil.calls.masking import Masker, column_text
from counterfoil.calls.store.copies import secrets_in
from counterfoil.calls.store.seen_values import SeenRow, typed_rows
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat import guard
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import Outgoing, ReplyWriter
from counterfoil.chat.state import Memory, Reply, Round
from counterfoil.errors import Problem, Refusal
from counterfoil.grounding import values
from counterfoil.outcomes.states import Status
from counterfoil.runs.export import ChatRecord, ReportedCall
from counterfoil.runs.lifecycle import MAX_JUDGING_TRIES, Runs, mask_verdict
from counterfoil.runs.store import RunRecords, Snapshot, read_calls, read_lessons, read_snapshot
from counterfoil.storage.database import Database
from counterfoil.util.redaction import Redaction
from counterfoil.verdicts.claims.base import ClaimReader
from counterfoil.verdicts.claims.structured import is_json
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts.messages import ToolCall
from counterfoil.verdicts.transcripts.results import may_hand_off

LONG_TEXT = 4000  # Less than this is judged in less time than it takes to reach a thread and come back.
MAX_REMEMBERED_RESULT = 100_000
MAX_RECORDED_CALLS = 200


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


@dataclass(frozen=True)
class _Ending:
    reply: Reply
    outgoing: Outgoing | None
    """None if the client gets an error."""

    @property
    def is_withheld(self) -> bool:
        return not self.outgoing or not self.outgoing.last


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
        size = sum(len(_said_in(round_)) for round_ in self._checkpoint.rounds)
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
            withheld = [masker.prose(text) for text in self._withheld_texts(judgement, ending)]
            columns["withheld"] = [*self._checkpoint.withheld, *withheld]
            columns["has_withheld"] = bool(columns["withheld"])
            columns["chat"] = judgement.record.model_dump(mode="json", exclude_defaults=True)
            keys, memory = self._memory_of(ending)
            if await self._checkpointer.finish(judgement.snapshot, columns, keys, memory, self._seen_rows()):
                return ending.reply
            judgement = await self.judge()  # A call has changed, as when an approver has just decided.
        raise Problem("conflict", f"The calls of {self._checkpoint.run} keep changing, or someone has finished it.")

    def _may_depend_on_earlier_turns(self) -> bool:
        context = self._context
        if context.terms.contract or context.terms.mode == "strict":
            return True
        return any(self._reader.may_have_claims(_said_in(round_), context.task) for round_ in self._checkpoint.rounds)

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
        return Judgement(case, verdict, records.snapshot, answer, outgoing, dropped, masker, record)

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

    def _decide(self, verdict: Verdict, judgement: Judgement, stop: Problem | None) -> _Ending:
        context = self._context
        last = self._checkpoint.rounds[-1]

        passes = context.only_flags or guard.may_pass(verdict, judgement.case, judgement.answer)
        if last.awaits_results or (passes and not stop):
            for_client = verdict if context.only_flags else guard.without_quotes(verdict, judgement.answer)
            return _Ending(self._writer.compose(judgement.outgoing, for_client.model_dump()), judgement.outgoing)

        for_client = guard.without_quotes(verdict)
        # An error invites a retry, so it is given only where a retry cannot repeat an action.
        if context.guard_config.on_failure == "error" and verdict.retry_safe:
            problem = stop or Problem(for_client.code or "", for_client.message)
            message = f"{problem.message} No action was carried out, so it is safe to try again."
            error = (problem.code, message)
            reply = Reply(message={}, finish_reason="stop", verdict=for_client.model_dump(), error=error)
            return _Ending(reply, None)

        text = self._summary(for_client, judgement.case, stop)
        is_structured = context.request.wants_json or bool(context.answer_tools)
        account = Outgoing(text, judgement.outgoing.rounds, last=None, is_refusal=is_structured)
        return _Ending(self._writer.compose(account, for_client.model_dump()), account)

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
        texts = [_said_in(round_) for round_ in self._checkpoint.rounds if round_.rejected]
        texts += judgement.dropped
        if ending.is_withheld:
            texts.append(judgement.answer.removeprefix(self._writer.sent_text))
        return [text for text in texts if text.strip()]

    def _memory_of(self, ending: _Ending) -> tuple[list[str], Memory]:
        """What a later request will need to know, and the keys by which it will find that."""
        outgoing = ending.outgoing
        if not outgoing:
            return [], Memory()
        history = self._context.history
        delivered = self._writer.read_back(ending.reply)
        keys = history.keys.for_reply(delivered)
        memory = Memory(rounds=_rounds_to_remember(outgoing, has_own_keys=bool(keys)))
        calls = history.transcript.with_calls(self._context.provider_calls).last_turn_calls()
        last = outgoing.last
        if last and last.awaits_results:
            if not any(may_hand_off(step.tool) for step in last.steps):
                return keys, memory
            calls += [
                ToolCall(step.id, step.tool, step.arguments) for step in last.steps if not may_hand_off(step.tool)
            ]
            memory.reported = list(map(_with_short_result, calls))
            return [*keys, history.keys.handoff], memory

        memory.reported = list(map(_with_short_result, calls))
        memory.runs = [run for run in history.this_turns_runs if run != self._checkpoint.run]
        memory.joined = list(history.joined)
        answer = next((message.text for message in reversed(delivered) if message.role == "assistant"), "")
        return [*keys, *history.keys.for_answer(answer)], memory

    def _seen_rows(self) -> list[SeenRow]:
        """/mcp never sees the conversation. So it is told of the ids from there that the client is about to use."""
        context = self._context
        last = self._checkpoint.rounds[-1]
        needed: set[str] = set()
        for step in last.steps if last.awaits_results else ():
            tool = context.history.fronted.get(step.tool)
            if tool and tool.policy.grounded and not tool.blocked:
                with suppress(Refusal):  # /mcp will refuse these arguments as invalid.
                    needed.update(value for _, value in values.needed(tool.applied, tool.to_source(step.arguments)))
        shown = context.history.shown_by_client(needed, context.provider_calls) if needed else ()
        return typed_rows(self._database.keys, context.principal.client, context.request.subject, shown)


def _rounds_to_remember(outgoing: Outgoing, *, has_own_keys: bool) -> list[Round]:
    """Those that a later request must show the model again."""
    last = outgoing.last
    if not last:
        return []
    if has_own_keys and (outgoing.rounds or outgoing.drops_own_text):
        return [*outgoing.rounds, last]
    if last.goes_to_client or last.echo or last.inline_reasoning:
        return [last.model_copy(update={"parts": [], "extra": {}})]  # The client has those.
    return []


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


def _said_in(round_: Round) -> str:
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


def _with_short_result(call: ToolCall) -> ToolCall:
    if call.result is None:
        return call
    return replace(call, result=call.result[:MAX_REMEMBERED_RESULT])
