"""Finds the calls that a dead server left running, and records that their outcome is unknown."""

import logging
from functools import partial

from sqlalchemy.exc import IntegrityError

from counterfoil.calls import answers, store
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.states import UNDER_WAY, Event, Status
from counterfoil.presence import Presence
from counterfoil.receipts.keys import Keys
from counterfoil.storage.database import Database
from counterfoil.storage.tables import calls

log = logging.getLogger(__name__)


def recover_calls(database: Database, keys: Keys, issuer: str, presence: Presence) -> None:
    """This blocks."""
    elsewhere = (calls.c.status.in_(UNDER_WAY), calls.c.node != presence.node)
    for call in database.read_now(lambda connection: store.find_calls(connection, *elsewhere)):
        if presence.is_alive(call.node):
            continue
        call.advance(Event.LOSE, answers.unknown(call, "the gateway stopped before it had stored an answer"))
        call.duration_ms = None
        call.receipt = sign_receipt(keys, issuer, call, None)
        try:
            is_moved = database.write_now(partial(store.move_call, call=call, was=Status.RUNNING))
        except IntegrityError:  # left as evidence, and no reason not to start
            log.error(
                "Call %s is stored as running, but the ledger has its end. Run `counterfoil audit verify`.", call.id
            )
            continue
        if is_moved:
            log.warning(
                "Call %s to %s was running when the gateway stopped; its outcome is unknown.", call.id, call.tool
            )
