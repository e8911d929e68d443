"""Opens and finishes runs."""

import json
from dataclasses import replace
from functools import partial

import anyio
import sqlalchemy as sa

from counterfoil import clock
from counterfoil.auth.principal import Principal
from counterfoil.calls.bodies import Masker
from counterfoil.calls.parts import Parts
from counterfoil.calls.states import NEVER_SENT, Status
from counterfoil.catalog import schemas
from counterfoil.catalog.policy import is_glob
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Problem, suggest
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import digest
from counterfoil.receipts.verify import VERDICT_TYPE
from counterfoil.runs import store
from counterfoil.runs.facts import Fact
from counterfoil.runs.tasks import classify
from counterfoil.runs.terms import RunTerms
from counterfoil.runs.verdict import Case, Verdict, judge
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls, decisions, run_calls, runs
from counterfoil.values import data_of

_TRIES = 20
# Such a refusal only points at an earlier call, which has joined the run in its place.
_NOT_A_REPEAT = (calls.c.status != Status.REFUSED) | calls.c.code.not_in(["call_in_progress", "outcome_unknown"])
_SETTLEMENT = (decisions.c.call == calls.c.id) & (decisions.c.stage == "settlement")


class RunKeeper:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    async def open(self, principal: Principal, terms: RunTerms) -> str:
        parts, guard = self._parts, self._parts.loaded.config.guard
        await parts.sources.settle_briefly()
        tools = self._tools_of(principal)
        _check_contract(terms, tools)
        terms = terms.model_copy(update={"mode": terms.mode or guard.mode})
        task = await anyio.to_thread.run_sync(classify, terms.task, guard.vocabulary, _action_names(tools))
        now = clock.now()
        row = {
            "id": clock.new_id("run", now),
            "client": principal.client,
            "subject": terms.subject,
            "captures": terms.capture,
            "capturing": terms.subject if terms.capture else None,
            "terms": parts.keys.encrypt(terms.model_dump()),
            "shown": self._shown(terms),
            "task_class": task.kind,
            "task_reason": self._masker(terms).text(task.reason),
            "created_at": now,
            "active_at": now,
        }
        try:
            await parts.database.write(partial(_insert, row=row))
        except sa.exc.IntegrityError:
            raise _already_capturing("another") from None
        return str(row["id"])

    async def finish(self, principal: Principal, run_id: str, answer: str) -> Verdict:
        """Judges outside the writer, and then closes the run only if none of its actions has moved meanwhile."""
        database, vocabulary = self._parts.database, self._parts.loaded.config.guard.vocabulary
        action_tools = _action_names(self._tools_of(principal))

        def weigh(run: JsonObject, terms: RunTerms, facts: list[Fact], acted_elsewhere: bool) -> Verdict:
            task = replace(classify(terms.task, vocabulary), kind=run["task_class"], reason=run["task_reason"])
            mode = terms.mode or "best_effort"
            said = self._masker(terms).text(answer) or ""  # a verdict quotes it, in pieces
            case = Case(task, facts, said, "signed", mode, terms.contract, (), action_tools, acted_elsewhere)
            return judge(case, vocabulary)

        for _ in range(_TRIES):
            run, terms, facts, state = await database.read(partial(_read, run_id=run_id, client=principal.client))
            if terms is None:
                return Verdict.model_validate(run["verdict"])

            weighed = await anyio.to_thread.run_sync(weigh, run, terms, facts, state[1])
            verdict = self._signed(weighed, run, answer)
            ending = {"verdict": verdict.model_dump(), "answer": self._masker(terms).prose(answer)}
            if await database.write(partial(_close, run=run, judged=state, ending=ending)):
                return verdict
        raise Problem("conflict", "The run's calls keep changing. Stop the agent, and then finish the run.")

    def _tools_of(self, principal: Principal) -> dict[str, Tool]:
        return {tool.name: tool for tool in self._parts.catalog.all() if principal.may_use(tool.name)}

    def _masker(self, terms: RunTerms) -> Masker:
        """One that knows the secrets in the contract, since the task and the answer may spell them out."""
        masker = self._parts.masker(None)
        for entry in terms.expect or ():
            masker.learn(self._parts.catalog.get(entry.tool), entry.arguments)
        return masker

    def _shown(self, terms: RunTerms) -> JsonObject:
        masker = self._masker(terms)
        shown: JsonObject = terms.model_dump(exclude={"subject"})
        for entry in shown["expect"] or ():
            body = masker.for_tool(self._parts.catalog.get(entry["tool"])).arguments(entry["arguments"], None)
            entry["arguments"] = json.loads(body["arguments"])
        return shown | {"task": masker.prose(terms.task), "known": masker.data(terms.known)}

    def _signed(self, verdict: Verdict, run: JsonObject, answer: str) -> Verdict:
        claims = {
            "iss": self._parts.issuer,
            "sub": run["client"],
            "iat": int(clock.now().timestamp()),
            "run": run["id"],
            "answer_sha256": digest(answer),
            **verdict.model_dump(include={"status", "code", "retry_safe", "basis", "calls", "receipts"}),
        }
        return verdict.model_copy(update={"signed": self._parts.keys.sign(VERDICT_TYPE, claims)})


