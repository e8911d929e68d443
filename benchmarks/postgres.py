"""Measures what a call costs PostgreSQL itself, on a server of its own. Usage: python -m benchmarks.postgres"""

from contextlib import closing, suppress
from functools import partial

import psycopg
import uvloop
from benchmarks import gateways
from benchmarks.load import cpu_seconds, settle, visit
from benchmarks.peers import TOOLS, Target

from tests.support.postgres import Postgres

CALLS = {32: 4000, 1: 500}  # By the number of callers.
WARM_UP = 200
SIZES = "SELECT pg_current_wal_lsn() - '0/0', pg_database_size(current_database())"


def readings(target: Target, server: Postgres, connection: psycopg.Connection) -> list[float]:
    """The gateway's CPU and the server's, in ms, and the sizes of the write-ahead log and the database, in KB."""
    server_seconds = 0.0
    for pid in server.pids():
        with suppress(OSError):  # An autovacuum worker may just have ended.
            server_seconds += cpu_seconds(pid)
    log_bytes, database_bytes = connection.execute(SIZES).fetchone()
    return [cpu_seconds(target.pid) * 1000, server_seconds * 1000, float(log_bytes) / 1000, database_bytes / 1000]


async def measure(target: Target, server: Postgres, connection: psycopg.Connection) -> None:
    print("callers call     gateway ms  PostgreSQL ms  log KB  stored KB")
    for count, calls in CALLS.items():
        callers = await target.connect(count)
        for kind, tool in TOOLS.items():
            await visit(callers, WARM_UP, partial(target.call, tool))
            before = readings(target, server, connection)
            await visit(callers, calls, partial(target.call, tool))
            await settle(target.pid)
            after = readings(target, server, connection)
            costs = [(end - start) / calls for start, end in zip(before, after, strict=True)]
            print("{:7} {:8} {:10.2f} {:14.2f} {:7.1f} {:10.1f}".format(count, kind, *costs), flush=True)
        for caller in callers:
            caller.close()
    await target.check_counts()


def main() -> None:
    with closing(Postgres()) as server:
        url = server.new_database()
        source = gateways.source_command("old")
        with (
            gateways.counterfoil(source, {"COUNTERFOIL_DATABASE_URL": url}) as gateway,
            psycopg.connect(url, autocommit=True) as connection,
        ):
            uvloop.run(measure(Target.of(gateway), server, connection))


if __name__ == "__main__":
    main()
