"""Which call an idempotency key belongs to.

A call's own key is in its row. `steps` holds the others: those of a chat's steps, and those of repeats that were
answered by an earlier call.
"""

from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call, CallRequest
from counterfoil.calls.copies import keep_copy
from counterfoil.calls.receipts import had_arguments
from counterfoil.calls.repeats import KEY_RESULT_KEPT_FOR
from counterfoil.calls.store import calls as store
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import calls, steps
from counterfoil.util import clock

_BOUND_FOR = timedelta(days=30)
_OWN = sa.select(calls.c.id).where(*(calls.c[n] == sa.bindparam(n) for n in ("client", "subject", "idempotency_key")))
_BOUND = sa.select(steps.c.call).where(steps.c.key == sa.bindparam("bound"))
# A refused call does not use up a key, but a step stays with the call that answered it.
_OF_A_STEP = prepare(_BOUND)
_OF_A_CALLER = prepare(sa.union_all(_OWN, _BOUND.join(calls).where(sa.text("status <> 'refused'"))))


def find_by_key(connection: sa.Connection, request: CallRequest) -> Call | None:
    given = {"client": request.principal.client, "subject": request.subject, "idempotency_key": request.key}
    query = _OF_A_STEP if request.own_key else _OF_A_CALLER
    found = query.texts(connection, given | {"bound": _bound_name(connection, request)})
    return store.find_calls(connection, calls.c.id == found[0][0])[0] if found else None


def bind_key(connection: sa.Connection, request: CallRequest, call: Call) -> None:
    """From now on, the request's key leads to the call that has answered it."""
    if request.key is None or (request.key == call.idempotency_key and not request.own_key):
        return
    row = {"key": _bound_name(connection, request), "call": call.id, "expires_at": clock.now() + _BOUND_FOR}
    if request.own_key:
        connection.execute(steps.insert(), row)
    elif had_arguments(keys_of(connection), call, request.arguments):  # or the key would conflict with its own request
        connection.execute(upsert(connection, steps, "call", "expires_at"), row)
        keep_copy(connection, call.id, KEY_RESULT_KEPT_FOR)


def _bound_name(connection: sa.Connection, request: CallRequest) -> str | None:
    if request.own_key:
        return request.key
    return keys_of(connection).fingerprint(["key", request.principal.client, request.subject, request.key])
