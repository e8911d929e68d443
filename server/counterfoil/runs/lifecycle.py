"""Opens and finishes runs. A chat turn is a run too, and uses the methods that build a run's row."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.call import locks_for_run
from counterfoil.calls.masking import Masker
from counterfoil.calls.store.copies import secrets_in
from counterfoil.calls.store.runs import read_terms, wait_until_capture_is_known
from counterfoil.catalog import schemas
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.model import Config
from counterfoil.errors import Problem, suggest
from counterfoil.receipts.digest import digest
from counterfoil.receipts.verify import VERDICT_TYPE
from counterfoil.runs import store
from counterfoil.runs.store import RunRecords
from counterfoil.storage.database import Database
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil.util.concurrency import compute, concurrency_limit
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import is_glob
from counterfoil.verdicts.claims.base import ClaimReader, Task
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.contracts import RunTerms, Terms
from counterfoil.verdicts.judge import SIGNED_FIELDS, Case, Verdict, judge
from counterfoil.verdicts.quotes import GIVEN_CLAIMS, as_given, claims_as_stored, unquoted_reason, with_masked_quotes

MAX_JUDGING_TRIES = 20
"""A run is judged again if one of its calls changes before the verdict is stored."""


class Runs:
    def __init__(self, database: Database, catalog: Catalog, config: Callable[[], Config], issuer: str) -> None:
        self._database = database
        self._catalog = catalog
        self._config = config
        self._issuer = issuer

    async def open(self, principal: Principal, terms: RunTerms) -> str:
        """Returns the new run's id."""
        guard = self._config().guard
        tools = self._tools_of(principal)
        check_contract(terms, {name: tool.advertised["inputSchema"] for name, tool in tools.items()})

        terms = terms.model_copy(update={"mode": terms.mode or guard.mode})
        task = await compute(principal.client, claim_reader(guard).read_task, terms.task, _action_descriptions(tools))
        run = self.new_row(principal, terms, task)
        insert = partial(store.open_run, run=run, max_open=self._config().limits.open_runs)
        try:
            async with concurrency_limit("open", principal.client):
                await self._database.write(insert, [f"runs {principal.client}", *locks_for_run(run)])
        except sa.exc.IntegrityError:  # Another node has just opened a capturing run.
            raise store.already_capturing("another") from None
        if terms.capture:
            await wait_until_capture_is_known()
        return str(run["id"])

    async def finish(self, principal: Principal, run_id: str, answer: str) -> Verdict:
        """Judging is slow, so it happens outside any transaction. The run closes only if its calls are unchanged."""
        reader = claim_reader(self._config().guard)
        action_tools = _action_descriptions(self._tools_of(principal))
        read = partial(store.read_own_run, run_id=run_id, client=principal.client)
        for _ in range(MAX_JUDGING_TRIES):
            run, records = await self._database.read(read)
            if run["closed_at"]:
                return as_given(run["verdict"])

            columns = await compute(principal.client, self._judge, run, records, answer, action_tools, reader)
            verdict = as_given(columns["verdict"])
            stays_open = verdict.status == "pending"
            save = partial(store.save_verdict, run=run, judged=records.snapshot, columns=columns, stays_open=stays_open)
            if await self._database.write(save, locks_for_run(run)):
                return verdict
        raise Problem("conflict", "The run's calls keep changing. Stop the agent, and then finish the run.")

    def new_row(self, principal: Principal, terms: RunTerms, task: Task) -> JsonObject:
        """The terms stay encrypted and unquoted for now, since any later call may show that they hold a secret."""
        now = clock.now()
        return {
            "id": clock.new_id("run", now),
            "client": principal.client,
            "subject": terms.subject,
            "captures": terms.capture,
            "capturing": terms.subject if terms.capture else None,
            "terms": self._database.keys.encrypt(terms.model_dump()),
            "task_class": task.kind,
            "task_reason": unquoted_reason(task.reason),
            "created_at": now,
            "active_at": now,
        }

    def masker(self, terms: RunTerms, secrets: Iterable[str] = ()) -> Masker:
        """For a task and an answer, which may repeat a secret from the contract or from one of the run's calls."""
        masker = Masker(None, self._config().traces.max_body)
        masker.hide(secrets)
        for entry in terms.expect or ():
            masker.learn(self._catalog.get(entry.tool), entry.arguments)
        return masker

    def sign(self, verdict: Verdict, run: JsonObject, answer: str) -> Verdict:
        payload = {
            "iss": self._issuer,
            "sub": run["client"],
            "iat": int(clock.now().timestamp()),
            "run": run["id"],
            "answer_sha256": digest(answer),
            **verdict.model_dump(include=SIGNED_FIELDS),
        }
        return verdict.model_copy(update={"signed": self._database.keys.sign(VERDICT_TYPE, payload)})

    def verdict_columns(self, verdict: Verdict, answer: str, terms: RunTerms, masker: Masker) -> JsonObject:
        """The columns of a run's row that are set once it has been judged."""
        stored_answer = masker.prose(answer) or ""
        stored_verdict = verdict.model_dump()
        claims = claims_as_stored(verdict.claims, answer, stored_answer, masker.text)
        if claims != verdict.claims:
            stored_verdict[GIVEN_CLAIMS] = stored_verdict["claims"]
            stored_verdict["claims"] = [claim.model_dump() for claim in claims]
        return {
            "verdict": stored_verdict,
            "status": verdict.status,
            "code": verdict.code,
            "answer": stored_answer,
            "shown": self._masked_terms(terms, masker),
            "task_reason": verdict.task_reason,
        }

    def with_shown_terms(self, connection: sa.Connection, run: JsonObject) -> JsonObject:
        """A closed run has its masked terms stored as `shown`. For an open one, this works them out."""
        if not run["terms"]:
            return run
        terms = read_terms(connection, run["terms"])
        masker = self.masker(terms, secrets_in(connection, [run["id"]]))
        return run | {"shown": self._masked_terms(terms, masker)}

    def _judge(
        self, run: JsonObject, records: RunRecords, answer: str, action_tools: dict[str, str], reader: ClaimReader
    ) -> JsonObject:
        """Returns the verdict's columns."""
        terms = RunTerms.model_validate(self._database.keys.decrypt(run["terms"]))
        task = reader.read_task(terms.task, action_tools)
        if task.kind != run["task_class"]:  # It keeps the class that it was given when the run opened.
            task = replace(task, kind=run["task_class"], reason=run["task_reason"])
        case = Case(
            task=task,
            calls=records.calls,
            answer=answer,
            evidence="signed",
            mode=terms.mode or "best_effort",
            contract=terms.contract,
            action_tools=action_tools,
            lessons=records.lessons,
            acted_elsewhere=records.snapshot.acted_elsewhere,
        )
        masker = self.masker(terms, records.secrets)
        verdict = mask_verdict(judge(case, reader), masker, answer, terms)
        return self.verdict_columns(self.sign(verdict, run, answer), answer, terms, masker)

    def _tools_of(self, principal: Principal) -> dict[str, Tool]:
        return {tool.name: tool for tool in self._catalog.all() if principal.may_use(tool.name)}

    def _masked_terms(self, terms: RunTerms, masker: Masker) -> JsonObject:
        masked: JsonObject = terms.model_dump(exclude={"subject"})
        for entry in masked["expect"] or ():
            tool = self._catalog.get(entry["tool"])
            entry["arguments"] = masker.for_tool(tool).sent(entry["arguments"])
        return masked | {"task": masker.prose(terms.task), "known": masker.data(terms.known)}


