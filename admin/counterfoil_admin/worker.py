"""One worker of `serve --workers`. Its parent runs this with its number, two sockets and the log's format."""

import asyncio
import signal
import socket
import sys
from typing import TYPE_CHECKING

import uvloop

from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil_admin import crew, garbage, hatch
from counterfoil_admin.link import Handlers, Link

if TYPE_CHECKING:
    from counterfoil_admin.serving import Server
    from counterfoil_admin.workers import Orders


def main(number: str, link: str, hatch_end: str, log_format: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C during the imports needs no traceback
    logs.configure(log_format, int(number))
    sys.exit(uvloop.run(_run(_adopt(int(link)), _adopt(int(hatch_end)))))


def _adopt(descriptor: int) -> socket.socket:
    adopted = socket.socket(fileno=descriptor)
    adopted.set_inheritable(False)  # no source may hold it
    adopted.setblocking(False)
    return adopted


async def _run(link: socket.socket, hatch_end: socket.socket) -> int:
    crew.parent = parent = await Link.over(link)
    crew.others_starting = True
    try:
        if message := await parent.receive():
            await _work(message[2][0], parent, hatch_end)
    except Problem as problem:
        parent.tell("failed", problem.code, str(problem))  # the parent reports it, once for all
    except OSError as error:
        parent.tell("failed", "worker_failed", f"{error}.")
    else:
        return 0
    finally:
        await parent.flush_and_close()
    return 1


async def _work(orders: "Orders", parent: Link, hatch_end: socket.socket) -> None:
    garbage.pause()
    from counterfoil.telemetry.metrics import node_samples
    from counterfoil.telemetry.samples import Samples
    from counterfoil_admin import serving

    garbage.resume()
    node = serving.open_node(
        orders.home, orders.loaded, orders.site, orders.owner_secret, is_replacement=orders.is_replacement
    )
    node.on_reload = lambda loaded: parent.tell("reloaded", loaded)
    stop, tasks = serving.Stop(), set[asyncio.Task[object]]()
    for number in (signal.SIGINT, signal.SIGTERM):
        # However many come: one Ctrl-C reaches us from the terminal, and again from the parent.
        asyncio.get_running_loop().add_signal_handler(number, stop.soon.set)

    async def sample() -> Samples:
        return node_samples(node)

    async def refresh() -> None:
        node.tokens.forget()
        await node.refresh()

    async def ping() -> None:
        parent.tell("pong")

    async def all_ready() -> None:
        crew.others_starting = False

    async def obey() -> None:
        own: Handlers = {"refresh": refresh, "catch_up": node.database.catch_up, "reload": node.reload}
        await parent.listen({"sample": sample, "all_ready": all_ready, "ping": ping, **own})
        stop.soon.set()
        stop.now.set()

    async def report_ready() -> None:
        parent.tell("stage", "serving")
        await node.sources.settle()
        if not stop.soon.is_set():
            parent.tell("stage", "ready")

    async def report_stopping() -> None:
        await stop.soon.wait()
        parent.tell("stage", "stopping")

    def started(server: "Server") -> None:
        asyncio.get_running_loop().add_reader(hatch_end, _take_connection, hatch_end, server)
        tasks.update(asyncio.create_task(chore()) for chore in (obey, report_ready, report_stopping))

    await serving.run(node, orders.site, None, orders.no_auth, stop, started)
    parent.tell("last_samples", node_samples(node))


def _take_connection(end: socket.socket, server: "Server") -> None:
    if (descriptors := hatch.take(end, is_wanted=not server.should_exit)) is None:
        asyncio.get_running_loop().remove_reader(end)
        end.close()
    for descriptor in descriptors or ():
        server.take(_adopt(descriptor))


if __name__ == "__main__":
    main(*sys.argv[1:])
