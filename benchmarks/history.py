"""Gives a gateway a long past whose ledger verifies, far faster than making the calls would."""

from contextlib import closing
from functools import partial

import sqlalchemy as sa
from benchmarks import source
from benchmarks.load import check_dispatched

from counterfoil.home import Home
from counterfoil.ledger import sealing, store
from counterfoil.storage import paging
from counterfoil.storage.database import Database
from counterfoil.storage.tables import bodies, calls, ledger

from tests.support import showcase
from tests.support.gateway import Gateway

_PAGE = 2000


def invent_traces(gateway: Gateway, count: int) -> None:
    """About a fifth are actions. They are outside the ledger. Restarts the gateway."""
    for number, tool in enumerate(["get_task"] * 7 + ["update_task"] * 2):
        check_dispatched(tool, gateway.call(tool, source.task(number)))
    check_dispatched("list_tasks", gateway.call("list_tasks", {"rows": 1}))
    gateway.call("get_task", {"task_id": "none"}, token=gateway.new_token("mcp", "rare"))
    showcase.invent_history(gateway, count, days=29)


def invent(gateway: Gateway, count: int) -> int:
    """Also enters the actions in the ledger, and returns its size."""
    invent_traces(gateway, count)
    gateway.stop()
    with closing(Database(Home(gateway.home))) as database:
        last: str | None = ""
        while last is not None:
            last = database.write_now(partial(_enter_page, after=last))
            while database.write_now(sealing.seal):
                pass
        size = database.read_now(lambda connection: connection.scalar(sa.select(sa.func.max(ledger.c.position))))
    gateway.start()
    return size


def _enter_page(connection: sa.Connection, after: str) -> str | None:
    is_entered = sa.exists().where(ledger.c.kind == "call", ledger.c.record == calls.c.id)
    query = sa.select(calls, bodies).join(bodies, bodies.c.call == calls.c.id)
    query = query.where(calls.c.id > after, calls.c.action, ~is_entered).order_by(calls.c.id).limit(_PAGE)
    page = paging.rows(connection, query)
    for row in page:
        store.add_call_entry(connection, row, row)
    return page[-1]["id"] if page else None
