"""A PostgreSQL server of the tests' own, in a scratch folder and on a free loopback port."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.support.gateway import eventually, free_port

PASSWORD = "a-secret-for-tests"
# SQLite's way to move a time, so that a test's SQL can be written once.
DATETIME = "CREATE FUNCTION datetime(timestamptz, text) RETURNS timestamptz RETURN $1 + $2::interval"


def find_programs():
    """On the PATH, or where Debian keeps them."""
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return found and Path(found).resolve().parent


def _ps(column, *selection):
    return subprocess.run(["ps", "-o", f"{column}=", *selection], capture_output=True, text=True).stdout.split()


class Postgres:
    def __init__(self, standby_of=None):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="counterfoil-postgres-")), free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # it will not run as root
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, self.folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        if standby_of:
            primary = standby_of.url("postgres")
            self._run("pg_basebackup", f"--dbname={primary}", "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            self.start()
            return
        # Danish sorts "aa" after "z", which would put ids out of order.
        locale = ["--locale=C", "--encoding=UTF8", "--locale-provider=icu", "--icu-locale=da"]
        self._run("initdb", "--no-sync", "--username=tester", "--auth=scram-sha-256", "--pwfile=password", *locale)
        self.start()
        self.sql("template1", DATETIME)

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, like=None):
        """Its URL. `like` is that of one to copy."""
        name, template = f"test_{uuid.uuid4().hex[:12]}", like.rpartition("/")[2] if like else "template1"
        self.sql("postgres", f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def sql(self, database, statement):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c max_connections=200"
        self._run("pg_ctl", "start", "--wait", "--log=log", "--options", options)

    def stop(self, mode="fast"):
        """`immediate` is a crash."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def pids(self):
        """Of its processes, with the main one last."""
        main = (self.folder / "data/postmaster.pid").read_text().split()[0]
        return [int(pid) for pid in (*_ps("pid", "--ppid", main), main)]

    def kill(self):
        """SIGKILL for each of its processes."""
        main = self.pids()[-1]
        os.kill(main, signal.SIGSTOP)  # so that it starts no more, and the ids of those that end are not reused
        pids = self.pids()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: all(state.startswith("Z") for state in _ps("stat", "-p", ",".join(map(str, pids)))))
        (self.folder / "data/postmaster.pid").unlink()  # Until it is reaped, it would pass for a running server.

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def close(self):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def _run(self, program, *words):
        command = [find_programs() / program, *words, "--pgdata=data"]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
