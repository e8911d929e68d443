"""The parent of `serve --workers`: it deals connections to the workers, keeps them running, and speaks to all for one.

It imports none of the gateway, and so stays small.
"""

import asyncio
import logging
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from counterfoil.config.loading import LoadedConfig
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.telemetry import logs
from counterfoil.telemetry.samples import Samples, combined, process_samples
from counterfoil_admin.hatch import Hatch
from counterfoil_admin.link import Handlers, Link
from counterfoil_admin.site import Site

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_ANSWER_SECONDS = 2
_START_SECONDS = _RELOAD_SECONDS = 60
_STOP_SECONDS = 60  # well past a worker's own limits for draining and flushing


@dataclass(frozen=True)
class Orders:
    """Sent over the link, since anyone on the machine can read a command line."""

    home: Home
    loaded: LoadedConfig
    """As last reloaded, so that a replacement does not run ahead of the others on a file that has been edited."""
    site: Site
    no_auth: bool
    owner_secret: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    is_replacement: bool = False


@dataclass(eq=False)
class _Worker:
    number: int
    process: asyncio.subprocess.Process
    link: Link
    hatch: Hatch
    stage: str = "starting"
    """Then `serving`; `ready` once its sources are up or known to be down; `stopping`."""
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    silent_ticks: int = 0
    fault: Problem | None = None
    samples: Samples = field(default_factory=Samples)


