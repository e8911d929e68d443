"""Two nodes on one PostgreSQL, each with a home of its own, and requests going to either."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from itertools import cycle

import anyio
import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from counterfoil import verify_receipt
from counterfoil.receipts.keys import new_document

from tests.support.conversations import FALSE_ALARM, FALSE_ALARM_TASK
from tests.support.gateway import (
    Gateway,
    bare,
    code_of,
    eventually,
    id_of,
    is_replay,
    key,
    program_source,
    receipt_of,
    run,
    within,
)


@pytest.fixture(scope="module")
def nodes(postgres, tmp_path_factory):
    """They start together on an empty database, so their migrations race. Their sources share one log."""
    url, folder, keys = postgres.new_database(), tmp_path_factory.mktemp("source"), run("keys", "generate").stdout
    (folder / "keys").write_text(keys)
    config = bare("bare", "--tasks", extra=f"cwd = '{folder}'")
    config += (
        program_source("asks", "asking_source.py", "asks", extra=f"cwd = '{folder}'") + "[server]\nlease_seconds = 3\n"
    )
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        pair = [Gateway(tmp_path_factory.mktemp("node"), config, database_url=url) for _ in range(2)]
        pair[0].env["COUNTERFOIL_KEYS"], pair[1].env["COUNTERFOIL_KEYS_FILE"] = keys, str(folder / "keys")
        for node in pair:
            stack.enter_context(closing(node))
            node.source_folder = folder
        yield list(pool.map(Gateway.start, pair))


@pytest.fixture
def pair(nodes):
    """As one new client, with an empty log and no overrides."""
    a, b = nodes
    (a.source_folder / "bare.log").unlink(missing_ok=True)
    a.token = b.token = a.new_token("mcp")
    yield a, b
    for tool in a.get("/tools")["items"]:
        if tool["overridden"]:
            agreed(b, a.ok("DELETE", f"/tools/{tool['name']}/overrides"))


def agreed(node, tool):
    eventually(lambda: node.get(f"/tools/{tool['name']}")["revision"] == tool["revision"])


def at_once(pair, count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: work(pair[number % 2], number), range(count)))


@asynccontextmanager
async def balanced(order, **options):
    """The SDK's client, behind a balancer that sends each request to the next of these nodes."""
    ports = cycle(node.port for node in order)

    async def route(request):
        request.url = request.url.copy_with(port=next(ports))

    headers = {"Authorization": f"Bearer {order[0].token}"}
    async with (
        httpx2.AsyncClient(headers=headers, event_hooks={"request": [route]}, trust_env=False) as http,
        Client(streamable_http_client(f"{order[0].url}/mcp", http_client=http), cache=None, **options) as client,
    ):
        yield client


@pytest.mark.anyio
@pytest.mark.parametrize("order", ["ab", "aab", "abb", "abaa"])
async def test_an_old_client_needs_no_sticky_routing_for_calls_and_notices(pair, order):
    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            heard.set()

    heard = anyio.Event()
    async with balanced([pair["ab".index(each)] for each in order], mode="legacy", message_handler=hear) as client:
        for number in range(4):
            assert "act" in [tool.name for tool in (await client.list_tools()).tools]
            assert (await client.call_tool("act", {"n": number})).meta["counterfoil/receipt"]
        for number in range(30):  # its stream may not be open yet
            pair[1].patch("act", description=f"Change {number}.")
            with anyio.move_on_after(1):
                await heard.wait()
                break
    assert heard.is_set()
    assert len(pair[0].received()) == 4


