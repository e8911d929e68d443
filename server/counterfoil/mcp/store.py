"""The `rounds` table, through which `relay.py` passes a client's answers from one node to another."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.storage.tables import rounds
from counterfoil.util import clock

LOCKS = ["rounds"]
KEPT_FOR = timedelta(hours=25)  # Longer than any call's timeout.


@dataclass(frozen=True)
class RoundState:
    is_taken: bool
    reply: str | None


def insert_round(connection: sa.Connection, round_id: str, node: str, request: str) -> None:
    row = {"id": round_id, "node": node, "request": request, "expires_at": clock.now() + KEPT_FOR}
    connection.execute(rounds.insert(), row)


def find_round(connection: sa.Connection, round_id: str) -> RoundState | None:
    row = connection.execute(sa.select(rounds.c.request, rounds.c.reply).where(rounds.c.id == round_id)).first()
    return RoundState(is_taken=row.request is None, reply=row.reply) if row else None


def rounds_for(connection: sa.Connection, node: str) -> set[str]:
    return set(connection.scalars(sa.select(rounds.c.id).where(rounds.c.node == node)))


def take_rounds(connection: sa.Connection, node: str) -> dict[str, str]:
    """The node's new requests, by round. Taking one clears it, which tells its sender that it has arrived."""
    is_new = (rounds.c.node == node) & rounds.c.request.is_not(None)
    taken = {row.id: row.request for row in connection.execute(sa.select(rounds.c.id, rounds.c.request).where(is_new))}
    connection.execute(rounds.update().where(is_new), {"request": None})
    return taken


def store_reply(connection: sa.Connection, round_id: str, reply: str) -> None:
    connection.execute(rounds.update().where(rounds.c.id == round_id), {"reply": reply})


def withdraw_round(connection: sa.Connection, round_id: str) -> bool:
    """False if the other node has taken it meanwhile."""
    untaken = rounds.delete().where(rounds.c.id == round_id, rounds.c.request.is_not(None))
    return connection.execute(untaken).rowcount > 0


def delete_round(connection: sa.Connection, round_id: str) -> None:
    connection.execute(rounds.delete().where(rounds.c.id == round_id))