def _action_names(tools: dict[str, Tool]) -> list[str]:
    return [name for name, tool in tools.items() if tool.policy.require_receipt]


def _check_contract(terms: RunTerms, tools: dict[str, Tool]) -> None:
    """A contract that nothing could meet is a mistake, and better found now."""
    for name in (*(entry.tool for entry in terms.expect or ()), *(name for name in terms.allow if not is_glob(name))):
        if name not in tools:
            raise Problem("unknown_tool", f"There is no tool {name[:100]!a} for this client.{suggest(name, tools)}")
    for index, entry in enumerate(terms.expect or ()):
        schema = tools[entry.tool].advertised["inputSchema"]
        for name in entry.arguments:
            if not schemas.may_have(schema, name):
                hint = suggest(name, schemas.properties(schema), or_list=True)
                raise Problem("unknown_path", f"expect.{index}: {entry.tool} has no parameter {name[:100]!a}.{hint}")


def _already_capturing(run_id: str) -> Problem:
    return Problem("conflict", f"This client and subject already have a capturing run: {run_id}. Finish it first.")


def _insert(connection: sa.Connection, row: JsonObject) -> None:
    if row["capturing"] is not None:
        rival = (runs.c.client == row["client"], runs.c.capturing == row["capturing"])
        connection.execute(runs.update().where(*rival, ~store.is_open()), {"capturing": None})
        if run_id := connection.scalar(sa.select(runs.c.id).where(*rival)):
            raise _already_capturing(run_id)
    connection.execute(runs.insert(), row)


_State = tuple[list[tuple[str, str]], bool]


def _state(connection: sa.Connection, run: JsonObject) -> _State:
    """What a verdict depends on that can change: each action's standing, and whether any went round the run."""
    standings = sa.select(calls.c.id, store.STANDING).join_from(run_calls, calls).order_by(calls.c.id)
    elsewhere = sa.exists().where(
        calls.c.client == run["client"],
        calls.c.run.is_(None) | sa.exists().where(runs.c.id == calls.c.run, runs.c.id != run["id"], runs.c.captures),
        calls.c.action,
        calls.c.status.not_in(NEVER_SENT),
    )
    made = elsewhere.where(calls.c.id >= clock.id_floor("call", run["created_at"]))
    approvals = (decisions.c.id >= clock.id_floor("decision", run["created_at"]), decisions.c.kind == "approve")
    approved = elsewhere.where(calls.c.id.in_(sa.select(decisions.c.call).where(*approvals)))
    rows = connection.execute(standings.where(run_calls.c.run == run["id"], calls.c.action, _NOT_A_REPEAT))
    return [(call_id, status) for call_id, status in rows], bool(connection.scalar(sa.select(made | approved)))


def _read(
    connection: sa.Connection, run_id: str, client: str
) -> tuple[JsonObject, RunTerms | None, list[Fact], _State]:
    """The terms are None for a run that is closed."""
    run = paging.row(connection, runs.select().where(runs.c.id == run_id, runs.c.client == client))
    if not run or not (run["terms"] or run["closed_at"]):
        raise Problem("not_found", "This client has no run with that id.")
    if run["closed_at"]:
        return run, None, [], ([], False)
    query = (
        sa.select(calls, run_calls.c.fits, bodies.c.arguments, bodies.c.result)
        .add_columns(decisions.c.outcome, decisions.c.receipt.label("settled_receipt"))
        .select_from(run_calls.join(calls).outerjoin(bodies).outerjoin(decisions, _SETTLEMENT))
        .where(run_calls.c.run == run_id, _NOT_A_REPEAT)
        .order_by(calls.c.id)
    )
    facts = [_fact(row) for row in paging.rows(connection, query)]
    return run, store.read_terms(connection, run["terms"]), facts, _state(connection, run)


def _fact(row: JsonObject) -> Fact:
    result = json.loads(row["result"] or "{}")
    return Fact(
        id=row["id"],
        tool=row["tool"],
        status=Status(row["outcome"] or row["status"]),
        action=row["action"],
        effect=row["effect"],
        arguments=json.loads(row["arguments"] or "{}"),
        data=result.get("start") or data_of(result),
        code=row["code"],
        receipt=row["settled_receipt"] or row["receipt"],
        fits=row["fits"],
    )


def _close(connection: sa.Connection, run: JsonObject, judged: _State, ending: JsonObject) -> bool:
    this = runs.update().where(runs.c.id == run["id"], runs.c.closed_at.is_(None))
    if not connection.execute(this, {"closed_at": None}).rowcount or _state(connection, run) != judged:  # locks it
        return False
    if ending["verdict"]["status"] == "pending":
        connection.execute(this.where(store.is_open()), {"active_at": clock.now()})
    else:
        ending = ending | {"closed_at": clock.now(), "capturing": None, "terms": None}
    connection.execute(this, ending)
    return True
