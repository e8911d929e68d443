"""Finds the calls that a dead node left running, and records that their outcome is unknown."""

import asyncio
import logging
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import answers
from counterfoil.calls.call import Call
from counterfoil.calls.parts import Parts
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.store import calls as store
from counterfoil.outcomes.states import UNDER_WAY, Event, Status
from counterfoil.storage.tables import calls

log = logging.getLogger(__name__)


async def recover_calls(parts: Parts) -> None:
    def orphans(connection: sa.Connection) -> list[Call]:
        under_way = calls.c.status.in_(UNDER_WAY)
        others = connection.scalars(sa.select(calls.c.node).where(under_way, calls.c.node != parts.node).distinct())
        dead = [node for node in others.all() if not parts.is_alive(connection, node)]
        return store.find_calls(connection, under_way, calls.c.node.in_(dead)) if dead else []

    await asyncio.gather(*(_recover(parts, call) for call in await parts.database.read(orphans)))


async def _recover(parts: Parts, call: Call) -> None:
    call.advance(Event.LOSE, answers.unknown(call, "the gateway stopped before it had stored an answer"))
    call.duration_ms = None
    call.receipt = sign_receipt(parts.keys, parts.issuer, call, None)
    try:
        is_moved = await parts.database.write(partial(store.move_call, call=call, was=Status.RUNNING))
    except sa.exc.IntegrityError:  # left as evidence, and no reason not to start
        log.error("Call %s is stored as running, but the ledger has its end. Run `counterfoil audit verify`.", call.id)
        return
    if is_moved:
        log.warning("Call %s to %s was running when the gateway stopped; its outcome is unknown.", call.id, call.tool)