class Parent:
    def __init__(self, count: int, orders: Orders, listener: socket.socket, announce: Callable[[], None]) -> None:
        self._count, self._orders, self._listener, self._announce = count, orders, listener, announce
        self._workers: list[_Worker] = []
        self._connections: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._announced = self._was_ready = False
        self._stopping = asyncio.Event()
        self._fault: Problem | None = None
        self._past = Samples({("counterfoil_worker_restarts_total",): 0})
        """The counts of workers that have ended, so that no sum goes backwards."""

    async def run(self) -> None:
        """Raises the Problem of a worker that could not start."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        accepting = asyncio.create_task(self._accept())
        await asyncio.gather(*(self._keep(number + 1) for number in range(self._count)))
        accepting.cancel()
        if self._fault:
            raise self._fault

    def _on_signal(self) -> None:
        if not self._stopping.is_set():
            log.info("Stopping once the calls in flight have finished. Signal again to stop now.")
            return self._stop()
        for worker in self._workers:
            worker.link.close()  # as if we had been killed
        return None

    def _stop(self) -> None:
        self._stopping.set()
        self._signal_all(signal.SIGTERM)
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._signal_all, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for worker in self._workers:
            with suppress(ProcessLookupError):
                worker.process.send_signal(number)

    async def _keep(self, number: int) -> None:
        delay = _FIRST_DELAY
        while not self._stopping.is_set():
            began = time.monotonic()
            fault = await self._run_worker(number)
            if self._stopping.is_set():
                break
            if not self._announced:
                self._fault = fault
                self._stop()
                break
            delay = _FIRST_DELAY if time.monotonic() - began > _LONGEST_DELAY else delay
            log.error("%s Starting worker %d again in %g s.", fault.message, number, delay)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
            delay = min(delay * 2, _LONGEST_DELAY)
            self._past.counters["counterfoil_worker_restarts_total",] += 1

    async def _run_worker(self, number: int) -> Problem:
        """From its start to its end. Returns why it ended."""
        try:
            worker = await _spawn(number)
        except OSError as error:
            return Problem("worker_failed", f"Worker {number} could not be started: {error}.")
        self._workers.append(worker)
        worker.link.tell("orders", replace(self._orders, is_replacement=self._announced))
        if self._stopping.is_set():
            self._signal_all(signal.SIGTERM)

        async def fail(code: str, message: str) -> None:
            worker.fault = Problem(code, message)

        async def keep_samples(samples: Samples) -> None:
            worker.samples = samples

        async def note_alive() -> None:
            worker.silent_ticks = 0

        chores = asyncio.create_task(self._deal(worker)), asyncio.create_task(self._watch(worker))
        handlers: Handlers = {
            "stage": lambda stage: self._advance(worker, stage),
            "failed": fail,
            "pong": note_alive,
            "last_samples": keep_samples,
            "sample": self._sample,
            "others": lambda topic: self._ask_others(worker, topic),
            "reloaded": self._keep_config,
            "reload_others": lambda: self._reload_others(worker),
        }
        await worker.link.listen(handlers)
        status = await worker.process.wait()
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        worker.hatch.close()
        self._workers.remove(worker)
        self._past = combined([self._past, Samples(worker.samples.counters)])
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return worker.fault or Problem("worker_failed", f"Worker {number} {ending}.")

    async def _watch(self, worker: _Worker) -> None:
        """Kills one that hangs. Ticks are counted, or a machine that had slept would lose every worker on waking."""
        with suppress(TimeoutError):  # the first start may be a long migration, but a replacement's is not
            await asyncio.wait_for(worker.admitted.wait(), _START_SECONDS if self._announced else None)
        while worker.silent_ticks < self._orders.loaded.config.server.worker_timeout_seconds:
            if not worker.silent_ticks:
                worker.link.tell("ping")
            worker.silent_ticks += 1
            await asyncio.sleep(1)
        why = f"did not answer for {worker.silent_ticks} s ([server] worker_timeout_seconds), and was killed"
        worker.fault = Problem("worker_failed", f"Worker {worker.number} {why}.")
        with suppress(ProcessLookupError):
            worker.process.kill()

    async def _advance(self, worker: _Worker, stage: str) -> None:
        worker.stage = stage
        stages = [each.stage for each in self._workers]
        if stage == "ready" or not self._announced:  # a replacement takes no connection until it is ready
            worker.admitted.set()
        if not self._announced and stages.count("serving") + stages.count("ready") == self._count:
            self._announced = True
            self._announce()
        self._was_ready |= stages.count("ready") == self._count
        for each in self._workers if self._was_ready else ():
            each.link.tell("all_ready")

    async def _accept(self) -> None:
        """Workers that all accepted on the one socket would share long-lived connections very unevenly."""
        self._listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the client has gone, or descriptors have run out
                await asyncio.sleep(0.01)
                continue
            self._connections.put_nowait(connection)
            while self._connections.qsize() > self._count:  # noqa: ASYNC110 (the rest wait in the system's backlog)
                await asyncio.sleep(0.001)

    async def _deal(self, worker: _Worker) -> None:
        """Idle workers take turns. A busy one gets no second connection until it has taken the first."""
        await worker.admitted.wait()
        while worker.stage != "stopping" or self._stopping.is_set():
            connection, is_taken = await self._connections.get(), False
            try:
                if worker.stage != "stopping" or self._stopping.is_set():
                    is_taken = await worker.hatch.pass_on(connection)
            except OSError:
                return
            finally:
                connection.close() if is_taken else self._connections.put_nowait(connection)
            while not is_taken and worker.silent_ticks:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def _sample(self) -> Samples:
        async def refresh(worker: _Worker) -> None:
            with suppress(OSError):  # it is stuck or has gone, and its last samples stand
                worker.samples = await asyncio.wait_for(worker.link.ask("sample"), _ANSWER_SECONDS)

        await asyncio.gather(*(refresh(worker) for worker in self._workers if worker.admitted.is_set()))
        return combined([self._past, process_samples(), *(worker.samples for worker in self._workers)])

    async def _ask_others(self, first: _Worker, topic: str) -> None:
        """One that is stuck is not waited for long. It finds out by itself, as another node would."""
        others = [worker for worker in self._workers if worker is not first and worker.admitted.is_set()]
        asked = (asyncio.wait_for(worker.link.ask(topic), _ANSWER_SECONDS) for worker in others)
        await asyncio.gather(*asked, return_exceptions=True)

    async def _keep_config(self, loaded: LoadedConfig) -> None:
        self._orders = replace(self._orders, loaded=loaded)
        logs.hide(loaded.secrets)

    async def _reload_others(self, first: _Worker) -> None:
        async def reload(worker: _Worker) -> str | None:
            try:
                await asyncio.wait_for(worker.link.ask("reload"), _RELOAD_SECONDS)
            except Problem as problem:
                return f"worker {worker.number} refused it: {problem.message}"
            except TimeoutError:
                return f"worker {worker.number} has not answered in {_RELOAD_SECONDS} s."
            except ConnectionError:
                pass  # its replacement starts with the new config
            return None

        others = [worker for worker in self._workers if worker is not first and worker.stage != "stopping"]
        if fault := next(filter(None, await asyncio.gather(*map(reload, others))), None):
            raise Problem("conflict", f"Worker {first.number} has the new config, but {fault} Reload again.")


async def _spawn(number: int) -> _Worker:
    (link, its_link), (hatch, its_hatch) = socket.socketpair(), socket.socketpair()
    with link, its_link, hatch, its_hatch:
        ends = its_link.fileno(), its_hatch.fileno()
        arguments = "-P", "-m", "counterfoil_admin.worker", *map(str, (number, *ends)), logs.current_format()
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, pass_fds=ends, stderr=logs.outlet())
        return _Worker(number, process, await Link.over(link.dup()), Hatch(hatch.dup(), its_hatch.dup()))
