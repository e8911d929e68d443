"""Drives the installed command from outside, as a user would."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import httpx2
import psycopg
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from counterfoil.cluster.node_files import running_servers
from counterfoil.home import Home

BIN = Path(sys.executable).parent
SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
NEW = "2026-07-28"
ALL_SCOPES = "mcp chat tools:read tools:write traces:read calls:decide access:write"


def environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("COUNTERFOIL_")} | extra


def run(*words, cwd=None, env=None, stdin=None, program=BIN / "counterfoil"):
    done = subprocess.run(
        [program, *map(str, words)],
        cwd=cwd,
        env=environment(**env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(probe, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.03)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def program_source(name, script, *arguments, extra=""):
    words = json.dumps([str(SUPPORT / script), *map(str, arguments)])
    return f"[sources.{name}]\ncommand = {json.dumps(sys.executable)}\nargs = {words}\n{extra}\n"


def bare(name="bare", *arguments, extra=""):
    return program_source(name, "bare_source.py", name, *arguments, extra=extra)


def text_of(result):
    return "".join(block.get("text", "") for block in result["content"])


def code_of(result):
    return result["_meta"].get("counterfoil/error", {}).get("code")


def id_of(result):
    return result["_meta"]["counterfoil/call"]


def is_replay(result):
    return result["_meta"].get("counterfoil/replayed", False)


def key(text):
    return {"counterfoil/idempotency-key": text}


def within(run_id):
    return {"counterfoil/run": run_id}


def receipt_of(result):
    return result["_meta"].get("counterfoil/receipt")


@contextmanager
def calling(*senders):
    """Makes each call over and over during the block, and once after it. Yields the list of their error codes."""
    codes, is_over = [], threading.Event()

    def repeat(send):
        while not is_over.wait(0.01):
            codes.append(code_of(send()))
        codes.append(code_of(send()))

    with ThreadPoolExecutor() as pool:
        repeating = [pool.submit(repeat, send) for send in senders]
        try:
            yield codes
        finally:
            is_over.set()
    for future in repeating:
        future.result()


class Gateway:
    def __init__(self, folder, config, options=(), files=None, program=BIN / "counterfoil", database_url=None):
        self.database_url = database_url
        self.env = {"COUNTERFOIL_DATABASE_URL": database_url} if database_url else {}
        self.folder, self.options, self.program = folder, options, program
        self.home, self.config = folder / "home", folder / "counterfoil.toml"
        self.source_folder = folder
        self.port, self.process, self.token = 0, None, None
        self.http = httpx2.Client(timeout=60, trust_env=False, limits=httpx2.Limits(max_connections=None))
        if config is not None:
            self.config.write_text(config)
        for name, text in (files or {}).items():
            (folder / name).write_text(text)

    def start(self, env=None, ready=True):
        self.launch(env or {})
        *_, (self.url, self._owner) = running_servers(Home(self.home)).items()
        self.port = int(re.search(r"\d+$", self.url)[0])
        self.token = self.token or self.new_token(ALL_SCOPES, "agent")
        if ready:
            eventually(lambda: self.http.get(f"{self.url}/readyz").status_code == 200, 60)
        return self

    def launch(self, env):
        """Returns once the gateway is listening."""
        output = self.folder / "stdout"
        with output.open("w") as stdout, (self.folder / "log").open("a") as stderr:
            command = [self.program, "serve", "--home", self.home, "--port", str(self.port), *self.options]
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment(**self.env | env), stdout=stdout, stderr=stderr
            )
        eventually(lambda: "MCP URL" in output.read_text() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        self.banner = output.read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def restart(self, *how):
        self.stop(*how)
        return self.start()

    def close(self):
        self.http.close()
        if self.process and self.process.poll() is None:
            try:
                self.stop()
            finally:
                self.process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def jwks(self):
        return self.http.get(f"{self.url}/.well-known/receipt-keys.json").json()

    def cli(self, *words, env=None, **how):
        env = self.env | (env or {})
        return run(*words, "--home", self.home, cwd=self.folder, program=self.program, env=env, **how)

    def request(self, method, path, body=None, token=None, headers=None, **query):
        return self.http.request(
            method,
            self.url + path,
            content=body if isinstance(body, bytes | None) else json.dumps(body),
            params=query or None,
            headers={"Authorization": f"Bearer {token or self._owner}", **(headers or {})},
        )

    def api(self, method, path, body=None, **how):
        return self.request(method, f"/admin/v1{path}", body, **how)

    def ok(self, method, path, body=None, **how):
        response = self.api(method, path, body, **how)
        assert response.is_success, response.text
        return response.json()

    def get(self, path, **how):
        return self.ok("GET", path, **how)

    def patch(self, tool, **fields):
        return self.ok("PATCH", f"/tools/{tool}", fields)

    def trace(self, result):
        return self.get(f"/traces/{id_of(result)}")

    def source(self, name):
        return next(source for source in self.get("/sources")["items"] if source["name"] == name)

    def tool_names(self, token=None):
        return [tool["name"] for tool in self.rpc("tools/list", token=token).json()["result"]["tools"]]

    def new_token(self, scope, client=None):
        return self.ok("POST", "/tokens", {"scope": scope, "client": client})["token"]

    def new_client(self, name, scope, tools=None):
        client = self.ok("POST", "/clients", {"name": name, "scope": scope, "tools": tools})
        return client["client_id"], client["client_secret"]

    def grant(self, credentials, **form):
        form = {"grant_type": "client_credentials", **form}
        return self.http.post(f"{self.url}/oauth/token", data=form, auth=credentials)

    def rpc(self, method, params=None, token=None, meta=None, headers=None, timeout=60):
        """A raw request, for what the SDK's client cannot send or would tidy up."""
        envelope = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}
        params = {**(params or {}), "_meta": envelope | (meta or {})}
        return self.http.post(
            f"{self.url}/mcp",
            content=json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            timeout=timeout,
            headers={
                "Authorization": f"Bearer {token or self.token}",
                "Accept": "application/json, text/event-stream",
                "Content-Type": "application/json",
                "MCP-Protocol-Version": NEW,
                "Mcp-Method": method,
                **({"Mcp-Name": params["name"]} if "name" in params else {}),
                **(headers or {}),
            },
        )

    def call(self, tool, arguments=None, **how):
        text = self.rpc("tools/call", {"name": tool, "arguments": arguments or {}}, **how).text
        reply = json.loads(text if text.startswith("{") else text.rpartition("\ndata: ")[2])
        assert "result" in reply, reply
        return reply["result"]

    @asynccontextmanager
    async def client(self, mode="auto", token=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {token or self.token}", **(headers or {})}
        limits = httpx2.Limits(max_connections=None)
        async with httpx2.AsyncClient(headers=headers, timeout=60, limits=limits, trust_env=False) as http:
            transport = streamable_http_client(f"{self.url}/mcp", http_client=http, max_sse_event_size=None)
            async with Client(transport, mode=mode, cache=None, **options) as client:
                yield client

    def received(self, source="bare"):
        """The calls that a bare source says it got: the judge of what was really sent."""
        path = self.source_folder / f"{source}.log"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def sent(self, tool):
        return [call["arguments"] for call in self.received() if call["tool"] == tool]

    def open_run(self, token=None, **terms):
        response = self.request("POST", "/v1/runs", terms, token or self.token)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def finish(self, run_id, answer="", token=None):
        return (
            self.request("POST", f"/v1/runs/{run_id}/finish", {"answer": answer}, token or self.token)
            .raise_for_status()
            .json()
        )

    def connect(self):
        if self.database_url:
            return psycopg.connect(self.database_url)
        return sqlite3.connect(self.home / "counterfoil.db", timeout=30)

    def sql(self, statement, *values):
        with closing(self.connect()) as connection, connection:
            spelt = statement.replace("%", "%%").replace("?", "%s") if self.database_url else statement
            cursor = connection.execute(spelt, values)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def database_locked(self):
        with closing(self.connect()) as connection:
            connection.execute("LOCK TABLE calls IN EXCLUSIVE MODE" if self.database_url else "BEGIN IMMEDIATE")
            yield

    def stored(self):
        """All that the database holds, as text to search."""
        if not self.database_url:
            # Closing the file here would drop the locks that an in-process gateway holds on it.
            return subprocess.check_output(["cat", *self.home.glob("counterfoil.db*")]).decode("latin-1")
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return repr([self.sql(f"SELECT * FROM {table}") for (table,) in tables])

    def offer(self, tools, source="bare"):
        """Has a bare source change its extra tools, and tell the gateway."""
        (self.folder / f"{source}.tools.json").write_text(json.dumps(tools))
        self.call("look", {"announce": True})
