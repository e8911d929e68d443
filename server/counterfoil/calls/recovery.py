"""Actions whose outcome is unknown: finding those that a dead node left running, and settling them later.

A settlement is a record of its own, with its own receipt. The call's record and receipt stay as they were.
"""

import asyncio
import logging
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.result import outcome_unknown
from counterfoil.calls.store.calls import find_call, find_under_way, nodes_with_calls_under_way, update_call
from counterfoil.calls.store.decisions import find_approver, find_settlement, insert_decision
from counterfoil.calls.store.repeats import unblock_repeats
from counterfoil.cluster.leases import Membership
from counterfoil.outcomes.states import Event, Status
from counterfoil.storage.database import Database
from counterfoil.storage.engine import keys_of

log = logging.getLogger(__name__)

GATEWAY_ACTOR = "gateway"
_LATE_NOTE = "The node that sent this call was taken to be dead, but it was not, and has now reported what came of it."


async def recover_calls(database: Database, membership: Membership, issuer: str) -> None:
    """Marks as unknown the calls that dead nodes left running. They are never sent again."""

    def find_abandoned(connection: sa.Connection) -> list[Call]:
        others = nodes_with_calls_under_way(connection, except_node=membership.node_id)
        dead = [node for node in others if not membership.is_alive(connection, node)]
        return find_under_way(connection, dead) if dead else []

    abandoned = await database.read(find_abandoned)
    await asyncio.gather(*(_mark_unknown(database, issuer, call) for call in abandoned))


async def _mark_unknown(database: Database, issuer: str, call: Call) -> None:
    call.advance(Event.LOSE, outcome_unknown(call, "the gateway stopped before it had stored an answer"))
    call.duration_ms = None
    approved_by = await database.read(partial(find_approver, call_id=call.id))
    call.receipt = sign_receipt(database.keys, issuer, call, None, approved_by=approved_by)
    try:
        is_updated = await database.write(partial(update_call, call=call, was=Status.RUNNING))
    except sa.exc.IntegrityError:  # The row has been tampered with. It is left as evidence, and the node still starts.
        log.error("Call %s is stored as running, but the ledger has its end. Run `counterfoil audit verify`.", call.id)
        return
    if is_updated:
        log.warning("Call %s to %s was running when the gateway stopped; its outcome is unknown.", call.id, call.tool)


def settle(connection: sa.Connection, issuer: str, call: Call, actor: str, outcome: Status, note: str) -> bool:
    """Returns False if the call is settled already."""
    if find_settlement(connection, call.id):
        return False
    settled = replace(call, status=outcome)
    approved_by = find_approver(connection, call.id)
    receipt = sign_receipt(keys_of(connection), issuer, settled, None, approved_by=approved_by, settled_by=actor)
    insert_decision(connection, call, "settlement", "settle", actor, note, outcome=outcome, receipt=receipt)
    unblock_repeats(connection, [call.id])
    return True


def keep_late_outcome(connection: sa.Connection, issuer: str, call: Call) -> bool:
    """For an outcome that arrives when its call is no longer stored as running.

    Returns True if that very outcome is what is stored. Otherwise another node has marked the call unknown, and the
    outcome is kept as its settlement.
    """
    stored = find_call(connection, call.id)
    assert stored, "the intent was committed before the call was sent"
    if stored.status == call.status and stored.receipt == call.receipt:
        return True  # A commit that seemed to fail had gone through.
    if stored.status is Status.UNKNOWN and call.status is not Status.UNKNOWN:
        outcome = Status.SUCCEEDED if call.status is Status.SUCCEEDED else Status.FAILED
        if not settle(connection, issuer, call, GATEWAY_ACTOR, outcome, _LATE_NOTE):
            log.warning("Call %s has been settled, but its source's answer has now come: %s.", call.id, outcome)
    return False
