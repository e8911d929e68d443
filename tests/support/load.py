"""Callers that keep a gateway busy and retry as real ones do, and the judge of what came of it."""

import json
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from uuid import uuid4

import httpx2

from counterfoil import verify_receipt

from tests.support.gateway import code_of, eventually, id_of, is_replay, key, receipt_of

NOT_SENT = {"storage_unavailable", "source_unavailable", "call_in_progress"}
LINGERS = [0, 0, 0.005, 0.03]
"""How many seconds a source takes between its effect and its answer."""
_MOST_ACTIONS = 50_000  # for each caller
PATIENCE_SECONDS = 90


@dataclass(eq=False)
class Request:
    node: object
    tools: list
    went_well: bool = False


class Load:
    """Every action has a number of its own, `n`, so a second line for one in the source's log is a second effect."""

    def __init__(self, *nodes, tools=("act",), logs=None, pause=0):
        """`logs` are the sources' own. Each caller rests for about `pause` seconds after an action."""
        self.nodes, self.name = nodes, f"N{uuid4().hex[:8]}"
        self.tools, self.logs = tools, logs or [node.source_folder / "bare.log" for node in nodes]
        self.answers = defaultdict(list)
        """For each action, every result that its caller got."""
        self.broken = 0
        """How many requests got no result."""
        self._numbers = count()
        self._done = Counter()
        self._pause = pause
        self._in_flight = set()
        self._stopping, self._rushing = threading.Event(), threading.Event()

    def action(self, **arguments):
        return {"n": f"{self.name}-{next(self._numbers):07}", **arguments}

    @contextmanager
    def sending(self, node, tools):
        self._in_flight.add(request := Request(node, tools))
        try:
            yield request
        finally:
            self._in_flight.remove(request)

    def in_flight(self):
        """Raises what a caller has failed with."""
        for caller in self._callers:
            if caller.done():
                caller.result()
        return self._in_flight.copy()

    def send(self, arguments, *, tool="act", keyed=True, node=None, token=None):
        """Once. None if the connection broke, or the token could not be checked."""
        node = node or self.nodes[0]
        with self.sending(node, [tool]) as request:
            result = self._send(node, tool, arguments, token, key(arguments["n"]) if keyed else None)
            request.went_well = bool(result) and code_of(result) in (None, "duplicate_call")
        return result

    def _send(self, node, tool, arguments, token, meta):
        try:
            response = node.rpc("tools/call", {"name": tool, "arguments": arguments}, token, meta)
        except httpx2.TransportError:
            response = None
        if response is None or response.status_code == 503:
            self.broken += 1
            return None
        assert response.status_code == 200, response.text
        text = response.text
        result = json.loads(text if text.startswith("{") else text.rpartition("\ndata: ")[2])["result"]
        self.answers[arguments["n"]].append(result)
        return result

    def insist(self, arguments, **how):
        """Until it has an outcome, on any node."""
        for _ in self.tries():
            result = self.send(arguments, node=random.choice(self.nodes), **how)
            if result and code_of(result) not in NOT_SENT:  # `duplicate_call` is an outcome: it was done before
                return result
        raise AssertionError(f"{arguments} never got an outcome: {result}")

    def tries(self):
        """Yields before each try. The wait between them doubles, as an SDK's does."""
        deadline, seconds = time.monotonic() + PATIENCE_SECONDS, 0.1
        while time.monotonic() < deadline:
            yield
            time.sleep(0.1)
            self._rushing.wait(min(seconds - 0.1, self._pause))
            seconds *= 2

    @contextmanager
    def running(self, callers=6, others=()):
        """Every other caller sends no key. Each is a client of its own, with one action at a time, as an agent is.

        `others` are more callers: functions that do one piece of work, and say whether it succeeded.
        """
        works = [*map(self._caller, range(callers)), *others]
        self._stopping.clear()
        self._rushing.clear()
        with ThreadPoolExecutor(len(works)) as pool:
            self._callers = [pool.submit(self._repeat, *each) for each in enumerate(works)]
            try:
                self.goes_on()
                yield self
            finally:
                self._stopping.set()
                self._rushing.set()  # to wake those that rest
        for caller in self._callers:
            caller.result()

    @contextmanager
    def rushing(self):
        """The callers do not rest."""
        self._rushing.set()
        try:
            yield
        finally:
            self._rushing.clear()

    @contextmanager
    def holding(self, node):
        """Keeps an action at the source. Yields its result to be, and what lets the source answer."""
        arguments = self.action()
        arguments["wait_for"] = arguments["n"]
        release = (node.folder / arguments["n"]).touch
        with ThreadPoolExecutor(1) as pool:
            try:
                result = pool.submit(self.send, arguments, node=node)
                eventually(lambda: arguments in node.sent("act") or result.done())
                assert not result.done(), f"It was not held: {result.result()}\n{node.log[-3000:]}"
                yield result, release
            finally:
                release()

    def goes_on(self):
        """Waits until every caller has had two more successes."""
        before = self._done.copy()

        def has_gone_on(number, caller):
            return caller.result() if caller.done() else self._done[number] >= before[number] + 2

        with self.rushing():
            eventually(lambda: all(has_gone_on(*each) for each in enumerate(self._callers)), PATIENCE_SECONDS)

    def codes(self):
        return Counter(code_of(result) for results in list(self.answers.values()) for result in results)

    def told_unknown(self):
        """The calls that were answered with a receipt for an unknown outcome."""
        results = (result for results in self.answers.values() for result in results)
        return {id_of(result) for result in results if code_of(result) == "outcome_unknown" and receipt_of(result)}

    def _repeat(self, number, work):
        for _ in range(_MOST_ACTIONS):
            if self._stopping.is_set():
                return
            self._done[number] += work()
            self._rushing.wait(self._pause * random.uniform(0.5, 1.5))

    def _caller(self, number):
        """Returns a function that sees one action through, and says whether it succeeded."""
        chance, token = random.Random(number), self.nodes[0].new_token("mcp", f"{self.name}-{number}")

        def act():
            arguments = self.action(linger=chance.choice(LINGERS))
            how = {"tool": chance.choice(self.tools), "keyed": bool(number % 2), "token": token}
            succeeded = not self.insist(arguments, **how)["isError"]
            if succeeded and chance.random() < 0.2:  # as if a proxy had lost that answer
                self.send(arguments, node=chance.choice(self.nodes), **how)
            return succeeded

        return act

    def judge(self, *other_judges, patience=15):
        """Fails on a second effect, a lost receipt, a false answer or a call left running. Returns counts.

        Each of `other_judges` gets the effects and the stored calls, and returns counts.
        """
        gateway = self.nodes[0]
        with suppress(AssertionError):
            eventually(lambda: not gateway.get("/traces", status="running")["items"], patience)
        running = gateway.sql("SELECT id FROM calls WHERE status = 'running'")
        assert not running, f"A call is left running: {running}"

        effects = self._judge_effects()
        stored, dispatched = self._judge_calls(effects)
        counts = Counter(effects=len(effects)) + Counter(status for status, _ in stored.values())
        counts += self._judge_answers(effects, stored, dispatched)
        for judge in other_judges:
            counts += judge(effects, stored)
        audit = gateway.cli("audit", "verify")
        assert audit.returncode == 0, f"The ledger does not verify: {audit.stdout}{audit.stderr}"
        return counts

    def _judge_effects(self):
        lines = (line for log in self.logs if log.exists() for line in log.read_text().splitlines())
        sent = (json.loads(line)["arguments"].get("n", "") for line in lines)
        effects = Counter(n for n in sent if n.startswith(self.name))
        assert not (twice := [n for n in effects if effects[n] > 1]), f"A second effect: {twice}"
        return effects

    def _judge_calls(self, effects):
        query = "SELECT id, status, receipt, arguments FROM calls JOIN bodies ON call = id WHERE arguments LIKE ?"
        stored, dispatched = {}, {}
        for call, status, receipt, arguments in self.nodes[0].sql(query, f"%{self.name}%"):
            stored[call], n = (status, receipt), json.loads(arguments)["n"]
            assert status != "succeeded" or effects[n], f"A false success is stored: {call}"
            assert status != "failed" or not effects[n], f"A false failure is stored: {call}"
            if status != "refused":
                assert dispatched.setdefault(n, call) == call, f"Two calls were dispatched for {n}"
        assert not (untraced := set(effects) - set(dispatched)), f"An effect has no call: {untraced}"
        return stored, dispatched

    def _judge_answers(self, effects, stored, dispatched):
        jwks, delivered, replays, duplicates = self.nodes[0].jwks, set(), 0, 0
        for n, results in self.answers.items():
            for result in results:
                call, receipt = id_of(result), receipt_of(result)
                assert result["isError"] or (receipt and effects[n]), f"A false success: {call}"
                if receipt:
                    outcome = verify_receipt(receipt, jwks, any_outcome=True)["outcome"]
                    assert stored.get(call) == (outcome, receipt), f"A delivered receipt is lost: {call}"
                    assert result["isError"] == (outcome != "succeeded"), f"An answer belies its receipt: {call}"
                    delivered.add(call)
                    replays += is_replay(result)
                elif code_of(result) == "duplicate_call":
                    assert result["_meta"]["counterfoil/earlier"]["call"] == dispatched[n], f"A false duplicate: {call}"
                    assert effects[n], f"A false success: {call}"
                    duplicates += 1
                elif code_of(result) in NOT_SENT:
                    assert dispatched.get(n) != call, f"A call that was answered as refused is not: {call}"
        return Counter(receipts=len(delivered), replays=replays, duplicates=duplicates, broken=self.broken)