def mask_verdict(verdict: Verdict, masker: Masker, answer: str, terms: RunTerms) -> Verdict:
    """Masks any secret in what the verdict quotes from the answer and the task."""
    secrets = masker.secrets | logs.lasting_secrets()
    quotable = [secret for secret in secrets if secret in answer or secret in (terms.task or "")]
    return with_masked_quotes(verdict, masker.text, quotable)


def check_contract(terms: Terms, tool_schemas: Mapping[str, JsonObject]) -> None:
    """Refuses a contract that names a tool or a parameter that does not exist, since nothing could meet it."""
    entries = terms.expect or ()
    expected = [entry.tool for entry in entries]
    allowed = [name for name in terms.allow if not is_glob(name)]
    for name in expected + allowed:
        if name not in tool_schemas:
            hint = suggest(name, tool_schemas)
            raise Problem("unknown_tool", f"There is no tool {name[:100]!a} for this client.{hint}")

    for index, entry in enumerate(entries):
        schema = tool_schemas[entry.tool]
        for name in entry.arguments:
            if not schemas.may_have(schema, name):
                hint = suggest(name, schemas.properties(schema), or_list=True)
                raise Problem("unknown_path", f"expect.{index}: {entry.tool} has no parameter {name[:100]!a}.{hint}")


def _action_descriptions(tools: dict[str, Tool]) -> dict[str, str]:
    return {name: tool.advertised.get("description") or "" for name, tool in tools.items() if tool.has_effect}
