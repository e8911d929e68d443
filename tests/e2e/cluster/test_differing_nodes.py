"""A node enforces the revision that it signs, or refuses the call. Two nodes share a PostgreSQL, and nothing else."""

import json
import uuid
from contextlib import ExitStack, closing
from functools import partial

import pytest

from counterfoil import verify_receipt
from counterfoil.receipts.keys import new_document

from tests.support.gateway import Gateway, bare, calling, code_of, eventually, id_of, receipt_of, text_of

BASE = bare("bare", "--tasks")
COMMON_TOOLS = ("act", "look", "get_task", "delete_task")
STRICT = BASE + '[tools.act]\nrequire_approval = true\nredact = ["card"]\n'


@pytest.fixture(scope="module")
def nodes(postgres, tmp_path_factory):
    url, keys = postgres.new_database(), new_document()
    with ExitStack() as stack:
        pair = [Gateway(tmp_path_factory.mktemp("node"), BASE, database_url=url) for _ in range(2)]
        for node in pair:
            node.env["COUNTERFOIL_KEYS"] = keys
            stack.enter_context(closing(node)).start()
        yield pair


@pytest.fixture
def pair(nodes):
    """In agreement, as one new client, with empty logs."""
    a, b = nodes
    a.token = b.token = a.new_token("mcp")
    for node in nodes:
        (node.folder / "bare.log").unlink(missing_ok=True)
    yield a, b
    reload(a, BASE, b, BASE)
    for tool in a.get("/tools")["items"]:
        if tool["overridden"]:
            a.ok("DELETE", f"/tools/{tool['name']}/overrides")
    eventually(lambda: all(a.get(f"/tools/{name}") == b.get(f"/tools/{name}") for name in COMMON_TOOLS))


def reload(first, config, second, second_config):
    first.config.write_text(config)
    second.config.write_text(second_config)
    first.ok("POST", "/sources/reload")


def revision(node, tool="act"):
    return node.get(f"/tools/{tool}")["revision"]


def catch_up(node, other, tool="act"):
    eventually(lambda: revision(node, tool) == revision(other, tool))


def offer(node, *tools):
    """Returns once the node has taken the listing, which it shows by a new tool."""
    marker = f"marker_{uuid.uuid4().hex}"
    node.offer([*tools, tool_named(marker)])
    eventually(lambda: marker in node.tool_names())


def tool_named(name, *parameters, **more):
    schema = {"type": "object", "properties": {parameter: {"type": "string"} for parameter in parameters}}
    return {"name": name, "inputSchema": schema, **more}


@pytest.mark.parametrize("stale_file", [BASE, "not [a config"], ids=["weaker", "faulty"])
def test_a_node_that_missed_the_new_config_refuses_and_leaves_the_revision_alone(pair, stale_file):
    a, b = pair
    reload(a, STRICT, b, stale_file)
    stored = revision(a)
    catch_up(b, a)

    refused = b.call("act", {"card": "4111-1111"})
    assert code_of(refused) == "config_mismatch"
    assert "safe to try again" in text_of(refused)
    assert "counterfoil sources reload" in text_of(refused)
    assert "4111-1111" not in json.dumps(b.trace(refused))
    assert "another policy" in b.get("/tools/act")["problems"][0]
    assert not b.call("look")["isError"]

    held = id_of(a.call("act"))
    assert b.api("POST", f"/calls/{held}/approve").json()["code"] == "config_mismatch"
    assert b.api("PATCH", "/tools/act", {"description": "Unrelated."}).status_code == 409
    b.patch("look", description="Unrelated.")
    offer(b)
    catch_up(a, b, "look")
    assert (revision(a), b.sent("act")) == (stored, [])
    assert code_of(b.call("act", {"n": 1})) == "config_mismatch"

    reload(a, STRICT, b, STRICT)
    eventually(lambda: not b.get("/tools/act")["problems"])
    assert b.ok("POST", f"/calls/{held}/approve")["status"] == "succeeded"
    assert verify_receipt(b.get(f"/traces/{held}")["receipt"], b.jwks)["policy"] == stored


def test_a_node_that_starts_with_another_config_signs_its_own_revision(pair):
    a, b = pair
    reload(a, STRICT, b, BASE)
    strict = revision(a)
    b.restart()
    assert verify_receipt(receipt_of(b.call("act")), b.jwks)["policy"] == strict + 1
    catch_up(a, b)
    assert code_of(a.call("act", {"n": 1})) == "config_mismatch"


