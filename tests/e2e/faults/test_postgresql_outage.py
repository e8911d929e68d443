"""PostgreSQL goes away under two busy nodes. No call may become unknown, since no node and no source has died."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import pytest

from tests.support.gateway import bare, code_of, eventually, id_of, is_replay
from tests.support.load import Load
from tests.support.relay import Relay

LEASE_SECONDS = 3
CONFIG = f"{bare()}[server]\nlease_seconds = {LEASE_SECONDS}\n"
FATES = ["arrives", "late", "lost"]


@pytest.fixture(scope="module")
def relay(postgres):
    with closing(Relay(postgres.port)) as relay:
        yield relay


@pytest.fixture(scope="module")
def nodes(serve_shared, postgres, relay):
    """They share only the database and the keys. The second reaches it through the relay."""
    first = serve_shared(CONFIG, database_url=(url := postgres.new_database()))
    relayed = urlsplit(url)._replace(netloc=urlsplit(url).netloc.replace(f":{postgres.port}", f":{relay.port}"))
    keys = {"COUNTERFOIL_KEYS_FILE": str(first.home / "keys.json")}
    second = serve_shared(CONFIG, database_url=relayed.geturl(), env=keys)
    return first, second


def fill_disk(postgres):
    """The system refuses every write that this server makes to a file, so it panics, as it does on a full disk."""
    main = (postgres.folder / "data/postmaster.pid").read_text().split()[0]
    children = subprocess.run(["ps", "-o", "pid=", "--ppid", main], capture_output=True, text=True).stdout.split()
    owner = postgres.folder.stat().st_uid
    for pid in (main, *children):
        subprocess.run(["prlimit", "--fsize=0", "--core=0", "--pid", pid], user=owner, capture_output=True)
    eventually(lambda: not (postgres.folder / "data/postmaster.pid").exists())


def acts(node):
    return "counterfoil/receipt" in node.rpc("tools/call", {"name": "act", "arguments": {"at": time.time()}}).text


def test_restarts_a_crash_and_a_full_disk(nodes, postgres):
    faults = [
        (postgres.stop, 0),
        (lambda: postgres.stop("immediate"), LEASE_SECONDS + 1.5),
        (lambda: fill_disk(postgres), 0),
    ]
    with Load(*nodes).running(4) as load:
        for fault, seconds in faults:
            with load.holding(nodes[0]) as (early, release), load.holding(nodes[1]) as (late, _):
                try:
                    fault()
                    release()
                    for node in nodes:
                        refused = node.rpc("tools/call", {"name": "act", "arguments": (unsent := load.action())})
                        assert "storage_unavailable" in refused.text  # as HTTP 503, once the token cannot be checked
                        assert unsent not in node.sent("act")
                    time.sleep(seconds)
                    assert not early.done()
                finally:
                    postgres.start()
                load.goes_on()
                for node in nodes:  # the load may have missed one
                    eventually(partial(acts, node))
                time.sleep(seconds and 1.5)  # each node has looked for dead ones since
            assert (early.result()["isError"], late.result()["isError"]) == (False, False)
    assert not load.judge()["unknown"]
    assert [node for node in nodes if "Traceback" in node.log or "taken to be dead" in node.log] == []


def test_only_the_log_and_the_command_line_say_where_the_database_is(nodes, postgres):
    node, port = nodes[0], f"port {postgres.port}"
    postgres.stop()
    try:
        granted = node.grant(("anyone", "anything"))
        answers = [granted, node.api("GET", "/runs"), node.http.get(f"{node.url}/console/link/{'x' * 40}")]
        assert [(answer.status_code, port in answer.text) for answer in answers] == [(503, False)] * 3
        assert granted.json()["error"] == "temporarily_unavailable"
        assert port in node.cli("audit", "verify").stderr
        eventually(lambda: port in node.log)
    finally:
        postgres.start()
    for node in nodes:
        eventually(partial(acts, node))


def test_a_node_writes_again_once_the_database_is_no_longer_read_only(nodes, postgres):
    name = nodes[0].database_url.rpartition("/")[2]
    postgres.sql("postgres", f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    try:
        postgres.sql("postgres", f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
        eventually(lambda: not acts(nodes[0]) and "read-only transaction" in nodes[0].log)
    finally:
        postgres.sql("postgres", f"ALTER DATABASE {name} RESET default_transaction_read_only")
    for node in nodes:
        eventually(partial(acts, node))


def test_a_connection_that_is_cut_at_commit(nodes, relay):
    load, node = Load(*nodes), nodes[1]
    for fate in FATES:
        relay.cut((intent := load.action())["n"], fate)
        refused = load.send(intent, node=node)
        assert relay.has_cut.wait(10)
        assert (code_of(refused), intent in node.sent("act")) == ("storage_unavailable", False)
        eventually(lambda: node.api("GET", f"/traces/{id_of(refused)}").json().get("status") == "refused")  # noqa: B023
        assert not load.insist(intent)["isError"]  # the key was not used up

        with load.holding(node) as (held, _):
            relay.cut(load.name, fate)  # the source echoes it, so it is in the outcome
        assert relay.has_cut.wait(10)
        assert not held.result()["isError"]
        assert is_replay(load.insist(node.sent("act")[-1]))
    counts = load.judge()
    assert (counts["succeeded"], counts["refused"], counts["unknown"]) == (6, 3, 0)
    assert "Traceback" not in node.log


@pytest.mark.parametrize("fate", FATES)
def test_an_approval_that_is_cut_at_commit_is_sent_at_most_once_and_ends(nodes, relay, fate):
    load, node = Load(*nodes), nodes[1]
    node.patch("act", require_approval=True)
    try:
        waiting = load.send(arguments := load.action(), node=node)
        relay.cut(note := f"Approved, and it {fate}.", fate)
        path = f"/calls/{id_of(waiting)}/approve"
        assert node.api("POST", path, {"note": note}).status_code == 503
        assert relay.has_cut.wait(10)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: each.api("POST", path), nodes))
        eventually(lambda: node.trace(waiting)["status"] in ("succeeded", "refused"), 10)
        sent = sum(each.sent("act").count(arguments) for each in nodes)
        assert (node.trace(waiting)["status"], sent) == (("succeeded", 1) if fate == "lost" else ("refused", 0))
    finally:
        node.ok("DELETE", "/tools/act/overrides")
