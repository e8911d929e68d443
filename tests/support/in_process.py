"""A gateway in a thread of the test process: the real node and app on a loopback port, without the wait for imports.

It shares this process's working folder, environment and modules, and it cannot be killed. A test that needs any of
those to be the gateway's own, or that gives options to `serve`, belongs in tests/e2e.
"""

import asyncio
import io
import logging
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import uvloop
from sse_starlette.sse import AppStatus

from counterfoil.config.loading import load_config
from counterfoil.home import Home
from counterfoil.telemetry import logs
from counterfoil_admin.cli.main import main
from counterfoil_admin.http.urls import ServerAddress
from counterfoil_admin.runtime import server

from tests.support.gateway import Gateway

HOST = "127.0.0.1"


def run(*words, env=None, stdin=""):
    """The command line's `main`, with the result that a process would give."""
    argv = ["counterfoil", *map(str, words)]
    stdout = io.StringIO()
    stderr = io.StringIO()
    given = io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
    status = 0
    with (
        _variables(env or {}),
        mock.patch.multiple(sys, argv=argv, stdin=given, stdout=stdout, stderr=stderr),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code
        finally:
            logging.disable(logging.NOTSET)  # `doctor` switches logging off for the rest of its process
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


class InProcessGateway(Gateway):
    _thread = None

    def launch(self, env):
        assert not self.options, "Only a gateway process takes options."
        self.env["COUNTERFOIL_HOME"] = str(self.home)  # as `serve` does, for Python sources that keep files there
        self._cleanup = ExitStack()
        self._cleanup.enter_context(_variables(self.env | env))
        self._cleanup.enter_context(_logging_to(self.folder / "log"))
        listener = self._cleanup.enter_context(socket.create_server((HOST, self.port), backlog=2048))
        self._started = Future()
        self._ended = Future()
        self._thread = threading.Thread(target=self._run, args=[listener], name="gateway", daemon=True)
        with _keeping_our_output():
            self._thread.start()
            self._started.result(60)

    def stop(self):
        """As a process does on SIGTERM."""
        with self._cleanup, _keeping_our_output():
            if not self._ended.done():
                self._ask_to_stop()
            self._thread.join(60)
        self._thread = None
        AppStatus.should_exit = False  # stopping sets it for the whole process, and it ends every event stream
        self._ended.result(0)

    def close(self):
        self.http.close()
        if self._thread:
            self.stop()

    def cli(self, *words, env=None, **how):
        with chdir(self.folder):
            return run(*words, "--home", self.home, env=self.env | (env or {}), **how)

    def _run(self, listener):
        try:
            uvloop.run(self._serve(listener))
        except BaseException as error:
            self._ended.set_exception(error)
            if not self._started.done():
                self._started.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, listener):
        loop = asyncio.get_running_loop()
        stop = server.Stop()
        self._ask_to_stop = lambda: loop.call_soon_threadsafe(stop.soon.set)
        address = ServerAddress(HOST, listener.getsockname()[1])
        node = server.open_node(Home(self.home, self.database_url), load_config(self.config), address)
        await server.run(node, address, listener, False, stop, self._started.set_result)


def forget_secrets():
    """The product masks a secret for as long as its process lives, so one test's would be masked in the next."""
    logs._config_secrets.clear()
    logs._call_secrets.clear()


@contextmanager
def _variables(given):
    """Sets these, and hides any other setting of the product that the developer's shell has."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - given.keys():
            if name.startswith("COUNTERFOIL_"):
                patch.delenv(name)
        for name, value in given.items():
            patch.setenv(name, value)
        yield


@contextmanager
def _keeping_our_output():
    """Undoes the gateway's redirection of `print`, which would take the test's output too."""
    with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
        yield


@contextmanager
def _logging_to(path):
    """Through the product's own handler, beside pytest's. Gateways that run at the same time see each other's lines."""
    root = logging.getLogger()
    with path.open("a") as file:
        with mock.patch.object(root, "handlers", []), redirect_stderr(file):
            logs.configure()
            [handler] = root.handlers
        handler.addFilter(lambda record: record.thread != threading.main_thread().ident)  # the test's own clients
        root.addHandler(handler)
        try:
            yield
        finally:
            root.removeHandler(handler)