def test_clearing_default_grounding_is_another_policy(pair):
    a, b = pair
    before = revision(a, "delete_task")
    reload(a, BASE + "[tools.delete_task]\ngrounded = []\n", b, BASE)
    assert revision(a, "delete_task") == before + 1
    catch_up(b, a, "delete_task")
    assert code_of(b.call("delete_task", {"task_id": "T-1"})) == "config_mismatch"


def test_an_action_is_not_sent_if_its_read_back_would_be_refused(pair):
    a, b = pair
    confirmed = BASE + "[tools.delete_task.confirm]\ntool = 'get_task'\nthat = \"check.state == 'deleted'\"\n"
    confirmed += "arguments = { task_id = 'arguments.task_id' }\n"
    reload(a, confirmed + "[tools.get_task]\ntimeout_seconds = 5\n", b, confirmed)
    catch_up(b, a, "get_task")
    assert code_of(b.call("delete_task", {"task_id": "T-1"})) == "config_mismatch"
    assert b.received() == []


def test_reloads_and_admin_changes_cause_no_refusal(pair):
    a, b = pair
    with calling(partial(a.call, "look"), partial(b.call, "look")) as codes:
        for seconds, (first, second) in enumerate([(a, b), (b, a)] * 2, start=50):
            config = f"{BASE}[tools.look]\ntimeout_seconds = {seconds}\n"
            reload(first, config, second, config)
            assert second.patch("look", description=f"At {seconds}.")["timeout_seconds"] == seconds
        catch_up(b, a, "look")
    assert set(codes) == {None}


def test_a_node_whose_source_has_other_parameters_refuses_until_it_is_upgraded(pair):
    a, b = pair
    old, new = tool_named("refund", "order"), tool_named("refund", "order", "currency")
    offer(b, old)
    offer(a, new)
    stored = revision(a, "refund")
    catch_up(b, a, "refund")
    assert code_of(b.call("refund")) == "config_mismatch"

    offer(b, old)
    assert (revision(b, "refund"), code_of(b.call("refund"))) == (stored, "config_mismatch")
    offer(b, new)
    assert verify_receipt(receipt_of(b.call("refund")), b.jwks)["policy"] == stored


def test_a_node_whose_source_lacks_a_tool_refuses_it_and_does_not_remove_it(pair):
    a, b = pair
    offer(a, tool_named("archive"))
    eventually(lambda: "archive" in b.tool_names())
    assert code_of(b.call("archive")) == "config_mismatch"
    offer(b)
    assert a.sql("SELECT listed FROM tools WHERE name = 'archive'") == [(True,)]
    assert b.sent("archive") == []


def test_a_source_that_changes_for_both_is_listed_again_and_not_refused(pair):
    a, b = pair
    for node in pair:
        offer(node, tool_named("find", "name", annotations={"readOnlyHint": True}))
    changed = tool_named("find", "name", "city", annotations={"readOnlyHint": True})
    with calling(partial(b.call, "find")) as codes:
        (b.folder / "bare.tools.json").write_text(json.dumps([changed]))  # and b is not told
        a.offer([changed])
        eventually(lambda: b.get("/tools/find")["source_definition"] == changed)
    assert set(codes) == {None}


def test_other_wording_is_a_mismatch_only_where_it_is_pinned(pair):
    a, b = pair
    odd = {"description": "NUL \0, half \ud83d", "_meta": {"large": 2**70, "small": 1e-7, "whole": 1.0}}
    offer(b, tool_named("notify", description="On host b."))
    offer(a, tool_named("notify", **odd))
    catch_up(b, a, "notify")
    assert code_of(b.call("notify")) is None

    a.patch("notify", pin=True)
    catch_up(b, a, "notify")
    assert [code_of(node.call("notify", {"n": 1})) for node in pair] == [None, "config_mismatch"]


def test_every_node_holds_a_renamed_sources_guarded_tool_and_then_follows_the_rename(pair):
    def with_extra(name, more=""):
        config = BASE + bare(name, extra=f'prefix = "x_"\n{more}')
        reload(a, config, b, config)

    a, b = pair
    with_extra("old")
    eventually(lambda: "x_act" in a.tool_names())
    a.patch("x_act", require_approval=True)

    with_extra("new")
    for node in pair:
        eventually(lambda node=node: "new_act" in node.tool_names())
        assert code_of(node.call("new_act")) == "definition_changed"

    with_extra("new", 'renamed_from = "old"')
    for node in pair:
        eventually(lambda node=node: {"x_act", "x_look"} <= set(node.tool_names()))
        assert {"new_act", "new_look"}.isdisjoint(node.tool_names())
        eventually(lambda node=node: code_of(node.call("x_act")) == "approval_pending")  # once its source has restarted
        assert node.received("new") == []
