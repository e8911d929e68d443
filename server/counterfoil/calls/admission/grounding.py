"""Refuses an action with a made-up id: one that neither a tool's result nor the user has shown to the client."""

import json
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import ChatContext, PreparedCall
from counterfoil.calls.masking import column_text
from counterfoil.calls.result import ungrounded_argument
from counterfoil.calls.store.seen_values import (
    SEEN_OUTSIDE_A_RUN,
    SeenRow,
    delivered_successes,
    seen_rows,
    store_seen,
    was_seen,
)
from counterfoil.catalog.catalog import Catalog
from counterfoil.errors import Refusal
from counterfoil.grounding import values
from counterfoil.storage.database import Database
from counterfoil.util import clock

_PathAndValue = tuple[str, str]


def applies_to(prepared: PreparedCall) -> bool:
    # In chat, ids are grounded by default, with no policy.
    return prepared.call.action and bool(prepared.tool.policy.grounded or prepared.request.chat)


def check_grounded(candidate: Candidate) -> Refusal | None:
    prepared = candidate.prepared
    request = prepared.request
    needed = values.needed(prepared.tool.applied, prepared.arguments)
    if request.approval:
        # What was grounded when the call was held stays so, even if the approver took longer than values are kept.
        needed = [(path, value) for path, value in needed if path not in request.approval.grounded_paths]
    chat = request.chat
    if chat:
        by_policy = _missing_in_chat(needed, chat)  # The policy may have changed since the model wrote the call.
        missing = by_policy or chat.ungrounded
        is_watched = chat.is_watched and not by_policy
    else:
        missing = _missing_in_results(needed, candidate)
        is_watched = False
    if not missing:
        return None

    path, value = missing
    parameter = prepared.tool.advertised_path(path)
    refusal = ungrounded_argument(parameter, value)
    if is_watched or prepared.tool.policy.watch:
        # Steps are never masked and never expire, so the value is left to the trace's arguments.
        candidate.call.add_step("watch", code=refusal.code, parameter=column_text(parameter))
        return None
    return refusal


def _missing_in_chat(needed: list[_PathAndValue], chat: ChatContext) -> _PathAndValue | None:
    for path, value in needed:
        if value not in chat.grounded:
            return path, value
    return None


def _missing_in_results(needed: list[_PathAndValue], candidate: Candidate) -> _PathAndValue | None:
    run = candidate.run
    from_user = run.terms.given(run.terms.task or "") if run else values.Given()
    for path, value in dict.fromkeys(needed):
        if not was_seen(candidate.connection, candidate.call, value) and value not in from_user:
            return path, value
    return None


CHECK = Check(applies_to, check_grounded)


class Backfill:
    """Seen values are stored only while some policy has `grounded`. This reads earlier ones out of the traces."""

    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._done: dict[tuple[str, str], datetime] = {}
        """For each client and subject, the start of grounding that it has been backfilled up to."""

    async def run_if_due(self, prepared: PreparedCall) -> None:
        """Does its work once for each client and subject, in the first hour after grounding is switched on."""
        if not prepared.tool.policy.grounded or prepared.request.chat:
            return
        since = self._catalog.grounding_since
        if not since or clock.now() - since > SEEN_OUTSIDE_A_RUN:
            self._done.clear()
            return
        client = prepared.call.client
        subject = prepared.call.subject
        if self._done.get((client, subject)) == since:
            return
        await self._database.catch_up()
        rows = await self._database.read(partial(self._read_traces, client=client, subject=subject, until=since))
        if rows:
            await self._database.write(partial(store_seen, rows=rows, renew=False), prepared.locks)
        self._done[client, subject] = since

    def _read_traces(self, connection: sa.Connection, client: str, subject: str, until: datetime) -> list[SeenRow]:
        rows = []
        for call, body in delivered_successes(connection, client, subject, until):
            tool = self._catalog.get(call.tool)
            output = json.loads(body["result"] or "{}")
            if not tool or "content" not in output:  # An output that was cut short has none.
                continue
            arguments = [json.loads(body[name] or "{}") for name in ("arguments", "source_arguments")]
            shown = values.shown_by_call(call.tool, arguments, output, tool.policy.grounds, has_effect=call.has_effect)
            rows += seen_rows(self._database.keys, call, shown, call.ended_at or call.started_at)
        return rows
