"""The change log. A change is recorded in the transaction that makes it."""

import sqlalchemy as sa

from counterfoil.ledger.entries import enter
from counterfoil.storage.tables import changes
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject


def record_change(
    connection: sa.Connection,
    actor: str,
    operation: str,
    target: str,
    before: JsonObject | None = None,
    after: JsonObject | None = None,
) -> None:
    time = clock.now()
    change = {"time": time, "actor": actor, "operation": operation, "target": target, "before": before, "after": after}
    change_id = clock.new_id("change", time)
    connection.execute(changes.insert(), {"id": change_id, **change})
    enter(connection, "change", change_id)
