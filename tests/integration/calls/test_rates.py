"""A tool's rate limit, counted in the database."""

from datetime import timedelta
from types import SimpleNamespace

from counterfoil.calls.admission.check import Candidate
from counterfoil.calls.admission.rate_limit import check_rate
from counterfoil.calls.call import Call
from counterfoil.util import clock


def test_the_rate_window_slides_and_refusals_do_not_count(database):
    start = clock.now()

    def attempt(client, second):
        now = start + timedelta(seconds=second)
        call = Call(clock.new_id("call"), "node", client, "", "t", now)

        def admit(connection):
            candidate = Candidate(connection, SimpleNamespace(rate_limit="2/minute"), call, None, now)
            refusal = check_rate(candidate)
            for write in candidate.if_admitted:
                write()
            return refusal

        refusal = database.write_now(admit)
        return refusal and refusal.message.rpartition(" in ")[2]

    attempts = [("a", 0), ("a", 30), ("a", 59), ("b", 59), ("a", 60), ("a", 61)]
    assert [attempt(*each) for each in attempts] == [None, None, "1 s.", None, None, "29 s."]
