"""Opens and finishes runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.masking import Masker
from counterfoil.calls.store import runs as store
from counterfoil.calls.store.copies import secrets_in
from counterfoil.calls.store.runs import wait_until_capture_is_known
from counterfoil.catalog import schemas
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.model import Config
from counterfoil.errors import Problem, suggest
from counterfoil.receipts.digest import digest
from counterfoil.receipts.verify import VERDICT_TYPE
from counterfoil.runs.store import Standing, close_run, facts_of, standing_of
from counterfoil.sources.sources import Sources
from counterfoil.storage import paging
from counterfoil.storage.database import Database
from counterfoil.storage.tables import runs
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil.util.concurrency import compute, lane
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import is_glob
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.judge import SIGNED_FIELDS, Case, Verdict, judge
from counterfoil.verdicts.quotes import with_masked_quotes
from counterfoil.verdicts.tasks import Task, classify
from counterfoil.verdicts.terms import RunTerms, Terms

_TRIES = 20


class RunKeeper:
    def __init__(
        self, database: Database, catalog: Catalog, sources: Sources, config: Callable[[], Config], issuer: str
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._sources = sources
        self._config = config
        self._issuer = issuer

    async def open(self, principal: Principal, terms: RunTerms) -> str:
        guard = self._config().guard
        await self._sources.settle_briefly()
        tools = self._tools_of(principal)
        check_contract(terms, {name: tool.advertised["inputSchema"] for name, tool in tools.items()})
        terms = terms.model_copy(update={"mode": terms.mode or guard.mode})
        task = await compute(principal.client, classify, terms.task, guard.vocabulary, _action_names(tools))
        row = self.draft(principal, terms, task)
        try:
            async with lane("open", principal.client):
                await self._database.write(partial(_insert, row=row, most=self._config().limits.open_runs))
        except sa.exc.IntegrityError:
            raise _already_capturing("another") from None
        if terms.capture:
            await wait_until_capture_is_known()
        return str(row["id"])

    def draft(self, principal: Principal, terms: RunTerms, task: Task) -> JsonObject:
        """A new run's row. Its terms stay encrypted until it closes, since any call may show them to hold a secret."""
        now = clock.now()
        return {
            "id": clock.new_id("run", now),
            "client": principal.client,
            "subject": terms.subject,
            "captures": terms.capture,
            "capturing": terms.subject if terms.capture else None,
            "terms": self._database.keys.encrypt(terms.model_dump()),
            "task_class": task.kind,
            "task_reason": self.masker(terms).text(task.reason),
            "created_at": now,
            "active_at": now,
        }

    async def finish(self, principal: Principal, run_id: str, answer: str) -> Verdict:
        """Judges outside the writer, and then closes the run only if none of its actions has moved meanwhile."""
        database, vocabulary = self._database, self._config().guard.vocabulary
        action_tools = _action_names(self._tools_of(principal))

        def weigh(run: JsonObject, facts: list[Fact], standing: Standing, secrets: set[str]) -> JsonObject:
            terms = RunTerms.model_validate(self._database.keys.decrypt(run["terms"]))
            task = replace(classify(terms.task, vocabulary), kind=run["task_class"], reason=run["task_reason"])
            mode = terms.mode or "best_effort"
            case = Case(task, facts, answer, "signed", mode, terms.contract, (), action_tools, standing.acted_elsewhere)
            masker = self.masker(terms, secrets)
            verdict = masked_verdict(judge(case, vocabulary), masker, answer)
            return self.ending(self.signed(verdict, run, answer), answer, terms, masker)

        for _ in range(_TRIES):
            run, facts, standing, secrets = await database.read(partial(_read, run_id=run_id, client=principal.client))
            if run["closed_at"]:
                return Verdict.model_validate(run["verdict"])
            ending = await compute(principal.client, weigh, run, facts, standing, secrets)
            verdict = Verdict.model_validate(ending["verdict"])
            waits = verdict.status == "pending"
            if await database.write(partial(close_run, run=run, judged=standing, ending=ending, waits=waits)):
                return verdict
        raise Problem("conflict", "The run's calls keep changing. Stop the agent, and then finish the run.")

    def _tools_of(self, principal: Principal) -> dict[str, Tool]:
        return {tool.name: tool for tool in self._catalog.all() if principal.may_use(tool.name)}

    def masker(self, terms: RunTerms, secrets: Iterable[str] = ()) -> Masker:
        """For a task and an answer, which may spell out the secrets of the contract and of the run's calls."""
        masker = Masker(None, self._config().traces.max_body)
        masker.hide(secrets)
        for entry in terms.expect or ():
            masker.learn(self._catalog.get(entry.tool), entry.arguments)
        return masker

    def ending(self, verdict: Verdict, answer: str, terms: RunTerms, masker: Masker) -> JsonObject:
        """The columns that a verdict sets."""
        return {
            "verdict": verdict.model_dump(),
            "answer": masker.prose(answer),
            "shown": self._shown(terms, masker),
            "task_reason": verdict.task_reason,
        }

    def with_shown_terms(self, connection: sa.Connection, run: JsonObject) -> JsonObject:
        """A run's row for its readers. While it is open, its terms are masked as they are read."""
        if not run["terms"]:
            return run
        terms = store.read_terms(connection, run["terms"])
        return run | {"shown": self._shown(terms, self.masker(terms, secrets_in(connection, [run["id"]])))}

    def _shown(self, terms: RunTerms, masker: Masker) -> JsonObject:
        shown: JsonObject = terms.model_dump(exclude={"subject"})
        for entry in shown["expect"] or ():
            entry["arguments"] = masker.for_tool(self._catalog.get(entry["tool"])).sent(entry["arguments"])
        return shown | {"task": masker.prose(terms.task), "known": masker.data(terms.known)}

    def signed(self, verdict: Verdict, run: JsonObject, answer: str) -> Verdict:
        claims = {
            "iss": self._issuer,
            "sub": run["client"],
            "iat": int(clock.now().timestamp()),
            "run": run["id"],
            "answer_sha256": digest(answer),
            **verdict.model_dump(include=SIGNED_FIELDS),
        }
        return verdict.model_copy(update={"signed": self._database.keys.sign(VERDICT_TYPE, claims)})


