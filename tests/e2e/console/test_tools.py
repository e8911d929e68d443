"""Guarding a tool and editing its policy, in Chromium."""

import json

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.console import fits_a_phone, go, page, press, send_twice, sign_in  # noqa: F401
from tests.support.gateway import code_of, id_of, key

pytestmark = pytest.mark.anyio

CONFIG = """
[sources.tracker]
python = "counterfoil.example.tracker"

[tools.create_task]
rules = [{ when = 'client == "intern"', then = "deny" }]

[tools.update_task]
description = "From the file."
timeout_seconds = 5
rate_limit = "100/minute"
defaults = { status = "done" }
preview = { tool = "get_task", arguments = { task_id = "arguments.task_id" } }
"""
LOOK_UP = {"tool": "get_task", "arguments": {"task_id": "arguments.task_id"}}


@pytest.fixture(scope="module")
def tracker(serve_shared):
    return serve_shared(CONFIG)


@pytest.fixture
def gateway(tracker):
    yield tracker
    for tool in tracker.get("/tools")["items"]:
        if tool["overridden"]:
            tracker.ok("DELETE", f"/tools/{tool['name']}/overrides")


async def test_an_admin_guards_a_delete_from_the_draft_without_typing(gateway, page):
    draft = gateway.get("/tools/delete_task/draft")
    revision = gateway.get("/tools/delete_task")["revision"]
    await sign_in(page, gateway, at="tools/delete_task")
    await expect(page.get_by_role("region", name="Its guards now")).to_contain_text("unguarded")
    await expect(page.get_by_label("Refuse made-up ids")).to_be_checked()
    await expect(page.get_by_label("Ask a person first")).not_to_be_checked()
    assert await fits_a_phone(page)
    await page.get_by_label("with a field that marks it as deleted").check()
    await send_twice(page, "Add these guards")

    guards = page.get_by_role("region", name="Its guards now")
    await expect(guards).to_contain_text("calls get_task with the call's task_id")
    await expect(guards).to_contain_text("only if the record's status is “deleted”")
    tool = gateway.get("/tools/delete_task")
    assert {name: tool[name] for name in draft["policy"]} == draft["policy"] != {}
    assert tool["revision"] == revision + 1
    assert code_of(gateway.call("delete_task", {"task_id": "T-1"})) == "ungrounded_argument"
    gateway.call("list_tasks")
    assert gateway.trace(gateway.call("delete_task", {"task_id": "T-1"}))["confirmed"]


@pytest.mark.parametrize("tool", ["delete_task", "create_task"])
async def test_every_example_on_a_tools_page_can_be_saved(gateway, page, tool):
    await sign_in(page, gateway, at=f"tools/{tool}")
    fields = page.locator("[data-preview] [placeholder]:not([placeholder=''])")
    examples = await fields.evaluate_all("fields => fields.map(field => [field.name, field.placeholder])")
    assert {"confirm", "fixed", "defaults"} <= dict(examples).keys()
    for name, example in examples:
        await page.locator(f"#{name}").fill(example)
    await press(page, "Save")
    await expect(page.get_by_role("status")).to_contain_text("Saved.")
    assert set(gateway.get(f"/tools/{tool}")["overridden"]) == dict(examples).keys()


async def test_a_rule_with_no_read_back_is_not_called_confirmed(gateway, page):
    gateway.patch("create_task", confirm={"that": "result.id"})
    call = id_of(gateway.call("create_task", {"title": "One"}))
    await sign_in(page, gateway, at="tools?search=create_task")
    await expect(page.locator("tbody .tag")).to_have_text(["rules", "result checked"])
    await page.goto(f"{gateway.url}/console/traces/{call}")
    await expect(page.locator(".timeline")).to_contain_text("Nothing was read back.")


