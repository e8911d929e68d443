"""A receiver that keeps notices on their way for long enough to be hit by a kill, and the judge of its log."""

import json
import random
import time
from collections import Counter
from contextlib import suppress

from standardwebhooks import Webhook

from tests.support.gateway import eventually
from tests.support.notices import PATH, SECRET, Receiver


class SlowReceiver(Receiver):
    """It refuses one notice in ten, the first time that it comes. It logs only those that it takes."""

    def __init__(self, log):
        super().__init__()
        self.log, self._refused, self._chance = log, set(), random.Random(0)
        log.touch()
        self.fixed[PATH] = self._take

    def handle_error(self, *_):
        """A killed node leaves half a request."""

    def _take(self, request):
        notice, notice_id = Webhook(SECRET).verify(request.body, dict(request.headers)), request.headers["webhook-id"]
        time.sleep(0.2)
        if notice_id not in self._refused and self._chance.random() < 0.1:
            self._refused.add(notice_id)
            return 503, {}
        about = notice["data"].get("call_id") or notice["data"]["run"]
        with self.log.open("a") as log:
            log.write(json.dumps({"id": notice_id, "event": notice["type"], "about": about}) + "\n")
        return 200, {}

    def judge(self, gateway, told, patience):
        """Fails on a lost or a false notice. `told` has the events that callers saw, as (event, id). Returns counts."""
        unknown = gateway.sql("SELECT id FROM calls WHERE action AND status = 'unknown'")
        withheld = gateway.sql("SELECT id FROM runs WHERE has_withheld")
        due = told | {("outcome_unknown", call) for (call,) in unknown} | {("answer_withheld", r) for (r,) in withheld}
        arrived, ids = set(), Counter()

        with self.log.open() as log:

            def have_all_arrived():
                for notice in map(json.loads, log.readlines()):
                    arrived.add((notice["event"], notice["about"]))
                    ids[notice["id"]] += 1
                return due <= arrived

            with suppress(AssertionError):
                eventually(have_all_arrived, patience)
        assert not due - arrived, f"A notice is lost: {due - arrived}"
        assert not arrived - due, f"A false notice: {arrived - due}"
        return Counter({"notices": len(ids), "notices repeated": ids.total() - len(ids)})
