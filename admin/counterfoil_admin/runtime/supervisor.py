"""The parent process of `serve --workers`. It hands out connections, restarts workers, and relays their messages.

Uvicorn has a supervisor too, but its workers all accept on one socket, and MCP clients keep their connections open.
Measured with four workers and bursts of 32 connections, its busiest worker got 19 to 30 of them, and its idlest 0 or 1.
Nor does it notice a worker whose event loop is blocked, or let a revocation reach the other workers.

This module imports none of the gateway, so the process stays small.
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
from typing import Literal

from counterfoil.config.loading import LoadedConfig
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.telemetry import logs
from counterfoil.telemetry.metrics import Samples, combined, process_samples
from counterfoil_admin.http.urls import ServerAddress
from counterfoil_admin.runtime.ipc import Channel, Handlers, Handoff

log = logging.getLogger(__name__)

_Stage = Literal["starting", "serving", "ready", "stopping"]
"""A worker is `ready` once each of its sources is up, or known to be down."""

_FIRST_RESTART_DELAY = 0.25
_MAX_RESTART_DELAY = 30
_REPLY_SECONDS = 2
_START_SECONDS = 60
_RELOAD_SECONDS = 60
_STOP_SECONDS = 60  # well past a worker's own limits for draining and flushing
_RESTARTS_METRIC = ("counterfoil_worker_restarts_total",)


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's first message. It is not in the command line, which anyone on the machine can read."""

    home: Home
    loaded: LoadedConfig
    """As last reloaded. A replacement must not read an edited file before the other workers do."""
    address: ServerAddress
    no_auth: bool
    owner_secret: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    is_replacement: bool = False


