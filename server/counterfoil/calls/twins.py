"""What SQL knows of the earlier calls that are identical to a new one. `repeats` has the rules."""

from datetime import datetime

import sqlalchemy as sa

from counterfoil.calls import repeats
from counterfoil.calls.call import Call
from counterfoil.calls.repeats import Done, Twin
from counterfoil.calls.store import calls as store
from counterfoil.catalog.vocabulary import READ
from counterfoil.grounding.targets import sets_a_state
from counterfoil.outcomes.states import OUTCOMES, UNDER_WAY, Status
from counterfoil.storage import paging
from counterfoil.storage.prepared import prepare, upserting
from counterfoil.storage.rows.calls import TWINS
from counterfoil.storage.tables import calls, decisions, duplicates
from counterfoil.util import clock

_FINGERPRINT = sa.bindparam("fingerprint", type_=sa.String())
_TWINS = prepare(
    sa.select(calls.c.id).where(
        calls.c.fingerprint == _FINGERPRINT,
        sa.text(TWINS),
        sa.or_(
            sa.text("status NOT IN ('succeeded', 'failed', 'denied')"),
            calls.c.told_unknown,
            calls.c.ended_at > sa.bindparam("since"),
        ),
    )
)
_DONE = prepare(
    sa.select(duplicates.c.call).where(
        duplicates.c.fingerprint == _FINGERPRINT, duplicates.c.expires_at > sa.bindparam("now")
    )
)
_NOTE_DONE = upserting(duplicates, "call", "turn", "warned_at", "expires_at")
_HAS_EFFECT = calls.c.action & calls.c.effect.is_distinct_from(READ)


def find_twins(connection: sa.Connection, new: Call, now: datetime) -> list[Twin]:
    """Those that are open, unknown, or not yet delivered."""
    found = _TWINS.texts(connection, {"fingerprint": new.fingerprint, "since": now - repeats.APPROVAL_LASTS})
    if not found:
        return []
    earlier_calls = store.find_calls(connection, calls.c.id.in_([call_id for (call_id,) in found]))
    return [_twin(connection, earlier, new, now) for earlier in earlier_calls]


def _twin(connection: sa.Connection, earlier: Call, new: Call, now: datetime) -> Twin:
    settlement = store.find_settlement(connection, earlier.id) if earlier.status is Status.UNKNOWN else None
    settled = Status(settlement["outcome"]) if settlement else None
    if earlier.delivered or earlier.ended_at is None:
        return Twin(earlier, settled)
    if earlier.was_held and earlier.code != "approval_expired":
        return Twin(earlier, settled, decided=True, record_changed=_record_changed(connection, new, earlier))
    if now - earlier.ended_at >= repeats.UNDELIVERED_KEPT_FOR:  # too old to be replayed, whatever came after it
        return Twin(earlier, settled)
    since = clock.id_floor("call", earlier.ended_at) if earlier.was_held else earlier.id
    was_sent = calls.c.status.in_([*OUTCOMES, Status.RUNNING])
    acted = _exists(connection, new, calls.c.id > since, calls.c.source == earlier.source, was_sent)
    return Twin(earlier, settled, acted_since=acted)


def find_done(connection: sa.Connection, new: Call, now: datetime) -> Done | None:
    if not _DONE.texts(connection, {"fingerprint": new.fingerprint, "now": now}):
        return None
    row = paging.row(connection, duplicates.select().where(duplicates.c.fingerprint == new.fingerprint))
    if not row:
        return None
    [earlier] = store.find_calls(connection, calls.c.id == row["call"])
    assert earlier.ended_at
    started_since = calls.c.id > clock.id_floor("call", earlier.ended_at)
    if _exists(connection, new, started_since, calls.c.status != Status.REFUSED):
        return None
    if earlier.was_held and _record_changed(connection, new, earlier):  # as when "off" is approved after "on"
        return None
    return Done(earlier, row["turn"], row["warned_at"])


def note_done(connection: sa.Connection, call: Call, turn: str | None) -> None:
    assert call.ended_at
    row = {"fingerprint": call.fingerprint, "call": call.id, "turn": turn, "warned_at": None}
    _NOTE_DONE.post(connection, row | {"expires_at": call.ended_at + repeats.DUPLICATE_WITHIN})


def note_warning(connection: sa.Connection, earlier: Call, warned_at: datetime) -> None:
    this = (duplicates.c.fingerprint == earlier.fingerprint, duplicates.c.call == earlier.id)
    is_later = duplicates.c.warned_at.is_(None) | (duplicates.c.warned_at < warned_at)
    connection.execute(duplicates.update().where(*this, is_later), {"warned_at": warned_at})


def _exists(connection: sa.Connection, new: Call, *conditions: sa.ColumnElement[bool]) -> bool:
    """Among the actions of the new call's client and subject."""
    own = (calls.c.client == new.client, calls.c.subject == new.subject, _HAS_EFFECT)
    return bool(connection.scalar(sa.select(sa.exists().where(*own, *conditions))))


def _record_changed(connection: sa.Connection, new: Call, earlier: Call) -> bool:
    """By a call of the same tool that was sent after the earlier one ended."""
    since = earlier.ended_at or earlier.started_at
    may_have_changed = calls.c.status.in_([Status.SUCCEEDED, Status.UNKNOWN, *UNDER_WAY])
    changing = (calls.c.tool == new.tool, calls.c.record == new.record, calls.c.id != earlier.id, may_have_changed)
    started_later = calls.c.id > clock.id_floor("call", since)
    if not sets_a_state(new.tool, new.effect):
        # A refund is not undone by someone else's, or by one that waited beside it.
        return _exists(connection, new, started_later, *changing)
    decided_later = (decisions.c.id > clock.id_floor("decision", since), decisions.c.kind == "approve")
    approved_later = calls.c.id.in_(sa.select(decisions.c.call).where(*decided_later))
    anyones = sa.exists().where(*changing)
    return bool(connection.scalar(sa.select(anyones.where(started_later) | anyones.where(approved_later))))
