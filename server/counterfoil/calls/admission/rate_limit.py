"""Refuses a call that is over its tool's `rate_limit`. Calls are counted in SQL, so all nodes share the limit."""

import math
from datetime import timedelta
from functools import partial

from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import PreparedCall
from counterfoil.calls.store.rates import count_call, nth_latest_call
from counterfoil.catalog.policy import parse_rate
from counterfoil.errors import Refusal


def applies_to(prepared: PreparedCall) -> bool:
    return bool(prepared.rate_limit)


def check_rate(candidate: Candidate) -> Refusal | None:
    limit = candidate.prepared.rate_limit
    if not limit:
        return None
    call = candidate.call
    max_calls, seconds = parse_rate(limit)
    window = timedelta(seconds=seconds)
    window_start = candidate.now - window
    oldest = nth_latest_call(candidate.connection, call, max_calls, since=window_start)
    if oldest:
        wait = math.ceil((oldest - window_start).total_seconds())
        return Refusal("rate_limited", f"{call.tool} is limited to {limit}. Nothing was sent. Try again in {wait} s.")
    candidate.if_admitted.append(partial(count_call, candidate.connection, call, candidate.now, window))
    return None


CHECK = Check(applies_to, check_rate)
