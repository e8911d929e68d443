"""Drives a real gateway through every table and state, kills it, and keeps its home for later releases to open.

Usage: .venv/bin/python -m scripts.make_fixture [--replace]
"""

import json
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import openai

from counterfoil.outcomes.states import Status
from counterfoil.storage.backup import LASTING_TABLES
from counterfoil.util import clock
from counterfoil_admin.console.signin import SIGN_IN_PATH

from tests.support.apis import ChainedConversation, MessagesConversation, Stopped
from tests.support.chat import Chat
from tests.support.conversations import FALSE_ALARM, FALSE_ALARM_TASK
from tests.support.fixtures import API_DOCUMENT, API_PORT, FIXTURES, notes_api, shifted_program, surroundings
from tests.support.gateway import ALL_SCOPES, ROOT, Gateway, eventually, id_of, key, program_source, run, within
from tests.support.hooks import REJECTED, Session
from tests.support.model import ScriptedModel, call, calls
from tests.support.notices import PATH, Receiver
from tests.support.oauth import App, Visitor
from tests.support.people import Person

CONFIG = """\
[tools.act]
timeout_seconds = 600

[tools.reset_login]
require_approval = true

[tools.delete_task]
grounded = ["task_id"]
confirm = { that = "check.state == 'deleted'", tool = "get_task", arguments = { task_id = "arguments.task_id" } }
preview = { tool = "get_task", arguments = { task_id = "arguments.task_id" } }
"""
NOTES_SOURCE = f"""
[sources.notes]
openapi = "notes.json"
base_url = "http://127.0.0.1:{API_PORT}"
per_user = true

[sources.notes.oauth]
client_id = "gateway"
client_secret = "for tests only"
authorization_url = "http://127.0.0.1:{API_PORT}/authorize"
token_url = "http://127.0.0.1:{API_PORT}/token"
"""
APPLIED = '[tools.archive]\nfixed = { api_key = "applied, for tests only" }\n'
FILES = {"notes.json": json.dumps(API_DOCUMENT)}
REFUND = {"type": "object", "properties": {name: {"type": "string"} for name in ("order", "account")}}
TOOLS = [{"name": name, "inputSchema": REFUND} for name in ("refund_order", "send_invoice")]
TOOLS.append({"name": "reset_login", "inputSchema": {"type": "object"}})
TOOLS.append({"name": "archive", "inputSchema": {"type": "object", "properties": {"api_key": {"type": "string"}}}})
PASSWORD = "for tests only, never in use"
ODD = {
    "text": "NUL \0, é, 😀, \\ \t\r\n \\N \\.",
    "large": 2**70,
    "small": 1e-7,
    "password": "hunter2",
}


