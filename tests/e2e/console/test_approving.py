"""Deciding a call in Chromium: from a notice's link on a phone, with the record as it is now."""

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.console import PASSWORD, PHONE, fits_a_phone, new_name, page, press, send_twice, sign_in  # noqa: F401
from tests.support.gateway import id_of

pytestmark = pytest.mark.anyio

CONFIG = """
[sources.tracker]
python = "counterfoil.example.tracker"

[tools.delete_task]
require_approval = true
preview = { tool = "get_task", arguments = { task_id = "arguments.task_id" } }
"""


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(CONFIG)


def hold_a_delete(gateway, title=None):
    task = gateway.call("create_task", {"title": title or new_name()})["structuredContent"]["id"]
    return task, id_of(gateway.call("delete_task", {"task_id": task}))


@pytest.mark.parametrize("way", ["password", "link", "link that names the page"])
async def test_a_link_to_an_approval_opens_it_on_a_phone_after_sign_in(gateway, page, way):
    _, call = hold_a_delete(gateway, "long " * 90 + new_name())
    name = new_name() + "-" + "x" * 40
    path = f"/console/approvals/{call}"
    await page.set_viewport_size(PHONE)
    if way == "password":
        gateway.cli("operator", "create", name, "--scope", "calls:decide", "--password-stdin", stdin=PASSWORD)
        await page.goto(gateway.url + path)
        await page.get_by_label("Name").fill(name)
        await page.get_by_label("Password").fill(PASSWORD)
        await press(page, "Sign in")
    else:
        link = gateway.ok("POST", "/operators", {"name": name, "scope": "calls:decide"})["link"]
        if way == "link":
            await page.goto(gateway.url + path)
        await page.goto(link if way == "link" else f"{link}?next={path}")

    assert page.url == gateway.url + path
    assert await fits_a_phone(page)
    await send_twice(page, "Approve")
    await expect(page.get_by_role("status")).to_contain_text("Approved, and the call succeeded")
    assert [decision["actor"] for decision in gateway.get(f"/traces/{call}")["decisions"]] == [name]


async def test_the_record_is_fetched_again_and_its_change_is_marked(gateway, page):
    task, call = hold_a_delete(gateway, "A scratch note")
    await sign_in(page, gateway, at=f"approvals/{call}")
    await expect(page.get_by_role("article")).to_contain_text("A scratch note")
    await expect(page.get_by_role("alert")).to_have_count(0)

    gateway.call("update_task", {"task_id": task, "title": "The only backup"})
    for path in ("approvals", f"approvals/{call}", f"traces/{call}"):
        await page.goto(f"{gateway.url}/console/{path}")
        await expect(page.locator(".alarm .removed")).to_contain_text("A scratch note")
        await expect(page.locator(".alarm .added")).to_contain_text("The only backup")
    printed = gateway.cli("calls", "list").stdout
    assert printed.index("The only backup") < printed.index("CHANGED FROM") < printed.index("A scratch note")
    assert gateway.cli("traces", "show", call).returncode == 0
    gateway.ok("POST", f"/calls/{call}/deny", {})


async def test_approving_while_the_tool_is_off_keeps_the_call_and_the_note(gateway, page):
    _, call = hold_a_delete(gateway)
    await sign_in(page, gateway, at="approvals")
    gateway.patch("delete_task", enabled=False)
    await page.get_by_label("Note").first.fill("Its owner agreed.")
    await press(page, "Approve")
    await expect(page.get_by_role("alert")).to_contain_text("is switched off, so the call is still waiting")

    gateway.patch("delete_task", enabled=True)
    await press(page, "Approve")
    trace = gateway.get(f"/traces/{call}")
    assert (trace["status"], trace["decisions"][0]["note"]) == ("succeeded", "Its owner agreed.")


async def test_a_note_outlives_the_session_in_which_it_was_typed(gateway, page):
    _, call = hold_a_delete(gateway)
    await sign_in(page, gateway, at=f"approvals/{call}")
    await page.get_by_label("Note").fill("Not this one.")
    await page.context.clear_cookies()
    await press(page, "Deny")
    await expect(page.get_by_role("alert")).to_contain_text("You are signed out.")

    name = await sign_in(await page.context.new_page(), gateway)
    await press(page, "Continue")
    await expect(page.get_by_role("alert")).to_contain_text(f"You are now {name}.")
    assert gateway.get(f"/traces/{call}")["status"] == "awaiting_approval"
    await press(page, "Send it again")
    [decision] = gateway.get(f"/traces/{call}")["decisions"]
    assert (decision["kind"], decision["actor"], decision["note"]) == ("deny", name, "Not this one.")