def masked_verdict(verdict: Verdict, masker: Masker, answer: str) -> Verdict:
    spelt_out = [secret for secret in masker.secrets | logs.lasting_secrets() if secret in answer]
    return with_masked_quotes(verdict, masker.text, spelt_out)


def _action_names(tools: dict[str, Tool]) -> list[str]:
    return [name for name, tool in tools.items() if tool.has_effect]


def check_contract(terms: Terms, tools: Mapping[str, JsonObject]) -> None:
    """A contract that nothing could meet is a mistake, and better found now. `tools` has their schemas."""
    for name in (*(entry.tool for entry in terms.expect or ()), *(name for name in terms.allow if not is_glob(name))):
        if name not in tools:
            raise Problem("unknown_tool", f"There is no tool {name[:100]!a} for this client.{suggest(name, tools)}")
    for index, entry in enumerate(terms.expect or ()):
        schema = tools[entry.tool]
        for name in entry.arguments:
            if not schemas.may_have(schema, name):
                hint = suggest(name, schemas.properties(schema), or_list=True)
                raise Problem("unknown_path", f"expect.{index}: {entry.tool} has no parameter {name[:100]!a}.{hint}")


def _already_capturing(run_id: str) -> Problem:
    return Problem("conflict", f"This client and subject already have a capturing run: {run_id}. Finish it first.")


def _insert(connection: sa.Connection, row: JsonObject, most: int) -> None:
    open_runs = sa.select(sa.func.count()).where(runs.c.client == row["client"], store.is_open())
    if (connection.scalar(open_runs) or 0) >= most:
        raise Problem("rate_limited", f"This client has {most} open runs ([limits] open_runs). Finish one.")
    if row["capturing"] is not None:
        rival = (runs.c.client == row["client"], runs.c.capturing == row["capturing"])
        connection.execute(runs.update().where(*rival, ~store.is_open()), {"capturing": None})
        if run_id := connection.scalar(sa.select(runs.c.id).where(*rival)):
            raise _already_capturing(run_id)
    connection.execute(runs.insert(), row)


def _read(connection: sa.Connection, run_id: str, client: str) -> tuple[JsonObject, list[Fact], Standing, set[str]]:
    run = paging.row(connection, runs.select().where(runs.c.id == run_id, runs.c.client == client))
    if not run or not (run["terms"] or run["closed_at"]):
        raise Problem("not_found", "This client has no run with that id.")
    return run, facts_of(connection, [run_id]), standing_of(connection, run), secrets_in(connection, [run_id])