async def test_a_change_that_breaks_another_tool_is_saved_only_after_a_warning(gateway, page):
    gateway.patch("delete_task", confirm={"that": "check.status == 'deleted'", **LOOK_UP})
    await sign_in(page, gateway, at="tools")
    await page.get_by_role("switch", name="get_task: enabled").click()
    await expect(page.get_by_role("alert")).to_contain_text("delete_task will have an unknown outcome")
    await go(page, "Leave it as it is")

    await page.get_by_label("Require a receipt").check()
    await press(page, "Save")
    await expect(page.get_by_role("alert")).to_contain_text("delete_task will be put on hold")
    await expect(page.get_by_role("alert")).to_contain_text("update_task will show its approvers no record")
    assert gateway.get("/tools/get_task")["overridden"] == []
    await send_twice(page, "Save anyway")
    assert gateway.get("/tools/get_task")["overridden"] == ["require_receipt"]
    assert gateway.get("/tools/delete_task")["on_hold"]


async def test_an_emptied_field_has_no_value_until_its_override_is_dropped(gateway, page):
    empty = {"description": None, "timeout_seconds": 60, "rate_limit": None, "defaults": {}, "preview": None}
    before = gateway.get("/tools/update_task")
    await sign_in(page, gateway, at="tools/update_task")
    for name in empty:
        await page.locator(f"#{name}").fill("")
    await send_twice(page, "Save")
    after = gateway.get("/tools/update_task")
    assert {name: after[name] for name in empty} == empty

    for name in empty:
        await page.get_by_label(f"Drop the override of {name}").check()
    await press(page, "Save")
    assert gateway.get("/tools/update_task") | {"revision": 0} == before | {"revision": 0}


async def test_a_null_is_refused_by_name_and_stays_in_the_form(gateway, page):
    typed = json.dumps({"title": None})
    await sign_in(page, gateway, at="tools/update_task")
    await page.get_by_label("Fixed values").fill(typed)
    await press(page, "Save")
    await expect(page.get_by_role("alert")).to_contain_text("title has a null")
    await expect(page.get_by_label("Fixed values")).to_have_value(typed)


async def test_after_a_conflict_the_edit_is_kept_beside_the_other_admins(gateway, page):
    await sign_in(page, gateway, at="tools/update_task")
    await page.get_by_label("Rate limit").fill("5/minute")
    await page.get_by_label("Pin its definition").check()
    gateway.patch("update_task", description="Theirs", require_approval=True)
    await press(page, "Save")
    await expect(page.get_by_role("alert")).to_contain_text("Conflict")
    await press(page, "Save")
    tool = gateway.get("/tools/update_task")
    assert tool["overridden"] == ["description", "pin", "rate_limit", "require_approval"]
    assert (tool["description"], tool["rate_limit"], tool["require_approval"]) == ("Theirs", "5/minute", True)


async def test_a_rule_is_tried_added_shown_where_it_decides_and_removed(gateway, page):
    for title in ("Safe", "Risky"):
        gateway.call("create_task", {"title": title})
    await sign_in(page, gateway, at="tools/create_task")
    await page.get_by_label("When", exact=True).fill("arguments.titel == 'Risky'")
    await page.get_by_label("Reason").fill("Ask <b>first</b>.")
    await press(page, "Add the rule")
    await expect(page.get_by_role("alert")).to_contain_text("titel")
    await page.get_by_label("When", exact=True).fill("arguments.title == 'Risky'")
    await press(page, "Try it on recent calls")
    await expect(page.get_by_role("status")).to_contain_text("0 denied, 1 held for approval")
    assert len(gateway.get("/tools/create_task")["rules"]) == 1
    await send_twice(page, "Add the rule")
    assert await fits_a_phone(page)

    await page.get_by_label("Rate limit").fill("50/minute")
    await press(page, "Save")
    said = "Hold it for approval when title is 'Risky'. Ask <b>first</b>."
    await expect(page.locator(".rules li")).to_contain_text(['Deny it when the client is "intern".', said])
    held = id_of(gateway.call("create_task", {"title": "Risky"}, meta=key("again")))
    for path in ("approvals", f"approvals/{held}", f"traces/{held}"):
        await page.goto(f"{gateway.url}/console/{path}")
        await expect(page.locator(".ruling")).to_contain_text(f"A rule decided: {said}")

    await page.goto(f"{gateway.url}/console/tools/create_task")
    await press(page, "Try without rule 1")
    await expect(page.get_by_role("status")).to_contain_text("0 denied, 0 held for approval")
    await send_twice(page, "Remove rule 1")
    assert [rule["layer"] for rule in gateway.get("/tools/create_task")["rules_by_layer"]] == ["tools.create_task"]
