"""Nodes, sources, a database, a model and a receiver, and how to kill and bring back those that can be killed."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.crashes.chatting import LyingModel
from tests.support.crashes.receiving import SlowReceiver
from tests.support.gateway import Gateway, bare, eventually, free_port


@dataclass
class Victim:
    kind: str
    kill: Callable
    revive: Callable
    node: Gateway | None = None
    tool: str | None = None
    log: Path | None = None

    def serves(self, request):
        return self.node in (None, request.node) and (self.tool is None or self.tool in request.tools)


class UrlSource:
    def __init__(self, folder, name, *flags):
        self.folder, self.name, self.flags, self.port = folder, name, flags, free_port()
        self.log = folder / f"{name}.log"
        self.config = f'[sources.{name}]\nurl = "http://127.0.0.1:{self.port}/mcp"\n'
        self.start()

    def start(self):
        command = [sys.executable, "-IS", Path(__file__).with_name("url_source.py"), self.name, str(self.port)]
        self.process = subprocess.Popen([*command, *self.flags], cwd=self.folder, stdout=subprocess.PIPE)
        with self.process.stdout as output:
            assert output.readline(), f"The source {self.name} did not start."

    def close(self):
        self.process.kill()
        self.process.wait()


class Deployment:
    """With `postgres`, two nodes that share only the database and the keys. Each runs its own `command` source."""

    def __init__(self, stack, folder, postgres=None):
        def own(part):
            return stack.enter_context(closing(part))

        self.postgres = postgres
        self.model, self.receiver = own(LyingModel()), own(SlowReceiver(folder / "receiver.log"))
        self.urls = [own(UrlSource(folder, "new")), own(UrlSource(folder, "old", "--legacy"))]
        self.tools = ["act", *(f"act_{source.name}" for source in self.urls)]
        self.logs = [source.log for source in self.urls]

        config = bare() + "".join(source.config for source in self.urls) + f'[model]\nbase_url = "{self.model.url}"\n'
        config += self.receiver.config("outcome_unknown", "answer_withheld")
        url = postgres and postgres.new_database()
        self.nodes = []
        for name in ("first", "second") if postgres else ("first",):
            (folder / name).mkdir()
            node = own(Gateway(folder / name, config, database_url=url))
            node.env["PYTHONDONTWRITEBYTECODE"] = ""  # or each start compiles the gateway again
            if self.nodes:
                node.env["COUNTERFOIL_KEYS_FILE"] = str(self.nodes[0].home / "keys.json")
            self.nodes.append(node.start())
            self.logs.append(node.folder / "bare.log")
            self.logs[-1].touch()
        self._wait_for_sources()

    def victims(self):
        found = []
        for node in self.nodes:
            found.append(Victim("node", partial(node.stop, signal.SIGKILL), node.start, node))
            revive = partial(_wait_for_source, node, "look")
            kill = partial(_kill_command_source, node)
            found.append(Victim("command source", kill, revive, node, "act", node.folder / "bare.log"))
        for source in self.urls:
            revive = partial(self._revive, source)
            found.append(Victim("url source", source.close, revive, None, f"act_{source.name}", source.log))
        if self.postgres:
            found.append(Victim("database", self.postgres.kill, self._revive_database))
        return found

    def _revive(self, source):
        source.start()
        for node in self.nodes:
            _wait_for_source(node, f"look_{source.name}")

    def _revive_database(self):
        self.postgres.start()
        for node in self.nodes:
            eventually(lambda node=node: node.api("GET", "/traces", limit=1).is_success, 60)

    def _wait_for_sources(self):
        for node in self.nodes:
            eventually(lambda node=node: all(source["state"] == "up" for source in node.get("/sources")["items"]))


def _kill_command_source(node):
    os.kill(json.loads((node.folder / "bare.pids").read_text())[0], signal.SIGKILL)


def _wait_for_source(node, look_up):
    """A source that dies this often is tried only every 15 s. A reload skips that wait."""

    def answers():
        node.api("POST", "/sources/reload")
        time.sleep(0.05)
        response = node.rpc("tools/call", {"name": look_up, "arguments": {}})
        return '"isError":false' in response.text

    eventually(answers, 60)