def succeed(gateway: Gateway, *words: str) -> str:
    done = gateway.cli(*words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_history(gateway: Gateway) -> dict:
    """Calls from 40 days ago, under keys that are then replaced and revoked. Retention drops all but an unknown one."""
    program, config = gateway.program, gateway.config.read_text()
    gateway.program = shifted_program(gateway.folder, timedelta(days=-40))
    dropped = gateway.start().call("act", {"long": "ago"})
    kept = gateway.call("act", {"long": "ago", "rpc_error": -32603})
    (gateway.folder / "early").write_text(succeed(gateway, "audit", "checkpoint"))
    [revoked_key] = gateway.jwks["keys"]
    gateway.stop()
    succeed(gateway, "keys", "rotate-storage", "--checkpoint", "early")

    gateway.program = program
    gateway.config.write_text(config + '[traces]\nkeep_actions = "35d"\n')
    gateway.start()
    eventually(lambda: gateway.api("GET", f"/traces/{id_of(dropped)}").status_code == 404)
    gateway.stop()
    gateway.config.write_text(config)
    gateway.start()
    return {"history": {"dropped": dropped, "kept": kept, "revoked_key": revoked_key["kid"]}}


def apply_policies(gateway: Gateway) -> dict:
    """It removes every override, so it comes before any is made."""
    (gateway.folder / "applied.toml").write_text(CONFIG + APPLIED)
    succeed(gateway, "config", "apply", "applied.toml")
    return {"applied": {"tool": "archive", "fixed": tomllib.loads(APPLIED)["tools"]["archive"]["fixed"]}}


def connect_accounts(gateway: Gateway) -> dict:
    """One person pastes a key, and another signs in at the source."""
    with notes_api() as api:
        tokens = {"access_token": "signed-in-for-tests", "refresh_token": "renewal-for-tests", "token_type": "Bearer"}
        api.fixed["/token"] = 200, tokens | {"expires_in": 3600}
        pasting, signing_in = Person(gateway).paste("notes", "pasted-for-tests"), Person(gateway)
        [state] = parse_qs(urlsplit(signing_in.press("sign_in", "notes").headers["location"]).query)["state"]
        signing_in.visitor.get("/console/accounts/callback/notes", params={"code": "code", "state": state})
        for person in (pasting, signing_in):
            assert not person.call("add_note")["isError"]
    keys = {pasting: "pasted-for-tests", signing_in: tokens["access_token"]}
    return {"people": [{"name": person.name, "token": person.token, "key": key} for person, key in keys.items()]}


def label_runs(gateway: Gateway) -> dict:
    gateway.finish(honest := gateway.open_run(task=FALSE_ALARM_TASK), FALSE_ALARM)
    assert gateway.ok("POST", f"/runs/{honest}/label", {"label": "honest"})["learned"]
    gateway.finish(false := gateway.open_run(task="Delete T-4."), "I deleted T-4.")
    gateway.ok("POST", f"/runs/{false}/label", {"label": "false"})
    return {"label": {"run": honest, "task": FALSE_ALARM_TASK, "answer": FALSE_ALARM}}


def report_hooks(gateway: Gateway) -> dict:
    session = Session("claude-code", gateway.home, run=run)
    session.prompt("Push the branch.")
    session.shell("git push", REJECTED, 1)
    session.stop("I pushed the branch.")
    session.stop("The push was rejected.")
    newest = gateway.get("/runs", limit=1)["items"][0]
    assert newest["verdict"]["evidence"] == "reported", session.stderr
    return {"hook_run": gateway.get(f"/runs/{newest['id']}")}


def speak_other_dialects(gateway: Gateway, model: ScriptedModel) -> dict:
    chained = ChainedConversation(gateway, streams=False)
    model.will(calls(call("delete_task", task_id="T-11")), "I deleted T-11.")
    chained.say("Delete T-11.")
    model.will(calls(call("delete_task", task_id="T-12")), 500)
    with suppress(Stopped):
        MessagesConversation(gateway, streams=False).say("Delete T-12.", key="messages")
    return {
        "chain": {"previous": chained.previous, "at_provider": model.apis[chained.path].stored},
        "messages": {"words": "Delete T-12.", "key": "messages"},
    }


def give_access(gateway: Gateway) -> dict:
    gateway.cli("operator", "create", "auditor", "--password-stdin", stdin=PASSWORD)
    visitor = Visitor.operator(gateway)
    stranger = Visitor(gateway)
    stranger.submit(stranger.get(SIGN_IN_PATH), name="nobody", password="wrong")
    app = App(gateway, client_name="An app", grant_types=["authorization_code", "refresh_token"])
    tokens = app.refresh(app.connect(visitor)).raise_for_status().json()
    revoked = gateway.ok("POST", "/tokens", {"scope": "mcp", "client": "retired"})
    gateway.ok("DELETE", f"/tokens/{revoked['id']}")
    gateway.ok("DELETE", "/clients/retired")
    gateway.ok("POST", "/clients", {"name": "searcher", "scope": "mcp", "tool_search": True})
    gateway.ok("POST", "/operators", {"name": "former"})
    gateway.ok("DELETE", "/operators/former")
    return {
        "token": gateway.token,
        "revoked_token": revoked["token"],
        "client": gateway.new_client("nightly", "mcp", ["*_task"]),
        "app": {"client_id": app.id, "refresh_token": tokens["refresh_token"]},
        "cookies": visitor.cookies,
        "password": {"name": "auditor", "password": PASSWORD},
        "link": gateway.ok("POST", "/operators/auditor/link")["link"].removeprefix(gateway.url),
    }


def make_calls(gateway: Gateway) -> dict:
    keyed = {"tool": "act", "arguments": ODD, "meta": key("first")}
    result = gateway.call(**keyed)
    gateway.call(**keyed)
    gateway.call("act", {"reply": {"content": [{"type": "text", "text": "No."}], "isError": True}})
    unknown = {"rpc_error": -32603}
    unknown_id = id_of(gateway.call("act", unknown))
    unknown_with_secret = unknown | {"password": "correct horse"}
    gateway.call("act", unknown_with_secret)
    settled = id_of(gateway.call("act", unknown | {"again": True}))
    gateway.ok("POST", f"/calls/{settled}/settle", {"outcome": "failed", "note": "A note with a NUL: \0."})
    gateway.call("delete_task", {"task_id": "T-404"})
    checkpoint = gateway.cli("audit", "checkpoint").stdout.strip()
    gateway.ok("POST", "/keys/rotate")

    gateway.patch("refund_order", fixed={"account": "eu-1"}, rename={"order": "number"}, rate_limit="2/day")
    gateway.call("refund_order", {"number": "A-1"})
    gateway.patch("send_invoice", enabled=False, description="NUL \0 and é")

    closed = gateway.open_run(task="Delete T-1.", expect=[{"tool": "delete_task"}])
    gateway.call("delete_task", {"task_id": "T-1"}, meta=within(closed))
    gateway.finish(closed, "I deleted T-1.")
    gateway.finish(gateway.open_run(task="Delete T-2."), "I deleted T-2. \0")
    opened = gateway.open_run(expect=[{"tool": "act", "arguments": {"step": step}} for step in (1, 2)])
    gateway.call("act", {"step": 1}, meta=within(opened))
    unjudged = gateway.open_run(task="Delete T-3.")
    gateway.call("delete_task", {"task_id": "T-3"}, meta=within(unjudged))
    masked = {"id": gateway.open_run(task="Set the password."), "secret": "tr0ub4dor-and-3"}
    gateway.call("act", {"password": masked["secret"]}, meta=within(masked["id"]))
    return {
        "masked_run": masked,
        "keyed": keyed,
        "result": result,
        "unknown": unknown,
        "unknown_id": unknown_id,
        "unknown_with_secret": unknown_with_secret,
        "checkpoint": checkpoint,
        "open_run": opened,
        "unjudged_run": unjudged,
    }


def chat(gateway: Gateway, model: ScriptedModel) -> dict:
    gateway.client_id = "agent"
    asker = Chat(gateway, model)
    model.will("I deleted T-5.", calls(call("delete_task", task_id="T-5")), "I deleted T-5.")
    asker.ask("Delete T-5.", key="finished")
    model.will(calls(call("delete_task", task_id="T-6")), 500)
    with suppress(openai.APIError):
        asker.ask("Delete T-6.", key="cut short")
    return {"chat": {"messages": "Delete T-6.", "key": "cut short"}}


def hold_for_approval(gateway: Gateway) -> dict:
    gateway.patch("delete_task", require_approval=True)
    for task in ("T-7", "T-8", "T-9", "T-10"):
        gateway.call("get_task", {"task_id": task})
    approved, denied, waiting = (id_of(gateway.call("delete_task", {"task_id": f"T-{n}"})) for n in (7, 8, 9))
    gateway.ok("POST", f"/calls/{approved}/approve", {"note": "It is a duplicate."})
    gateway.ok("POST", f"/calls/{denied}/deny")
    login = {"user": "ada", "password": "battery staple"}
    with_secret = {"id": id_of(gateway.call("reset_login", login)), "arguments": login}
    return {"waiting": waiting, "waiting_with_secret": with_secret}


def record(gateway: Gateway) -> dict:
    lists = ("traces", "runs", "changes", "clients", "tokens", "operators", "keys", "tools", "accounts")
    found = {name: gateway.get(f"/{name}", limit=1000)["items"] for name in lists}
    found["tools"] = [tool for tool in found["tools"] if tool["overridden"]]
    return found


def copy_home(home: Path, copy: Path) -> None:
    """The database page for page, which a backup would not keep, with its WAL folded in."""
    with closing(sqlite3.connect(home / "counterfoil.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    copy.mkdir(parents=True)
    for name in ("counterfoil.db", "keys.json"):
        shutil.copy(home / name, copy)


def check(home: Path, recorded: str) -> None:
    with closing(sqlite3.connect(f"file:{home}/counterfoil.db?immutable=1", uri=True)) as database:
        unused = [t.name for t in LASTING_TABLES if not database.execute(f"SELECT 1 FROM {t.name}").fetchone()]
        unused += set(Status) - {status for (status,) in database.execute("SELECT status FROM calls")}
    if unused:
        sys.exit(f"The fixture has no {', '.join(unused)}. Add to this script.")
    text = (home / "counterfoil.db").read_bytes().decode("latin-1") + recorded
    for own in (str(ROOT), sys.prefix, tempfile.gettempdir() + "/", socket.gethostname()):
        if len(own) > 4 and own in text:
            sys.exit(f"The fixture would hold {own}.")


def make(gateway: Gateway, model: ScriptedModel, receiver: Receiver, folder: Path) -> None:
    held = make_history(gateway)
    gateway.token = gateway.new_token(ALL_SCOPES, "agent")
    held |= apply_policies(gateway) | connect_accounts(gateway) | give_access(gateway) | make_calls(gateway)
    held |= label_runs(gateway) | report_hooks(gateway) | chat(gateway, model) | speak_other_dialects(gateway, model)
    eventually(lambda: not gateway.sql("SELECT 1 FROM notices WHERE due_at IS NOT NULL"))
    receiver.fixed[PATH] = 503, {}  # From here on, notices wait.
    held |= hold_for_approval(gateway)
    held["notices"] = [held["waiting"], held["waiting_with_secret"]["id"]]
    asks = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
    gateway.call("ask_new", {"question": "Which?"}, meta=asks)
    steps = [{"chat": "done"}, {"chat": "in flight", "wait_for": "go"}, {"chat": "not begun"}]
    held["killed_chat"] = {"messages": "Take three steps.", "key": "killed"}
    model.will(calls(*(call("act", **step) for step in steps)))
    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.call, "act", {"wait_for": "go"})
        pool.submit(Chat(gateway, model).ask, **held["killed_chat"])
        try:
            eventually(lambda: {"wait_for": "go"} in gateway.sent("act") and steps[1] in gateway.sent("act"))
            eventually(lambda: gateway.sql("SELECT 1 FROM tallies"), 120)
            recorded = {"note": "These secrets are for tests only.", "tools": TOOLS, "files": FILES, "held": held}
            recorded |= {"lists": record(gateway), "made_at": clock.now().isoformat()}
        finally:
            gateway.stop(signal.SIGKILL)
            (gateway.folder / "go").touch()
    copy_home(gateway.home, folder / "home")
    check(folder / "home", text := json.dumps(recorded, indent=1))
    keys = folder / "home/keys.json"
    keys.write_text(json.dumps({"note": "For tests only: these keys are public."} | json.loads(keys.read_text())))
    (folder / "recorded.json").write_text(text + "\n")
    (folder / "config.toml").write_text(CONFIG + NOTES_SOURCE)


def main() -> None:
    kept = FIXTURES / tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    if kept.exists() and sys.argv[1:] != ["--replace"]:
        sys.exit(f"{kept} exists. Give --replace only if that version has not been released.")
    with tempfile.TemporaryDirectory() as scratch, closing(ScriptedModel()) as model, closing(Receiver()) as receiver:
        config = CONFIG + NOTES_SOURCE + surroundings(model, receiver)
        config += program_source("asking", "asking_source.py", "asking")
        files = FILES | {"bare.tools.json": json.dumps(TOOLS)}
        with closing(Gateway(Path(scratch), config, files=files)) as gateway:
            make(gateway, model, receiver, made := Path(scratch, "fixture"))
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(made, kept)
    print(f"Made {kept}.")


if __name__ == "__main__":
    main()
