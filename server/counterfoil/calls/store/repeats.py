"""Finds the earlier calls that a new action may repeat: by its idempotency key, or by being identical.

A call's own key is in its row. The `steps` table has the other keys that lead to it: those that the chat loop made,
and those of repeats that it answered. The `duplicates` table has each fingerprint's latest action, for two minutes.
"""

from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls import repeats
from counterfoil.calls.call import Call, CallRequest
from counterfoil.calls.receipts import had_arguments
from counterfoil.calls.repeats import IdenticalCall, RecentAction
from counterfoil.calls.store.calls import find_call, find_calls
from counterfoil.calls.store.copies import extend_copy
from counterfoil.calls.store.decisions import find_settlement
from counterfoil.catalog.vocabulary import READ
from counterfoil.grounding.targets import sets_a_state
from counterfoil.outcomes.states import OUTCOMES, UNDER_WAY, Status
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.prepared import prepare, prepare_upsert
from counterfoil.storage.tables import MAY_BLOCK_REPEAT, calls, decisions, duplicates, steps
from counterfoil.util import clock

KEY_BOUND_FOR = timedelta(days=30)

_BY_OWN_KEY = sa.select(calls.c.id).where(
    calls.c.client == sa.bindparam("client"),
    calls.c.subject == sa.bindparam("subject"),
    calls.c.idempotency_key == sa.bindparam("idempotency_key"),
)
_BY_BOUND_KEY = sa.select(steps.c.call).where(steps.c.key == sa.bindparam("bound"))
# A refused call does not use up a caller's key. A chat loop's key stays with whichever call answered it.
_BY_CALLERS_KEY = prepare(sa.union_all(_BY_OWN_KEY, _BY_BOUND_KEY.join(calls).where(sa.text("status <> 'refused'"))))
_BY_CHAT_KEY = prepare(_BY_BOUND_KEY)

_FINGERPRINT = sa.bindparam("fingerprint", type_=sa.String())
_IDENTICAL = prepare(
    sa.select(calls.c.id).where(
        calls.c.fingerprint == _FINGERPRINT,
        sa.text(MAY_BLOCK_REPEAT),  # The condition of the partial index, word for word, so that the index is used.
        sa.or_(
            sa.text("status NOT IN ('succeeded', 'failed', 'denied')"),
            calls.c.told_unknown,
            calls.c.ended_at > sa.bindparam("since"),
        ),
    )
)
_ANY_EARLIER = prepare(
    sa.select(sa.text("'yes'")).where(
        sa.exists().where(calls.c.fingerprint == _FINGERPRINT, sa.text(MAY_BLOCK_REPEAT))
        | sa.exists().where(duplicates.c.fingerprint == _FINGERPRINT)
    )
)
_REMEMBER = prepare_upsert(duplicates, "call", "turn", "warned_at", "expires_at")
_HAS_EFFECT = calls.c.action & calls.c.effect.is_distinct_from(READ)


def find_by_key(connection: sa.Connection, request: CallRequest) -> Call | None:
    query = _BY_CHAT_KEY if request.chat else _BY_CALLERS_KEY
    parameters = {
        "client": request.principal.client,
        "subject": request.subject,
        "idempotency_key": request.key,
        "bound": _bound_key(connection, request),
    }
    found = query.fetch_text(connection, parameters)
    return find_call(connection, found[0][0]) if found else None


def bind_key(connection: sa.Connection, request: CallRequest, call: Call) -> None:
    """From now on, the request's key leads to the call that has answered it."""
    if request.key is None or (request.has_callers_key and request.key == call.idempotency_key):
        return
    row = {"key": _bound_key(connection, request), "call": call.id, "expires_at": clock.now() + KEY_BOUND_FOR}
    if request.chat:
        connection.execute(steps.insert(), row)
    elif had_arguments(keys_of(connection), call, request.arguments):  # Otherwise a retry would get a key conflict.
        connection.execute(upsert(connection, steps, "call", "expires_at"), row)
        extend_copy(connection, call.id, repeats.KEY_RESULT_KEPT_FOR)


def _bound_key(connection: sa.Connection, request: CallRequest) -> str | None:
    if request.chat:
        return request.key  # It has the run's id in it, so it is unique already.
    return keys_of(connection).fingerprint(["key", request.principal.client, request.subject, request.key])


def may_be_repeat(connection: sa.Connection, new: Call) -> bool:
    """False if neither `find_identical` nor `find_recent_action` could find a call. For most actions, it is."""
    return bool(_ANY_EARLIER.fetch_text(connection, {"fingerprint": new.fingerprint}))


