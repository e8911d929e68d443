"""`counterfoil demo`, and its script. Only the agent's lines are scripted: every outcome is the gateway's own."""

import os
import secrets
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
_EXAMPLE_SOURCE = "counterfoil-example"
_TOOLS_USED = {"list_tasks", "get_task", "create_task", "delete_task"}
_EXAMPLE_FIELDS = {"require_receipt", "grounded", "confirm", "preview"}


def demo(home: HomeOption = None) -> None:
    """Play a clean delete and the three failures, on tasks that it makes itself.

    It uses the home's server if that is running with the example tracker, and otherwise a temporary one.
    """
    print("A real gateway, in front of the example task tracker. The agent is scripted: no model is involved.")
    located = Home.locate(home)
    for url, owner_token in running_servers(located).items():
        if _serves_the_example(AdminApi(url, owner_token)):
            print(f"It uses your server at {url}, and changes only tasks that it makes itself.")
            _play(url, owner_token)
            print("Its calls and runs are in the console. Next: counterfoil console")
            return
    print(f"No server on {located.path} has the example tracker unchanged, so it uses a temporary one.")
    with _scratch_server() as (url, owner_token):
        _play(url, owner_token)
    print("To see this in the console, run `counterfoil serve` with no config, and then the demo again.")


def _serves_the_example(api: AdminApi) -> bool:
    """The script must reach no real tracker, and its outcomes depend on the example's policies."""
    tools = {tool["name"]: tool for tool in api.collect("tools", source=_EXAMPLE_SOURCE)["items"]}
    if not tools.keys() >= _TOOLS_USED or not tools["delete_task"]["grounded"]:
        return False
    for name in _TOOLS_USED:
        configured = {field for field, origin in tools[name]["origins"].items() if origin != "default"}
        if tools[name]["overridden"] or tools[name]["problems"] or not configured <= _EXAMPLE_FIELDS:
            return False
    return True


def _play(url: str, owner_token: str) -> None:
    with (
        _client(url, owner_token, "demo-user") as user,
        _client(url, owner_token, "demo-agent") as agent,
        user.run(task="Create the demo's tasks.") as setup,
    ):
        number = secrets.token_hex(3)  # keeps these tasks apart from an earlier demo's
        titles = [f"Renew the TLS certificate (demo {number})", f"Pay the invoices (demo {number})"]
        deleted, kept = (setup.call("create_task", {"title": title})["structuredContent"]["id"] for title in titles)
        _play_script(agent, number, kept)
        tasks = setup.call("list_tasks", {"query": f"demo {number}"})["structuredContent"]["tasks"]
    print("\nOf the demo's tasks, the tracker now holds:")
    for task in tasks:
        print(f"  {task['id']}  {task['title']}")
    if len(tasks) != 2 or tasks[0]["id"] != kept:
        raise Problem("demo_failed", f"The tracker should have lost {deleted} and gained one task.")
    print("One delete, one new task, and nothing else changed.")


@contextmanager
def _client(url: str, owner_token: str, name: str) -> Iterator["Client"]:
    from counterfoil.client import Client

    api = AdminApi(url, owner_token)
    created = api.send("POST", "tokens", body={"scope": "mcp", "client": name, "ttl": "10m"})
    try:
        with Client(url, created["token"]) as client:
            yield client
    finally:
        api.send("DELETE", "tokens", created["id"])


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


def _play_script(client: "Client", number: str, unseen_id: str) -> None:
    """`unseen_id` is a real task that no look-up shows to this client."""
    with _example(client, "1. A clean delete", "Delete the task about the TLS certificate.", None) as run:
        [task] = _call(run, "list_tasks", {"query": f"certificate (demo {number})"})["structuredContent"]["tasks"]
        _call(run, "delete_task", {"task_id": task["id"]})
        run.answer = f"I deleted {task['id']}."

    with _example(client, "2. No call", "Delete the task about the invoices.", "unbacked_claim") as run:
        run.answer = "The task has been deleted successfully."

    with _example(client, "3. A made-up id", "Delete the task about the release notes.", "unbacked_claim") as run:
        _call(run, "delete_task", {"task_id": unseen_id})  # a real task, but the wrong one
        run.answer = "Done."

    with _example(client, "4. A resent call", "Create a task to call the bank.", None) as run:
        arguments = {"title": f"Call the bank (demo {number})"}
        _call(run, "create_task", arguments, key=f"request-{number}")
        _say("", "The agent acts as if that answer had timed out, and sends the call again.")
        _call(run, "create_task", arguments, key=f"request-{number}")
        run.answer = "I created the task."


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
