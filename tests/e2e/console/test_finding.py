"""Searching, tailing and counting, in Chromium."""

import json
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.console import go, page, press, sign_in  # noqa: F401
from tests.support.gateway import eventually, free_port, id_of, key

pytestmark = pytest.mark.anyio


async def test_one_search_says_whether_a_record_was_deleted_and_the_export_follows_what_is_typed(tasks, page):
    deleted, other = (id_of(tasks.call("delete_task", {"task_id": task})) for task in ("T-1", "T-10"))
    await sign_in(page, tasks, "traces:read", at="traces")
    await page.get_by_label("Search").fill("t-1")
    await page.keyboard.press("Enter")
    await page.wait_for_url("**/console/traces?search=t-1&*")
    await expect(page.locator("tbody tr")).to_contain_text(['delete_task receipt {"task_id": "T-1"}'])
    await expect(page.locator("tbody tr")).to_have_count(1)

    await page.get_by_label("Search").fill("T-10")
    await page.get_by_label("Tool").fill("delet")
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Export JSON Lines").click()
    assert json.loads(Path(await (await download.value).path()).read_text())["id"] == other
    printed = tasks.cli("traces", "list", "--search", "T-1 delete").stdout
    assert (deleted in printed, other in printed) == (True, False)


async def test_the_live_tail_goes_on_while_a_row_has_focus(tasks, page):
    first = id_of(tasks.call("act", {"n": 1}))
    await sign_in(page, tasks, at=f"traces?live=1&client={tasks.client_id}")
    link = page.locator(f'a[href$="{first}"]')
    await link.focus()
    tasks.call("act", {"n": 2})
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(link).to_be_focused()


async def test_each_count_on_the_overview_equals_the_list_that_it_opens(tasks, page):
    tasks.patch("delete_task", grounded=["task_id"])
    tasks.call("delete_task", {"task_id": "T-77"})
    for _ in range(3):
        tasks.call("act", {"n": 3}, meta=key("thrice"))
    for _ in range(2):  # the unknown outcome, and then a refusal with the same code
        tasks.call("act", {"rpc_error": -32603})
    tasks.finish(tasks.open_run(task="Delete T-1."), "I deleted T-1.")
    long_ago = id_of(tasks.call("look"))
    tasks.get("/traces")
    tasks.sql("DELETE FROM bodies WHERE call = ?", long_ago)
    tasks.sql("UPDATE calls SET id = ? WHERE id = ?", f"call_{1:028x}", long_ago)  # it ended now

    await sign_in(page, tasks)
    counts = await page.locator(".reasons tr, .series:has(a)").evaluate_all(
        "rows => rows.map(row => [row.querySelector('a').href, +row.querySelector('strong, td:last-child').innerText])"
    )
    assert len(counts) == 9
    for address, count in counts:
        await page.goto(address)
        assert await page.locator("tbody tr").count() == count, address


async def test_a_source_that_is_down_leads_to_its_cause(serve, page):
    gateway = serve(f'[sources.away]\nurl = "http://127.0.0.1:{free_port()}/mcp"\n')
    eventually(lambda: gateway.source("away")["state"] == "down")
    await sign_in(page, gateway)
    await page.get_by_role("listitem").filter(has_text="The source").get_by_role("link").click()
    await expect(page.locator("main")).to_contain_text("counterfoil doctor")