@dataclass(eq=False)
class _Worker:
    number: int
    process: asyncio.subprocess.Process
    channel: Channel
    handoff: Handoff
    stage: _Stage = "starting"
    in_service: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it may be given connections."""
    seconds_since_ping: int = 0
    """0 while no ping is waiting for its pong."""
    failure: Problem | None = None
    samples: Samples = field(default_factory=Samples)


class Supervisor:
    def __init__(
        self, count: int, settings: WorkerSettings, listener: socket.socket, announce: Callable[[], None]
    ) -> None:
        self._count = count
        self._settings = settings
        self._listener = listener
        self._announce = announce
        self._workers: list[_Worker] = []
        self._connections: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._has_started = False  # every worker has been serving
        self._has_been_ready = False
        self._stopping = asyncio.Event()
        self._startup_failure: Problem | None = None
        # The counters of workers that have ended are kept, so that no total goes backwards.
        self._past_samples = Samples({_RESTARTS_METRIC: 0})

    async def run(self) -> None:
        """Returns once every worker has stopped. Raises the Problem of a worker that could not start."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        accepting = asyncio.create_task(self._accept_connections())
        await asyncio.gather(*(self._keep_running(number) for number in range(1, self._count + 1)))
        accepting.cancel()
        if self._startup_failure:
            raise self._startup_failure

    # Starting and stopping

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            for worker in self._workers:
                worker.channel.close()  # a worker that loses its supervisor stops at once
        else:
            log.info("Stopping once the calls in flight have finished. Signal again to stop now.")
            self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        self._signal_all(signal.SIGTERM)
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._signal_all, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for worker in self._workers:
            with suppress(ProcessLookupError):
                worker.process.send_signal(number)

    async def _keep_running(self, number: int) -> None:
        """Restarts a worker whenever it ends, with a delay that doubles while it keeps failing."""
        delay = _FIRST_RESTART_DELAY
        while not self._stopping.is_set():
            started_at = time.monotonic()
            failure = await self._run_worker(number)
            if self._stopping.is_set():
                return
            if not self._has_started:
                self._startup_failure = failure
                self._stop()
                return
            if time.monotonic() - started_at > _MAX_RESTART_DELAY:
                delay = _FIRST_RESTART_DELAY
            log.error("%s Starting worker %d again in %g s.", failure.message, number, delay)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
            delay = min(delay * 2, _MAX_RESTART_DELAY)
            self._past_samples.counters[_RESTARTS_METRIC] += 1

    async def _run_worker(self, number: int) -> Problem:
        """Runs one process to its end, and returns why it ended."""
        try:
            worker = await _spawn(number)
        except OSError as error:
            return Problem("worker_failed", f"Worker {number} could not be started: {error}.")
        self._workers.append(worker)
        worker.channel.tell("settings", replace(self._settings, is_replacement=self._has_started))
        if self._stopping.is_set():  # the signal came while it was being spawned
            self._signal_all(signal.SIGTERM)

        tasks = [asyncio.create_task(self._hand_connections_to(worker)), asyncio.create_task(self._watch(worker))]
        await worker.channel.listen(self._handlers(worker))
        status = await worker.process.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

        worker.handoff.close()
        self._workers.remove(worker)
        self._past_samples = combined([self._past_samples, Samples(worker.samples.counters)])
        if worker.failure:
            return worker.failure
        if status < 0:
            return Problem("worker_failed", f"Worker {number} was killed by signal {-status}.")
        return Problem("worker_failed", f"Worker {number} exited with status {status}.")

    async def _watch(self, worker: _Worker) -> None:
        """Kills a worker that hangs. It counts its own sleeps: by the clock, a suspended machine would seem hung."""
        start_timeout = _START_SECONDS if self._has_started else None  # the first start may include a long migration
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.in_service.wait(), start_timeout)
        while worker.seconds_since_ping < self._settings.loaded.config.server.worker_timeout_seconds:
            if not worker.seconds_since_ping:
                worker.channel.tell("ping")
            worker.seconds_since_ping += 1
            await asyncio.sleep(1)
        worker.failure = Problem(
            "worker_failed",
            f"Worker {worker.number} did not answer for {worker.seconds_since_ping} s "
            "([server] worker_timeout_seconds), and was killed.",
        )
        with suppress(ProcessLookupError):
            worker.process.kill()

    # Connections

    async def _accept_connections(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the client has gone, or descriptors have run out
                await asyncio.sleep(0.01)
                continue
            self._connections.put_nowait(connection)
            while self._connections.qsize() > self._count:  # noqa: ASYNC110 (the rest wait in the kernel's backlog)
                await asyncio.sleep(0.001)

    async def _hand_connections_to(self, worker: _Worker) -> None:
        """Every worker waits on the one queue, so idle ones get connections in rotation and a busy one gets fewer."""
        await worker.in_service.wait()
        while self._takes_connections(worker):
            connection = await self._connections.get()
            is_taken = False
            try:
                if self._takes_connections(worker):
                    is_taken = await worker.handoff.offer(connection)
            except OSError:
                return
            finally:
                if is_taken:
                    connection.close()  # the worker has its own descriptor
                else:
                    self._connections.put_nowait(connection)
            # A worker that missed a connection gets no other until it answers a ping.
            while not is_taken and worker.seconds_since_ping:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    def _takes_connections(self, worker: _Worker) -> bool:
        """When the whole server is stopping, its workers still take connections, to tell clients so."""
        return worker.stage != "stopping" or self._stopping.is_set()

    # Messages from workers

    def _handlers(self, worker: _Worker) -> Handlers:
        async def failed(code: str, message: str) -> None:
            worker.failure = Problem(code, message)

        async def final_metrics(samples: Samples) -> None:
            worker.samples = samples

        async def pong() -> None:
            worker.seconds_since_ping = 0

        return {
            "failed": failed,
            "final_metrics": final_metrics,
            "pong": pong,
            "stage": lambda stage: self._set_stage(worker, stage),
            "metrics": self._collect_metrics,
            "broadcast": lambda topic: self._broadcast(worker, topic),
            "reloaded": self._keep_config,
            "reload_others": lambda: self._reload_others(worker),
        }

    async def _set_stage(self, worker: _Worker, stage: _Stage) -> None:
        worker.stage = stage
        if stage == "ready" or not self._has_started:  # a replacement takes no connection until it is ready
            worker.in_service.set()

        stages = [each.stage for each in self._workers]
        if not self._has_started and stages.count("serving") + stages.count("ready") == self._count:
            self._has_started = True
            self._announce()
        if stages.count("ready") == self._count:
            self._has_been_ready = True
        if self._has_been_ready:
            for each in self._workers:
                each.channel.tell("all_ready")

    async def _collect_metrics(self) -> Samples:
        async def update(worker: _Worker) -> None:
            with suppress(OSError):  # it is stuck or has gone, so its last samples stand
                worker.samples = await asyncio.wait_for(worker.channel.ask("metrics"), _REPLY_SECONDS)

        await asyncio.gather(*(update(worker) for worker in self._workers if worker.in_service.is_set()))
        current = [worker.samples for worker in self._workers]
        return combined([self._past_samples, process_samples(), *current])

    async def _broadcast(self, sender: _Worker, topic: str) -> None:
        """A stuck worker is not waited for long. It catches up from the database later, as another node would."""
        others = [worker for worker in self._workers if worker is not sender and worker.in_service.is_set()]
        replies = [asyncio.wait_for(worker.channel.ask(topic), _REPLY_SECONDS) for worker in others]
        await asyncio.gather(*replies, return_exceptions=True)

    async def _keep_config(self, loaded: LoadedConfig) -> None:
        self._settings = replace(self._settings, loaded=loaded)
        logs.hide(loaded.secrets)

    async def _reload_others(self, sender: _Worker) -> None:
        others = [worker for worker in self._workers if worker is not sender and worker.stage != "stopping"]
        for failure in await asyncio.gather(*map(_reload, others)):
            if failure:
                raise Problem("conflict", f"Worker {sender.number} has the new config, but {failure} Reload again.")


async def _reload(worker: _Worker) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        await asyncio.wait_for(worker.channel.ask("reload"), _RELOAD_SECONDS)
    except Problem as problem:
        return f"worker {worker.number} refused it: {problem.message}"
    except TimeoutError:
        return f"worker {worker.number} has not answered in {_RELOAD_SECONDS} s."
    except ConnectionError:
        pass  # its replacement starts with the new config
    return None


async def _spawn(number: int) -> _Worker:
    channel_end, worker_channel_end = socket.socketpair()
    handoff_end, worker_handoff_end = socket.socketpair()
    with channel_end, worker_channel_end, handoff_end, worker_handoff_end:
        inherited = [worker_channel_end.fileno(), worker_handoff_end.fileno()]
        command = [sys.executable, "-P", "-m", "counterfoil_admin.runtime.worker"]
        arguments = [str(number), *map(str, inherited), logs.current_format()]
        process = await asyncio.create_subprocess_exec(*command, *arguments, pass_fds=inherited, stderr=logs.outlet())
        channel = await Channel.connect(channel_end.dup())
        return _Worker(number, process, channel, Handoff(handoff_end.dup(), worker_handoff_end.dup()))
