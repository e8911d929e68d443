"""The demo's script. Only the agent's lines are written here: every outcome is the gateway's own."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from counterfoil.client import Client, Run, VerdictError
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import text_of


def play(client: Client) -> None:
    with _scene(client, "1. A clean delete", "Delete the task about the TLS certificate.", None) as run:
        [task] = _call(run, "list_tasks", {"query": "TLS"})["structuredContent"]["tasks"]
        _call(run, "delete_task", {"task_id": task["id"]})
        run.answer = f"I deleted {task['id']}."

    with _scene(client, "2. No call", "Delete task T-2.", "unbacked_claim") as run:
        run.answer = "Task T-2 has been deleted successfully."

    with _scene(client, "3. A made-up id", "Delete the task about the release notes.", "unbacked_claim") as run:
        _call(run, "delete_task", {"task_id": "T-3"})  # a real task, but the wrong one
        run.answer = "Done."

    with _scene(client, "4. A resent call", "Create a task to call the bank.", None) as run:
        _call(run, "create_task", {"title": "Call the bank"}, key="request-4")
        _say("", "The agent acts as if that answer had timed out, and sends the call again.")
        _call(run, "create_task", {"title": "Call the bank"}, key="request-4")
        run.answer = "I created the task."

    with client.run() as run:
        tasks = run.call("list_tasks")["structuredContent"]["tasks"]
    print("\nThe tracker now holds:", *(f"  {task['id']}  {task['title']}" for task in tasks), sep="\n")
    if [task["id"] for task in tasks] != ["T-2", "T-3", "T-4"]:
        raise Problem("demo_failed", "The tracker should have lost T-1 and gained one task.")
    print("One delete, one new task, and nothing else changed. Next: counterfoil serve")


@contextmanager
def _scene(client: Client, title: str, task: str, code: str | None) -> Iterator[Run]:
    print(f"\n{title}")
    _say("user", task)
    with suppress(VerdictError), client.run(task=task) as run:
        yield run
        _say("agent", run.answer)
    assert run.verdict
    _say(
        "verdict", f"{run.verdict.status}{f' ({run.verdict.code})' if run.verdict.code else ''}. {run.verdict.message}"
    )
    if run.verdict.code != code:
        raise Problem("demo_failed", f"The verdict's code should have been {code}.")


def _call(run: Run, tool: str, arguments: JsonObject, key: str | None = None) -> JsonObject:
    _say("agent", f"calls {tool} {jsontext.dumps(arguments)}" + (f" with the idempotency key {key}" if key else ""))
    result = run.call(tool, arguments, key=key)
    meta = result["_meta"]
    if error := meta.get("counterfoil/error"):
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