def find_identical(connection: sa.Connection, new: Call, now: datetime) -> list[IdenticalCall]:
    found = _IDENTICAL.fetch_text(connection, {"fingerprint": new.fingerprint, "since": now - repeats.APPROVAL_LASTS})
    if not found:
        return []
    earlier_calls = find_calls(connection, calls.c.id.in_([call_id for (call_id,) in found]))
    return [_with_what_followed(connection, earlier, new, now) for earlier in earlier_calls]


def _with_what_followed(connection: sa.Connection, earlier: Call, new: Call, now: datetime) -> IdenticalCall:
    settlement = find_settlement(connection, earlier.id) if earlier.status is Status.UNKNOWN else None
    settled = Status(settlement["outcome"]) if settlement else None
    if earlier.delivered or earlier.ended_at is None:
        return IdenticalCall(earlier, settled)
    if earlier.was_held and earlier.code != "approval_expired":
        return IdenticalCall(earlier, settled, decided=True, record_changed=_record_changed(connection, new, earlier))
    if now - earlier.ended_at >= repeats.UNDELIVERED_KEPT_FOR:  # Too old to be replayed, whatever came after it.
        return IdenticalCall(earlier, settled)
    after = clock.id_floor("call", earlier.ended_at) if earlier.was_held else earlier.id
    was_sent = calls.c.status.in_([*OUTCOMES, Status.RUNNING])
    acted_since = _client_has_action(connection, new, calls.c.id > after, calls.c.source == earlier.source, was_sent)
    return IdenticalCall(earlier, settled, acted_since=acted_since)


def unblock_repeats(connection: sa.Connection, call_ids: list[str]) -> None:
    connection.execute(calls.update().where(calls.c.id.in_(call_ids)), {"hold": None})


def find_recent_action(connection: sa.Connection, new: Call, now: datetime) -> RecentAction | None:
    is_recent = (duplicates.c.fingerprint == new.fingerprint) & (duplicates.c.expires_at > now)
    row = paging.row(connection, duplicates.select().where(is_recent))
    earlier = find_call(connection, row["call"]) if row else None
    if not row or not earlier:
        return None
    assert earlier.ended_at
    started_since = calls.c.id > clock.id_floor("call", earlier.ended_at)
    if _client_has_action(connection, new, started_since, calls.c.status != Status.REFUSED):
        return None
    if earlier.was_held and _record_changed(connection, new, earlier):  # As when "off" is approved after "on".
        return None
    return RecentAction(earlier, row["turn"], row["warned_at"])


def remember_action(connection: sa.Connection, call: Call, turn: str | None) -> None:
    assert call.ended_at
    expires_at = call.ended_at + repeats.DUPLICATE_WITHIN
    row = {"fingerprint": call.fingerprint, "call": call.id, "turn": turn, "warned_at": None, "expires_at": expires_at}
    _REMEMBER.enqueue(connection, row)


def note_warning(connection: sa.Connection, earlier: Call, warned_at: datetime) -> None:
    is_its_row = (duplicates.c.fingerprint == earlier.fingerprint) & (duplicates.c.call == earlier.id)
    is_later = duplicates.c.warned_at.is_(None) | (duplicates.c.warned_at < warned_at)
    connection.execute(duplicates.update().where(is_its_row, is_later), {"warned_at": warned_at})


def _client_has_action(connection: sa.Connection, new: Call, *conditions: sa.ColumnElement[bool]) -> bool:
    """Whether the new call's client and subject have an action that meets the conditions."""
    is_theirs = (calls.c.client == new.client, calls.c.subject == new.subject, _HAS_EFFECT)
    return bool(connection.scalar(sa.select(sa.exists().where(*is_theirs, *conditions))))


def _record_changed(connection: sa.Connection, new: Call, earlier: Call) -> bool:
    """Whether a call of the same tool, sent after the earlier one ended, may have changed the same record."""
    since = earlier.ended_at or earlier.started_at
    may_have_acted = calls.c.status.in_([Status.SUCCEEDED, Status.UNKNOWN, *UNDER_WAY])
    changes_it = (calls.c.tool == new.tool, calls.c.record == new.record, calls.c.id != earlier.id, may_have_acted)
    started_later = calls.c.id > clock.id_floor("call", since)
    if not sets_a_state(new.tool, new.effect):
        # A refund is not undone by someone else's refund, or by one that waited for approval beside it.
        return _client_has_action(connection, new, started_later, *changes_it)
    later_approvals = sa.select(decisions.c.call).where(
        decisions.c.id > clock.id_floor("decision", since), decisions.c.kind == "approve"
    )
    by_anyone = sa.exists().where(*changes_it)
    was_sent_later = by_anyone.where(started_later) | by_anyone.where(calls.c.id.in_(later_approvals))
    return bool(connection.scalar(sa.select(was_sent_later)))
