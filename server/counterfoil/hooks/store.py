"""Finds the gateway's own records of the calls that an assistant reports, and stores a turn's run."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.receipts import salt_for
from counterfoil.calls.store.runs import lock_unless_closed
from counterfoil.outcomes.states import Status
from counterfoil.receipts.digest import digest
from counterfoil.receipts.verify import RECEIPT_TYPE, ReceiptError, signer_of, verified_claims
from counterfoil.runs.store import NOT_A_REPEAT, read_call
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls, run_calls, runs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.sessions import AssistantCall

FORGED = "not_genuine"
"""The code of what stands in for a record, where a call's receipt is forged."""

_LONGEST_CALL = timedelta(hours=1)
_REPORTED_WITHIN = timedelta(minutes=2)
_MAX_CANDIDATES = 200


def find_records(
    connection: sa.Connection, reported: Sequence[AssistantCall], client: str | None, clock_offset: float
) -> list[ObservedCall | None]:
    """The record of each call that came through this gateway, and None for each other call.

    `client` is None if any client's calls may count. `clock_offset` turns the assistant's time into ours.
    """
    own: list[sa.ColumnElement[bool]] = [NOT_A_REPEAT, calls.c.parent.is_(None)]
    if client is not None:
        own.append(calls.c.client == client)
    taken: set[str] = set()
    records = []
    for call in reported:
        record = _find_record(connection, call, own, taken, clock_offset) if call.mcp_tool else None
        records.append(record)
        if record:
            taken.add(record.id)
    return records


def _find_record(
    connection: sa.Connection,
    call: AssistantCall,
    own: list[sa.ColumnElement[bool]],
    taken: Collection[str],
    clock_offset: float,
) -> ObservedCall | None:
    call_id = call.gateway_call
    if call.receipt:
        jwks = keys_of(connection).jwks
        try:
            call_id = verified_claims(call.receipt, jwks, RECEIPT_TYPE)["jti"]
        except ReceiptError:
            signer = signer_of(call.receipt)
            if signer and all(key["kid"] != signer for key in jwks["keys"]):
                return None  # It is another gateway's, so the call is only the assistant's word.
            return ObservedCall(call.id, call.tool, Status.UNKNOWN, arguments=call.arguments, code=FORGED)

    if call_id:
        query = sa.select(calls.c.id).where(calls.c.id == call_id, *own)
        is_stored = call_id.isprintable() and connection.scalar(query)
        return read_call(connection, call_id) if is_stored else None

    # Most assistants pass on neither the id nor the receipt.
    if call.ended_at is None:
        return None
    reported_at = datetime.fromtimestamp(max(0, call.ended_at + clock_offset), UTC)
    call_id = _identical_call(connection, call, reported_at, own, taken)
    if not call_id:
        return None
    record = read_call(connection, call_id)
    # Another server may have a tool of that name. Its failure must not be taken for a success of ours.
    has_own_error = call.is_error and call.result is not None and "[counterfoil: " not in call.result
    if has_own_error and record.status is Status.SUCCEEDED:
        return None
    return replace(record, arguments=call.arguments)


def _identical_call(
    connection: sa.Connection,
    call: AssistantCall,
    reported_at: datetime,
    own: list[sa.ColumnElement[bool]],
    taken: Collection[str],
) -> str | None:
    """The latest call to that tool with those arguments, if it had only just ended when the assistant reported it."""
    tool = call.mcp_tool or ""
    if not tool.isprintable():
        return None
    # A server's name may have an underscore, which Gemini CLI also puts before the tool's.
    names = [tool, tool.partition("_")[2]]
    query = (
        sa.select(*calls.c["id", "arguments_sha256", "salted"])
        .where(calls.c.tool.in_(names), *own)
        .where(calls.c.id >= clock.id_floor("call", reported_at - _LONGEST_CALL))
        .where(calls.c.id < clock.id_floor("call", reported_at))
        .where(calls.c.ended_at.is_(None) | (calls.c.ended_at > reported_at - _REPORTED_WITHIN))
        .order_by(calls.c.id.desc())
        .limit(_MAX_CANDIDATES)
    )
    keys = keys_of(connection)
    plain_digest = digest(call.arguments)
    for call_id, stored_digest, is_salted in connection.execute(query).all():
        expected = digest(call.arguments, salt_for(keys, call_id)) if is_salted else plain_digest
        if stored_digest == expected and call_id not in taken:
            return str(call_id)
    return None


def find_sent_back_run(connection: sa.Connection, run_id: str | None, client: str) -> JsonObject | None:
    """A hook's run that is waiting for the assistant's correction."""
    query = runs.select().where(runs.c.id == run_id, runs.c.client == client, runs.c.closed_at.is_(None))
    run = paging.row(connection, query) if run_id else None
    return run if run and (run["chat"] or {}).get("assistant") else None


def save_run(connection: sa.Connection, run: JsonObject, call_ids: Collection[str], *, is_new: bool) -> bool:
    """False if the run was to be updated, and has been closed meanwhile."""
    if is_new:
        connection.execute(runs.insert(), run)
    elif lock_unless_closed(connection, run["id"]):
        connection.execute(runs.update().where(runs.c.id == run["id"]), run)
    else:
        return False
    joined = set(connection.scalars(sa.select(run_calls.c.call).where(run_calls.c.run == run["id"])))
    for call_id in set(call_ids) - joined:
        connection.execute(run_calls.insert(), {"run": run["id"], "call": call_id, "fits": [], "entry": None})
    return True
