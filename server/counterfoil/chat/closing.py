"""Judges a turn, and ends it with the model's answer, our own account, or an error."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
import sqlalchemy as sa

from counterfoil.calls.masking import Masker
from counterfoil.calls.store.copies import secrets_in
from counterfoil.catalog.tool import redaction_of
from counterfoil.chat import guard, prompt, store
from counterfoil.chat.checkpoint import Reply, Round
from counterfoil.chat.memory import Memo
from counterfoil.chat.scene import Scene
from counterfoil.errors import Problem
from counterfoil.outcomes.states import OPEN, Status
from counterfoil.runs.lifecycle import masked_verdict
from counterfoil.runs.store import Standing, facts_of, standing_of
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.english import read_answer
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.judge import Case, Verdict, judge

_TRIES = 20
_SHORT_TEXT = 4000  # judged in less time than it takes to reach a thread and come back
_LONGEST_REMEMBERED = 100_000


@dataclass(frozen=True)
class _Judgement:
    case: Case
    verdict: Verdict
    standing: Standing
    answer: str
    dropped: list[str]
    """Text beside calls that was left out of the answer."""
    masker: Masker


class Closing:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._checkpoint = scene, scene.journal.checkpoint
        self._flags_only = scene.guard.on_failure == "flag"
        self._latest: _Judgement | None = None

    async def asks_again(self, requested_choice: Any) -> bool:
        """Sends the model back to work, where its answer fails and nothing has been dispatched."""
        scene, last = self._scene, self._checkpoint.rounds[-1]
        if (
            last.hands_over
            or self._flags_only
            or scene.replier.shown
            or self._checkpoint.retries >= scene.guard.retries
        ):
            return False
        judged = await self._judge()
        if not guard.may_retry(judged.verdict, judged.case):
            self._latest = judged
            return False
        last.rejected, last.note = True, guard.retry_note(judged.verdict, judged.case)
        last.forced = guard.forced_choice(judged.case, scene.toolbox, requested_choice)
        return True

    async def conclude(self, stop: Problem | None = None) -> Reply:
        """`stop` says why the loop ended with no answer."""
        scene, checkpoint = self._scene, self._checkpoint
        judged = self._latest or await self._judge()
        for _ in range(_TRIES):
            verdict = judged.verdict
            if verdict.evidence == "signed":
                verdict = scene.keeper.signed(verdict, scene.journal.run, judged.answer)
            checkpoint.reply, withheld = self._reply(replace(judged, verdict=verdict), stop)
            ending = scene.keeper.ending(verdict, judged.answer, scene.terms, judged.masker)
            ending["withheld"] = [judged.masker.prose(text) for text in withheld if text.strip()]
            waits = any(status in OPEN for _, status in judged.standing.actions)
            keys, memo = self._memory(checkpoint.reply)
            remember = partial(store.remember, keys=keys, run=checkpoint.run, memo=memo)
            if await scene.journal.conclude(
                judged.standing, ending, remember, waits=waits, matters=bool(withheld) or memo is not None
            ):
                return checkpoint.reply
            judged = await self._judge()
        raise Problem("conflict", f"The calls of {checkpoint.run} keep changing, or someone has finished it.")

    async def _judge(self) -> _Judgement:
        scene, rounds = self._scene, self._checkpoint.rounds
        size = sum(len(past.text) + sum(len(step.result or "") for step in past.steps) for past in rounds)
        said = (read_answer(past.text, scene.guard.vocabulary, scene.task.verbs) for past in rounds)
        binds = scene.terms.contract or scene.terms.mode == "strict"
        if recalls := binds or size > _SHORT_TEXT or any(reading.claims for reading in said):
            await scene.database.catch_up()

        def read(connection: sa.Connection) -> tuple[list[Fact], Standing, set[str]]:
            if recalls:
                scene.history.recall_earlier_turns(connection)
            this_run = [self._checkpoint.run] if scene.journal.is_stored else []
            secrets = secrets_in(connection, [*this_run, *scene.history.runs])
            return facts_of(connection, this_run), standing_of(connection, scene.journal.run), secrets

        weigh = partial(self._weigh, *await scene.database.read(read))
        return weigh() if size < _SHORT_TEXT and not scene.history.is_large else await anyio.to_thread.run_sync(weigh)

    def _weigh(self, facts: list[Fact], standing: Standing, secrets: set[str]) -> _Judgement:
        scene, rounds = self._scene, self._checkpoint.rounds
        case = self._case(facts, standing)

        def verdict_on(text: str) -> Verdict:
            return judge(replace(case, answer=text), scene.guard.vocabulary)

        kept, dropped = list[str](), list[str]()
        for past in rounds:
            if past.rejected or (not past.steps and not past.note):
                continue
            is_checked = past.text.strip() and not (self._flags_only or scene.is_live)
            fails = is_checked and (guard.unmet(case) or verdict_on(past.text).unbacked)
            (dropped if fails else kept).append(past.text.strip())
        final = rounds[-1].text if not (rounds[-1].steps or rounds[-1].note or rounds[-1].fault) else ""
        answer = scene.replier.shown if scene.is_live else "\n\n".join(filter(None, [*kept, final]))
        # The verdict on a handover says what was wrong with its text, although the calls go out without it.
        judged = (
            "\n\n".join([answer, *dropped[-1:]])
            if rounds[-1].hands_over and rounds[-1].text.strip() in dropped
            else answer
        )
        masker = self._masker(secrets)
        return _Judgement(case, masked_verdict(verdict_on(judged), masker, judged), standing, answer, dropped, masker)

    def _case(self, facts: list[Fact], standing: Standing) -> Case:
        scene, last, contract = self._scene, self._checkpoint.rounds[-1], self._scene.terms.contract
        inherited = {step.call for step in scene.history.inherited}
        handed = [
            Fact(
                step.id,
                step.tool,
                Status.RUNNING,
                scene.history.transcript.has_effect(step.tool),
                arguments=step.arguments,
            )
            for step in (last.steps if last.hands_over else ())
        ]
        calls = [
            *(f for f in facts if f.id in inherited),
            *scene.reported,
            *(f for f in facts if f.id not in inherited),
            *handed,
        ]
        theirs = (
            scene.reported
            or handed
            or scene.history.reports_actions
            or (scene.toolbox.client and not scene.toolbox.gateway)
        )
        return Case(
            task=scene.task,
            calls=calls,
            answer="",
            evidence="reported" if theirs else "signed",
            mode=scene.terms.mode or scene.guard.mode,
            contract=contract,
            earlier=scene.history.earlier,
            action_tools=scene.action_tools,
            acted_elsewhere=standing.acted_elsewhere,
            goes_on=last.hands_over,
        )

    def _reply(self, judged: _Judgement, stop: Problem | None) -> tuple[Reply, list[str]]:
        """With the texts that it keeps from the client."""
        scene, last, verdict = self._scene, self._checkpoint.rounds[-1], judged.verdict
        withheld = [*(past.text for past in self._checkpoint.rounds if past.rejected), *judged.dropped]
        told = verdict if self._flags_only else guard.for_client(verdict)
        if last.hands_over or (not stop and (self._flags_only or guard.may_pass(verdict, judged.case, judged.answer))):
            finish_reason = "tool_calls" if last.hands_over else last.finish_reason.replace("tool_calls", "stop")
            return Reply(
                message=_message(last, judged.answer), finish_reason=finish_reason, verdict=told.model_dump()
            ), withheld

        withheld += [] if scene.is_live else [judged.answer]
        code, reason = (stop.code, stop.message) if stop else (told.code or "", told.message)
        if scene.guard.on_failure == "error" and verdict.retry_safe:
            error = code, f"{reason} No action was carried out, so it is safe to try again."
            return Reply(message={}, finish_reason="stop", verdict=told.model_dump(), error=error), withheld
        lead = "Do not rely on the answer above." if scene.replier.shown else "The model's answer was withheld."
        explained = stop.message if stop else f"{lead} {reason}" if verdict.status == "failed" else lead
        content = "\n\n".join(filter(None, [scene.replier.shown, guard.account(explained, judged.case.calls)]))
        return Reply(
            message={"role": "assistant", "content": content}, finish_reason="stop", verdict=told.model_dump()
        ), withheld

    def _memory(self, reply: Reply) -> tuple[list[str], str | None]:
        """The keys by which a later request will find this run, and the memo to go with them."""
        history, (*before, last) = self._scene.history, self._checkpoint.rounds
        if last.hands_over:
            keys = [history.thread.calls_key((step.id, step.tool, step.arguments) for step in last.steps)]
            memo = Memo(rounds=[*(past for past in before if any(step.call for step in past.steps)), last])
        else:
            keys = [] if reply.error else history.thread.answer_keys(reply.message["content"] or "")
            reported = [
                replace(c, result=c.result and c.result[:_LONGEST_REMEMBERED])
                for c in history.transcript.latest_calls()
            ]
            memo = Memo(reported=reported, runs=history.handover_runs)
        return keys, self._scene.database.keys.encrypt(memo.model_dump()) if memo != Memo() else None

    def _masker(self, secrets: set[str]) -> Masker:
        """The task and the answer may spell out a secret of any call, the client's own too."""
        scene, transcript = self._scene, self._scene.history.transcript
        found = set(secrets)
        for call in (*transcript.earlier_calls(), *transcript.latest_calls()):
            redaction_of(transcript.policy(call.name)).mask(call.arguments, found)
        for call in transcript.latest_calls():
            redaction_of(transcript.policy(call.name)).mask(call.result, found)
        for step in self._checkpoint.steps:
            tool = scene.toolbox.gateway.get(step.tool)
            redaction = tool.caller_redaction if tool else redaction_of(transcript.policy(step.tool))
            redaction.mask(step.arguments, found)
        return scene.keeper.masker(scene.terms, found)


def _message(last: Round, answer: str) -> JsonObject:
    calls = {"tool_calls": [prompt.tool_call(step) for step in last.steps]} if last.hands_over else {}
    return {"role": "assistant", "content": answer or (None if calls else ""), **last.echo, **calls}