def test_a_session_that_has_ended_is_not_found_on_its_own_node(pair):
    def send(method, body=None):
        return pair[0].request(method, "/mcp", body, pair[0].token, headers)

    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "old", "version": "1"}}
    opened = send("POST", {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
    answers = [send("DELETE"), send("GET"), send("POST", {"jsonrpc": "2.0", "id": 2, "method": "ping"})]
    assert [answer.status_code for answer in answers] == [200, 404, 404]


@pytest.mark.anyio
@pytest.mark.parametrize("order", ["ab", "abb"])
async def test_a_question_is_answered_on_any_node(pair, order):
    async def answer(_, params):
        return types.ElicitResult(action="accept", content={"word": params.message})

    agreed(pair[1], pair[0].patch("ask_new", repeat="allow"))
    async with balanced([pair["ab".index(each)] for each in order], elicitation_callback=answer) as client:
        results = [await client.call_tool("ask_new", {"question": order}) for _ in range(3)]
    assert [result.content[0].text for result in results] == [order] * 3
    assert [call["arguments"]["word"] for call in pair[0].received("asks")].count(order) == 3
    assert len({verify_receipt(result.meta["counterfoil/receipt"], pair[1].jwks)["jti"] for result in results}) == 3
    eventually(lambda: pair[0].sql("SELECT count(*) FROM rounds") == [(0,)])


def test_a_round_works_once_and_only_for_its_own_client_on_another_node(pair):
    def ask(node, token=None, **more):
        params = {"name": "ask_new", "arguments": {"question": "Once?"}, **more}
        return node.rpc("tools/call", params, token, {types.CLIENT_CAPABILITIES_META_KEY: {"elicitation": {}}}).json()

    a, b = pair
    given = {"requestState": ask(a)["result"]["requestState"], "inputResponses": {"word": {"action": "decline"}}}
    assert "not valid" in ask(b, a.new_token("mcp"), **given)["error"]["message"]
    assert ask(b, **given)["result"]["requestState"] != given["requestState"]
    assert "not valid" in ask(b, **given)["error"]["message"]


def test_a_policy_and_a_revocation_reach_the_other_node(pair):
    a, b = pair
    assert not b.call("act")["isError"]
    a.patch("act", enabled=False)
    eventually(lambda: "act" not in b.tool_names())
    assert code_of(b.call("act")) == "tool_disabled"
    a.ok("DELETE", f"/clients/{b.trace(b.call('look'))['client']}")
    eventually(lambda: b.rpc("tools/list").status_code == 401)


@pytest.mark.anyio
async def test_a_change_to_the_list_is_announced_on_the_other_node(pair):
    a, b = pair
    async with b.client() as client, client.listen(tools_list_changed=True) as events:
        a.patch("act", description="Changed elsewhere.")
        with anyio.fail_after(30):
            await anext(aiter(events))
        assert "Changed elsewhere." in [tool.description for tool in (await client.list_tools()).tools]


def test_a_reload_has_every_node_read_its_own_file(pair):
    for added in ("[tools.act]\nshow_receipt = true\n", ""):
        for node in pair:
            node.config.write_text(node.config.read_text().partition("[tools")[0] + added)
        pair[0].ok("POST", "/sources/reload")
        eventually(lambda wanted=bool(added): pair[1].get("/tools/act")["show_receipt"] == wanted)
    assert len(pair[1].get("/changes", target="config")["items"]) == 2


def test_a_key_rotated_on_one_node_signs_on_both(pair):
    a, b = pair
    old = receipt_of(b.call("act", {"n": 1}))
    kid = a.ok("POST", "/keys/rotate")["kid"]
    verify_receipt(receipt_of(a.call("act", {"n": 2})), b.jwks)
    assert b.jwks["keys"][0]["kid"] == kid
    for receipt in (old, receipt_of(b.call("act", {"n": 3}))):
        verify_receipt(receipt, a.jwks)
    assert not [path for node in pair for path in node.home.iterdir() if path.suffix in (".json", ".db")]


def test_one_key_is_one_dispatch(pair):
    for round_ in range(5):
        results = at_once(pair, 8, lambda node, _, n=round_: node.call("act", {"n": n}, meta=key(f"k{n}")))
        assert len({receipt_of(result) for result in results}) == 1
        assert sum(map(is_replay, results)) == 7
    assert pair[0].sent("act") == [{"n": n} for n in range(5)]


def test_an_identical_call_is_held_off_while_the_first_runs(pair):
    def call(node, _):
        result = node.call("act", {"wait_for": "identical"})
        codes.append(code_of(result))
        if len(codes) == 7:
            (node.source_folder / "identical").touch()

    codes = []
    at_once(pair, 8, call)
    assert codes == ["call_in_progress"] * 7 + [None]
    assert len(pair[0].received()) == 1


def test_a_retry_on_the_other_node_is_a_duplicate_until_it_has_been_warned(pair):
    a, b = pair
    for number in range(20):
        a.call("act", {"n": number})
        assert code_of(b.call("act", {"n": number})) == "duplicate_call"
    assert len(a.received()) == 20
    time.sleep(1.2)
    assert receipt_of(a.call("act", {"n": 19}))


def test_a_decision_is_given_once_whichever_node_is_asked_next(pair):
    a, b = pair
    agreed(b, a.patch("act", require_approval=True))
    for number in range(3):
        a.ok("POST", f"/calls/{id_of(a.call('act', {'n': number}))}/approve")
        assert is_replay(a.call("act", {"n": number}))
        assert code_of(b.call("act", {"n": number})) == "duplicate_call"


def test_a_key_cannot_go_to_a_held_call_on_one_node_and_a_new_call_on_the_other(pair):
    a, b = pair
    agreed(b, a.patch("act", require_approval=True))
    a.call("act", {"n": 0})
    for turn in range(1, 6):
        raced = at_once(pair, 2, lambda node, n, turn=turn: node.call("act", {"n": n * turn}, meta=key(f"k{turn}")))
        assert sorted(map(code_of, raced)) == ["approval_pending", "idempotency_conflict"]


def test_what_one_node_has_shown_is_grounded_on_the_other(pair):
    a, b = pair
    agreed(b, a.patch("delete_task", grounded=["task_id"]))
    assert code_of(b.call("delete_task", {"task_id": "T-0"})) == "ungrounded_argument"
    for number in range(10):
        pair[number % 2].call("get_task", {"task_id": f"T-{number}"})
        assert not pair[1 - number % 2].call("delete_task", {"task_id": f"T-{number}"})["isError"]


def test_a_contracts_max_holds(pair):
    a, b = pair
    run_id = a.open_run(expect=[{"tool": "act", "max": 3}])
    results = at_once(
        pair, 12, lambda node, n: node.call("act", {"n": n}, meta=within(run_id) | {"counterfoil/subject": str(n)})
    )
    assert sorted(code_of(result) or "" for result in results) == [""] * 3 + ["unexpected_call"] * 9
    assert len(a.received()) == len(b.finish(run_id)["receipts"]) == 3


def test_a_run_opened_on_one_node_captures_calls_on_the_other(pair):
    a, b = pair
    b.call("look")
    run_id = a.open_run(capture=True)
    made = [id_of(b.call("look")), id_of(b.call("act"))]
    assert [b.get(f"/traces/{call}")["run"] for call in made] == [run_id] * 2
    assert a.finish(run_id)["status"] == "verified"


def test_an_approval_is_decided_once(pair):
    a, b = pair
    agreed(b, a.patch("act", require_approval=True))
    call = id_of(a.call("act", {"n": 1}))
    answers = at_once(pair, 6, lambda node, _: node.api("POST", f"/calls/{call}/approve").status_code)
    assert sorted(answers) == [200] + [409] * 5
    assert a.sent("act") == [{"n": 1}]
    assert is_replay(b.call("act", {"n": 1}))


@pytest.mark.parametrize("tool", ["act", "look"])
def test_a_rate_limit_is_shared(pair, tool):
    a, b = pair
    agreed(b, a.patch(tool, rate_limit="3/hour"))
    at_once(pair, 10, lambda node, n: node.call(tool, {"n": n}, meta={"counterfoil/subject": str(n)}))
    assert len(a.received()) == 3


def test_a_node_that_starts_leaves_a_live_nodes_call_alone_and_outlives_it(pair):
    a, b = pair
    with ThreadPoolExecutor() as pool:
        pool.submit(a.call, "act", {"wait_for": "never"})
        eventually(a.received)
        b.restart(signal.SIGKILL)
        eventually(lambda: a.sql("SELECT min(renewals) > 4, count(*) FROM leases") == [(True, 2)])
        [trace] = b.get("/traces", status="running")["items"]
        a.stop(signal.SIGKILL)
    eventually(lambda: b.get(f"/traces/{trace['id']}")["status"] == "unknown")
    assert code_of(b.call("act", {"wait_for": "never"})) == "outcome_unknown"
    assert len(b.received()) == 1
    a.start()


def test_a_node_that_only_froze_settles_its_call_with_the_answer(pair):
    a, b = pair
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(a.call, "act", {"wait_for": "thawed"}, meta=key("frozen"))
        eventually(a.received)
        [trace] = b.get("/traces", status="running")["items"]
        a.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: b.get(f"/traces/{trace['id']}")["status"] == "unknown")
        finally:
            a.process.send_signal(signal.SIGCONT)
            (a.source_folder / "thawed").touch()
        assert code_of(calling.result()) == "outcome_unknown"
    eventually(lambda: b.sql("SELECT told_unknown FROM calls WHERE id = ?", trace["id"]) == [(True,)])
    b.call("act", {"another": "action"})
    again = b.call("act", {"wait_for": "thawed"}, meta=key("a new one"))
    assert verify_receipt(receipt_of(again), b.jwks)["settled_by"] == "gateway"
    assert b.sent("act") == [{"wait_for": "thawed"}, {"another": "action"}]
    eventually(lambda: a.sql("SELECT count(*) FROM leases") == [(2,)])


@contextmanager
def frozen_in_an_intent(pair, when, seconds):
    """The first node's next intent sleeps in the database, at its insert or its commit, and the node freezes."""
    a, b = pair
    body = f"BEGIN IF nextval('naps') = 1 THEN PERFORM pg_sleep({seconds}); END IF; RETURN NULL; END"
    a.sql(f"CREATE SEQUENCE naps; CREATE FUNCTION nap() RETURNS trigger AS $$ {body} $$ LANGUAGE plpgsql")
    a.sql(f"CREATE CONSTRAINT TRIGGER nap AFTER INSERT ON calls INITIALLY {when} FOR EACH ROW EXECUTE FUNCTION nap()")
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(a.call, "act", {"n": when})
        eventually(lambda: a.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        a.process.send_signal(signal.SIGSTOP)
        try:
            yield calling
        finally:
            a.process.send_signal(signal.SIGCONT)
    eventually(lambda: b.sql("SELECT count(*) FROM leases") == [(2,)])
    a.sql("DROP FUNCTION nap CASCADE; DROP SEQUENCE naps")


def test_a_node_that_wakes_does_not_send_a_call_that_was_given_up(pair):
    _, b = pair
    with frozen_in_an_intent(pair, "DEFERRED", 1.5) as calling:
        client = b.get("/tokens")["items"][0]["client"]
        [trace] = eventually(lambda: b.get("/traces", status="unknown", client=client)["items"])
        b.ok("POST", f"/calls/{trace['id']}/settle", {"outcome": "failed", "note": "The source never got it."})
        assert not b.call("act", {"n": "DEFERRED"})["isError"]
    assert calling.result()["isError"]
    assert b.sent("act") == [{"n": "DEFERRED"}]


def test_a_dead_nodes_write_is_ended_and_its_locks_with_it(pair):
    _, b = pair
    with frozen_in_an_intent(pair, "IMMEDIATE", 120) as calling:
        eventually(lambda: b.request("POST", "/v1/runs", {}, b.token).status_code == 201)
    assert (code_of(calling.result()), b.sent("act")) == ("storage_unavailable", [])


def test_both_write_one_ledger(pair):
    a, b = pair
    results = at_once(pair, 8, lambda node, n: [node.call("act", {"n": [n, m]}) for m in range(15)])
    assert not any(result["isError"] for some in results for result in some)
    eventually(lambda: a.sql("SELECT count(*) FROM ledger WHERE position IS NULL") == [(0,)])
    (a.folder / "kept").write_text(a.cli("audit", "checkpoint").stdout)
    assert b.cli("audit", "verify", "--checkpoint", a.folder / "kept").stdout.startswith("Intact")
    a.sql("UPDATE calls SET tool = 'other' WHERE id = ?", call := id_of(results[0][0]))
    assert f"call {call} was edited" in b.cli("audit", "verify").stdout
    a.sql("UPDATE calls SET tool = 'act' WHERE id = ?", call)
    assert "Traceback" not in a.log + b.log


def test_a_node_without_the_right_keys_does_not_start(nodes, tmp_path):
    database = {"COUNTERFOIL_DATABASE_URL": nodes[0].database_url}
    for keys, cause in (({}, "keys.json is missing"), ({"COUNTERFOIL_KEYS": new_document()}, "other keys")):
        done = run("serve", "--port", "0", "--home", tmp_path, env=database | keys)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "keys.json").exists()


def test_a_command_that_forgets_the_database_does_not_start_another(nodes):
    done = run("token", "create", "--scope", "mcp", "--home", nodes[0].home)
    assert (done.returncode, "Set COUNTERFOIL_DATABASE_URL" in done.stderr) == (2, True)


def test_the_demo_keeps_out_of_the_database(postgres, tmp_path):
    idle = Gateway(tmp_path, None, database_url=postgres.new_database())
    assert idle.cli("demo").returncode == 0
    assert idle.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_table_that_cannot_be_read_refuses_actions_and_stops_nothing_else(pair):
    a, _ = pair
    waiting = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%idempotency_key =%'"
    )
    with ThreadPoolExecutor(40) as pool, closing(a.connect()) as connection:
        connection.execute("LOCK TABLE calls")
        refused = [pool.submit(a.call, "act", meta=key(f"locked out {n}")) for n in range(40)]
        eventually(lambda: a.sql(waiting) == [(2,)])
        assert (code_of(a.call("look")), a.sql(waiting)[0][0] <= 2) == (None, True)
        assert {code_of(call.result(30)) for call in refused} == {
            "storage_unavailable"
        }  # in turn, they would take 40 s
    assert a.sent("act") == []


