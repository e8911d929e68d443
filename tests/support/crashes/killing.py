"""Chooses each victim, and a moment when it has work in flight."""

import random
import time
from collections import Counter, defaultdict

from tests.support.crashes.chatting import ChatLoad
from tests.support.load import PATIENCE_SECONDS, Load

SHARES = {"node": 15, "database": 10, "command source": 35, "url source": 40}
"""A node takes several times as long to start as the others do."""


class Trial:
    def __init__(self, deployment, seed=1):
        self.deployment, self.chance = deployment, random.Random(seed)
        self.load = Load(*deployment.nodes, tools=deployment.tools, logs=deployment.logs, pause=4)
        self.chat = ChatLoad(self.load, deployment.model)
        self.victims = defaultdict(list)
        for victim in deployment.victims():
            self.victims[victim.kind].append(victim)
        self.kills = []
        """For each: the kind of its victim, and the requests that this was serving."""

    def draw(self, count):
        kinds = list(self.victims)
        return self.chance.choices(kinds, [SHARES[kind] for kind in kinds], k=count)

    def run(self, kinds, callers=6, chats=4, report=lambda number: None):
        """Kills one victim of each kind in turn, and brings it back."""
        victims = [self.chance.choice(self.victims[kind]) for kind in kinds]
        with self.load.running(callers, [self.chat.caller(number) for number in range(chats)]):
            for number, victim in enumerate(victims, 1):
                with self.load.rushing():
                    self.kills.append((victim.kind, self._wait_for_work(victim)))
                    victim.kill()
                victim.revive()
                report(number)
            self.load.goes_on()

    def _wait_for_work(self, victim):
        """The waits are left to chance, so that kills fall on every step of a call.

        A call spends little of its time at the source, so most kills of a source wait until its log grows.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        follows_effect = victim.log and self.chance.random() < 0.7
        time.sleep(self.chance.uniform(0.01, 0.1))
        size = victim.log and victim.log.stat().st_size
        while time.monotonic() < deadline:
            requests = [request for request in self.load.in_flight() if victim.serves(request)]
            if requests and not (follows_effect and victim.log.stat().st_size == size):
                return requests
            time.sleep(random.uniform(0, 0.004 if follows_effect else 0.03))
        raise AssertionError(f"No work came to the {victim.kind}.")

    def judge(self, patience=PATIENCE_SECONDS):
        """Fails on any broken promise. Returns counts.

        A node that loses the database while it takes a notice leaves it alone for a minute, so `patience` is longer.
        """
        told = {("outcome_unknown", call) for call in self.load.told_unknown()}

        def judge_notices(*_):
            return self.deployment.receiver.judge(self.load.nodes[0], told, patience)

        return self.load.judge(self.chat.judge, judge_notices, patience=patience)

    def tally(self):
        """For each kind: its kills, the requests in flight then, and the kills after which one of those went wrong."""
        tally = defaultdict(Counter)
        for kind, requests in self.kills:
            is_felt = not all(request.went_well for request in requests)
            tally[kind].update(kills=1, requests=len(requests), felt=int(is_felt))
        return tally
