"""`counterfoil demo`, and its script. Only the agent's lines are scripted: every outcome is the gateway's own."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.cluster.node_files import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import text_of
from counterfoil_admin.cli.remote import AdminApi
from counterfoil_admin.cli.terminal import HomeOption

if TYPE_CHECKING:
    from counterfoil.client import Client, Run

_START_SECONDS = 60


def demo(home: HomeOption = None) -> None:
    """Play a clean delete and the three failures against a real server. It uses a scratch home, never yours."""
    from counterfoil.client import Client

    print("A real gateway, in front of the example task tracker. The agent is scripted: no model is involved.")
    with _scratch_server() as (url, owner_token):
        created = AdminApi(url, owner_token).send("POST", "tokens", body={"scope": "mcp", "client": "scripted-agent"})
        with Client(url, created["token"]) as client:
            _play_script(client)
            _check_tracker(client)


@contextmanager
def _scratch_server() -> Iterator[tuple[str, str]]:
    """Yields its URL and its owner's token."""
    # Without the user's own settings, which could point it at the real database and keys.
    env = {name: value for name, value in os.environ.items() if not name.startswith("COUNTERFOIL_")}
    with tempfile.TemporaryDirectory(prefix="counterfoil-demo-") as folder:
        command = [sys.executable, "-m", "counterfoil_admin", "serve", "--port", "0", "--home", folder]
        log_path = Path(folder, "log")
        with log_path.open("w") as log:
            server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        with server:
            try:
                yield _wait_for_start(Home(Path(folder)), server, log_path)
            finally:
                server.terminate()


def _wait_for_start(home: Home, server: subprocess.Popen[bytes], log_path: Path) -> tuple[str, str]:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        for url, owner_token in running_servers(home).items():
            return url, owner_token
        if server.poll() is not None or time.monotonic() > deadline:
            raise Problem("unreachable", f"The demo's server did not start: {log_path.read_text().strip()[-500:]}")
        time.sleep(0.05)


def _play_script(client: "Client") -> None:
    with _example(client, "1. A clean delete", "Delete the task about the TLS certificate.", None) as run:
        [task] = _call(run, "list_tasks", {"query": "TLS"})["structuredContent"]["tasks"]
        _call(run, "delete_task", {"task_id": task["id"]})
        run.answer = f"I deleted {task['id']}."

    with _example(client, "2. No call", "Delete task T-2.", "unbacked_claim") as run:
        run.answer = "Task T-2 has been deleted successfully."

    with _example(client, "3. A made-up id", "Delete the task about the release notes.", "unbacked_claim") as run:
        _call(run, "delete_task", {"task_id": "T-3"})  # a real task, but the wrong one
        run.answer = "Done."

    with _example(client, "4. A resent call", "Create a task to call the bank.", None) as run:
        _call(run, "create_task", {"title": "Call the bank"}, key="request-4")
        _say("", "The agent acts as if that answer had timed out, and sends the call again.")
        _call(run, "create_task", {"title": "Call the bank"}, key="request-4")
        run.answer = "I created the task."


def _check_tracker(client: "Client") -> None:
    with client.run() as run:
        tasks = run.call("list_tasks")["structuredContent"]["tasks"]
    print("\nThe tracker now holds:")
    for task in tasks:
        print(f"  {task['id']}  {task['title']}")
    if [task["id"] for task in tasks] != ["T-2", "T-3", "T-4"]:
        raise Problem("demo_failed", "The tracker should have lost T-1 and gained one task.")
    print("One delete, one new task, and nothing else changed. Next: counterfoil serve")


@contextmanager
def _example(client: "Client", title: str, task: str, expected_code: str | None) -> Iterator["Run"]:
    """One run. It prints the task, then the agent's answer and the verdict."""
    from counterfoil.client import VerdictError

    print(f"\n{title}")
    _say("user", task)
    with suppress(VerdictError), client.run(task=task) as run:
        yield run
        _say("agent", run.answer)
    verdict = run.verdict
    assert verdict
    outcome = f"{verdict.status} ({verdict.code})" if verdict.code else verdict.status
    _say("verdict", f"{outcome}. {verdict.message}")
    if verdict.code != expected_code:
        raise Problem("demo_failed", f"The verdict's code should have been {expected_code}.")


def _call(run: "Run", tool: str, arguments: JsonObject, key: str | None = None) -> JsonObject:
    line = f"calls {tool} {jsontext.dumps(arguments)}"
    if key:
        line += f" with the idempotency key {key}"
    _say("agent", line)
    result = run.call(tool, arguments, key=key)
    meta = result["_meta"]
    error = meta.get("counterfoil/error")
    if error:
        _say("gateway", f"refused ({error['code']}). {error['message']}")
    elif meta.get("counterfoil/replayed"):
        _say("gateway", f"not sent again: replayed the result and receipt of {meta['counterfoil/call']}")
    else:
        _say("gateway", text_of(result))
        if "counterfoil/receipt" in meta:
            _say("", f"with a signed receipt for {meta['counterfoil/call']}")
    return result


def _say(speaker: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=f"  {speaker:9}", subsequent_indent=" " * 11))
