"""Step 7 of the loop: ends a turn with the model's answer, the gateway's summary or an error, and stores that."""

from dataclasses import dataclass

from counterfoil.chat import guard
from counterfoil.chat.checkpointer import Checkpointer
from counterfoil.chat.context import TurnContext
from counterfoil.chat.dialects.base import Outgoing, ReplyWriter
from counterfoil.chat.finishing.judging import Judgement, TurnJudge
from counterfoil.chat.finishing.memories import memory_of, seen_rows
from counterfoil.chat.state import Memory, Reply
from counterfoil.errors import Problem
from counterfoil.runs.export import DraftRecord
from counterfoil.runs.lifecycle import MAX_JUDGING_TRIES, Runs
from counterfoil.storage.database import Database
from counterfoil.verdicts.judge import Case, Verdict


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
        judge: TurnJudge,
        checkpointer: Checkpointer,
        writer: ReplyWriter,
    ) -> None:
        self._context = context
        self._checkpoint = context.checkpoint
        self._database = database
        self._runs = runs
        self._judge = judge
        self._checkpointer = checkpointer
        self._writer = writer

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
            drafts = self._withheld_texts(judgement, ending)
            columns["withheld"] = [*self._checkpoint.withheld, *(masker.prose(text) for text, _ in drafts)]
            columns["has_withheld"] = bool(columns["withheld"])
            columns["chat"] = judgement.record.model_dump(mode="json", exclude_defaults=True)
            if columns["withheld"]:
                records = [record.model_dump(mode="json") for _, record in drafts]
                columns["chat"]["drafts"] = [*self._checkpoint.drafts, *records]
            keys, memory = self._memory_of(ending)
            seen = seen_rows(self._context, self._database.keys)
            if await self._checkpointer.finish(judgement.snapshot, columns, keys, memory, seen):
                return ending.reply
            judgement = await self._judge.judge()  # A call has changed, as when an approver has just decided.
        raise Problem("conflict", f"The calls of {self._checkpoint.run} keep changing, or someone has finished it.")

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

    def _withheld_texts(self, judgement: Judgement, ending: _Ending) -> list[tuple[str, DraftRecord]]:
        """All that the model wrote and the client will not see. The run keeps it for auditors."""
        drafts = list(judgement.drafts)
        if ending.is_withheld:
            unsent = judgement.answer.removeprefix(self._writer.sent_text)
            drafts.append((unsent, DraftRecord(after=len(judgement.case.calls), is_answer=True)))
        return [(text, record) for text, record in drafts if text.strip()]

    def _memory_of(self, ending: _Ending) -> tuple[list[str], Memory]:
        if not ending.outgoing:
            return [], Memory()
        return memory_of(self._context, ending.outgoing, self._writer.read_back(ending.reply))
