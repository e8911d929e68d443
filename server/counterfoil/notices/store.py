"""The notices that wait to be sent. One is queued in its event's transaction, so no crash can part the two."""

from collections.abc import Callable
from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.notices.receivers import Event
from counterfoil.storage import paging
from counterfoil.storage.tables import notices
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

LOCKS = ["notices"]
TRIED_FOR = timedelta(days=3)
KEPT_FOR = timedelta(days=30)  # For one that no node has tried, because all were stopped.
CLAIM_LASTS = timedelta(seconds=60)
QUIET_FOR = timedelta(minutes=10)


def queue_notice(connection: sa.Connection, event: Event, about: str, **data: str | list[str] | None) -> None:
    """Does nothing unless the config asks for this event. `data` must hold no secret."""
    if event not in connection.get_execution_options().get("notice_events", ()):
        return
    now = clock.now()
    row = {
        "id": clock.new_id("notice", now),
        "event": event,
        "about": about,
        "data": {name: value for name, value in data.items() if value},
        "time": now,
        "done": [],
        "attempts": 0,
        "due_at": now,
        "expires_at": now + KEPT_FOR,
    }
    connection.execute(notices.insert(), row)


def queue_source_down(connection: sa.Connection, source: str) -> None:
    """Once in a while at most, since every node sees it, and a source may go up and down."""
    is_recent = notices.c.id > clock.id_floor("notice", clock.now() - QUIET_FOR)
    earlier = sa.select(notices.c.id).where(is_recent, notices.c.event == "source_down", notices.c.about == source)
    if not connection.scalar(earlier.limit(1)):
        queue_notice(connection, "source_down", source, source=source)


def find_due(
    connection: sa.Connection, is_alive: Callable[[sa.Connection, str], bool], new: int, retries: int
) -> list[JsonObject]:
    """Up to so many of each kind, so that retries to a receiver that is away do not hold up new notices."""
    senders = connection.scalars(sa.select(notices.c.node).where(notices.c.node.is_not(None)).distinct()).all()
    dead = [node for node in senders if not is_alive(connection, node)]
    due = (
        notices.select().where((notices.c.due_at <= clock.now()) | notices.c.node.in_(dead)).order_by(notices.c.due_at)
    )
    first_tries = paging.rows(connection, due.where(notices.c.attempts == 0).limit(new))
    return first_tries + paging.rows(connection, due.where(notices.c.attempts > 0).limit(retries))


def claim(connection: sa.Connection, due: list[JsonObject], node: str) -> list[JsonObject]:
    """Returns those that no other node has taken since they were read."""
    claimed = []
    for notice in due:
        taken = {"node": node, "attempts": notice["attempts"] + 1, "due_at": clock.now() + CLAIM_LASTS}
        if connection.execute(_update(notice), taken).rowcount:
            claimed.append(notice | taken)
    return claimed


def record_attempt(connection: sa.Connection, notice: JsonObject, done: list[str], due_at: datetime | None) -> None:
    columns: JsonObject = {"node": None, "done": done, "due_at": due_at}
    if not due_at:
        columns["expires_at"] = clock.now() + QUIET_FOR
    connection.execute(_update(notice), columns)


def _update(notice: JsonObject) -> sa.Update:
    return notices.update().where(notices.c.id == notice["id"], notices.c.attempts == notice["attempts"])
