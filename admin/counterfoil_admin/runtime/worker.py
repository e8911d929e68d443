"""One worker of `serve --workers`. The supervisor runs this module with a number, two sockets and the log's format."""

import asyncio
import signal
import socket
import sys
from typing import TYPE_CHECKING

import uvloop

from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil_admin import gc_tuning, peers
from counterfoil_admin.runtime.ipc import Channel, Handlers, accept_handoff

if TYPE_CHECKING:
    from counterfoil.node import Node
    from counterfoil_admin.runtime.server import Server
    from counterfoil_admin.runtime.supervisor import WorkerSettings


def main(number: str, channel_descriptor: str, handoff_descriptor: str, log_format: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C during the imports needs no traceback
    logs.configure(log_format, int(number))
    channel_end = _as_socket(int(channel_descriptor))
    handoff_end = _as_socket(int(handoff_descriptor))
    sys.exit(uvloop.run(_run(channel_end, handoff_end)))


def _as_socket(descriptor: int) -> socket.socket:
    wrapped = socket.socket(fileno=descriptor)
    wrapped.set_inheritable(False)  # a source's child process must not hold it
    wrapped.setblocking(False)
    return wrapped


async def _run(channel_end: socket.socket, handoff_end: socket.socket) -> int:
    """Returns the exit status. A failure goes to the supervisor, which reports it once for all workers."""
    supervisor = await Channel.connect(channel_end)
    peers.supervisor = supervisor
    peers.others_starting = True
    try:
        first_message = await supervisor.receive()
        if first_message:
            [settings] = first_message.arguments
            await _serve(settings, supervisor, handoff_end)
        return 0
    except Problem as problem:
        supervisor.tell("failed", problem.code, str(problem))
        return 1
    except OSError as error:
        supervisor.tell("failed", "worker_failed", f"{error}.")
        return 1
    finally:
        await supervisor.flush_and_close()


async def _serve(settings: "WorkerSettings", supervisor: Channel, handoff_end: socket.socket) -> None:
    gc_tuning.pause()
    from counterfoil_admin.deferred_models import deferring_models

    with deferring_models():
        from counterfoil_admin.runtime.server import Stop, open_node, run

    gc_tuning.resume()

    node = open_node(
        settings.home, settings.loaded, settings.address, settings.owner_secret, is_replacement=settings.is_replacement
    )
    node.on_reload = lambda loaded: supervisor.tell("reloaded", loaded)
    loop = asyncio.get_running_loop()
    stop = Stop()
    tasks: list[asyncio.Task[None]] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        # A second signal does not hurry a worker: one Ctrl-C reaches it from the terminal and from the supervisor.
        loop.add_signal_handler(number, stop.soon.set)

    async def listen_to_supervisor() -> None:
        await supervisor.listen(_handlers(node, supervisor))
        # The supervisor has died, or has closed the channel to make us stop at once.
        stop.soon.set()
        stop.now.set()

    async def report_ready() -> None:
        supervisor.tell("stage", "serving")
        await node.sources.wait_for_tools()
        if not stop.soon.is_set():
            supervisor.tell("stage", "ready")

    async def report_stopping() -> None:
        await stop.soon.wait()
        supervisor.tell("stage", "stopping")

    def on_started(server: "Server") -> None:
        loop.add_reader(handoff_end, _take_connection, handoff_end, server)
        for job in (listen_to_supervisor, report_ready, report_stopping):
            tasks.append(asyncio.create_task(job()))

    await run(node, settings.address, None, settings.no_auth, stop, on_started)
    supervisor.tell("final_metrics", node.live_samples())


def _handlers(node: "Node", supervisor: Channel) -> Handlers:
    """What the supervisor can ask of a worker."""
    from counterfoil.telemetry.metrics import Samples

    async def metrics() -> Samples:
        return node.live_samples()

    async def refresh() -> None:
        node.tokens.forget()
        await node.refresh()

    async def ping() -> None:
        supervisor.tell("pong")

    async def all_ready() -> None:
        peers.others_starting = False

    return {
        "metrics": metrics,
        "refresh": refresh,
        "ping": ping,
        "all_ready": all_ready,
        "flush_writes": node.database.catch_up,
        "reload": node.reload,
    }


def _take_connection(handoff_end: socket.socket, server: "Server") -> None:
    descriptors = accept_handoff(handoff_end, is_accepting=not server.should_exit)
    if descriptors is None:
        asyncio.get_running_loop().remove_reader(handoff_end)
        handoff_end.close()
        return
    for descriptor in descriptors:
        server.adopt(_as_socket(descriptor))


if __name__ == "__main__":
    main(*sys.argv[1:])