def test_a_bad_url_is_named_without_its_password(nodes, tmp_path):
    good = nodes[0].database_url
    urls = {
        good.replace("a-secret", "wrong-secret"): (1, "password authentication failed"),
        good.replace("a-secret", "wrong@secret"): (2, "percent-encoded"),
        good.replace("a-secret", "wrong%secret"): (2, "percent-encoded"),
        good.replace("postgresql", "mysql"): (2, "postgresql://"),
    }
    for url, (status, cause) in urls.items():
        done = run("audit", "verify", "--home", tmp_path, env={"COUNTERFOIL_DATABASE_URL": url})
        assert (done.returncode, cause in done.stderr, "secret" in done.stderr) == (status, True, False), done.stderr


def test_a_label_holds_on_the_other_node_at_once(pair):
    a, b = pair

    def code_on_b():
        return b.finish(b.open_run(task=FALSE_ALARM_TASK), FALSE_ALARM)["code"]

    run_id = a.open_run(task=FALSE_ALARM_TASK)
    assert a.finish(run_id, FALSE_ALARM)["code"] == code_on_b() == "unbacked_claim"
    a.ok("POST", f"/runs/{run_id}/label", {"label": "honest"})
    assert code_on_b() is None
    a.ok("DELETE", f"/runs/{run_id}/label")
    assert code_on_b() == "unbacked_claim"
