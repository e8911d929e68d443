"""What was later found out about an unknown call. It is a record of its own: the call's stays as it is."""

import logging
from dataclasses import replace

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.store import calls as store
from counterfoil.outcomes.states import Status
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls

log = logging.getLogger(__name__)

GATEWAY = "gateway"
_LATE = "The node that sent this call was taken to be dead, but it was not, and has now reported what came of it."


def settle(connection: sa.Connection, issuer: str, call: Call, actor: str, outcome: Status, note: str) -> bool:
    """False if it is settled already."""
    if store.find_settlement(connection, call.id):
        return False
    receipt = sign_receipt(keys_of(connection), issuer, replace(call, status=outcome), None, actor)
    store.record_decision(connection, call, "settlement", "settle", actor, note, outcome=outcome, receipt=receipt)
    connection.execute(calls.update().where(calls.c.id == call.id), {"hold": None})
    return True


def keep_late_outcome(connection: sa.Connection, issuer: str, call: Call) -> bool:
    """For an outcome whose call is no longer stored as running. Returns whether it is that very outcome which is."""
    [stored] = store.find_calls(connection, calls.c.id == call.id)
    if (stored.status, stored.receipt) == (call.status, call.receipt):
        return True  # a commit that seemed to fail had gone through
    if stored.status is Status.UNKNOWN and call.status is not Status.UNKNOWN:
        outcome = Status.SUCCEEDED if call.status is Status.SUCCEEDED else Status.FAILED
        if not settle(connection, issuer, call, GATEWAY, outcome, _LATE):
            log.warning("Call %s has been settled, but its source's answer has now come: %s.", call.id, outcome)
    return False
