"""What an auditor sees in Chromium of stored records that were edited or damaged."""

import pytest
from playwright.async_api import expect

from tests.support.browser import browser, page  # noqa: F401
from tests.support.records import edit_verdict, look_up, lying_run


@pytest.mark.anyio
async def test_an_auditor_is_warned_of_each_edit_in_the_browser(tasks, page):
    run, forged, damaged = lying_run(tasks), look_up(tasks), look_up(tasks)
    edit_verdict(tasks, run, status="verified", code=None)
    tasks.sql("UPDATE calls SET tool = 'delete_task', confirmed = true WHERE id = ?", forged)
    tasks.sql("UPDATE calls SET status = 'splendid' WHERE id = ?", damaged)
    await page.goto(tasks.ok("POST", "/operators", {"name": "auditor", "scope": "traces:read"})["link"])

    await page.goto(f"{tasks.url}/console/runs?client={tasks.client_id}")
    await expect(page.locator("tbody tr")).to_contain_text("not to be trusted")
    await page.get_by_role("link", name="Delete T-1.").click()
    await expect(page.get_by_role("alert")).to_contain_text("differs from the one that was signed")
    await expect(page.get_by_role("heading", level=1)).not_to_contain_text("verified")

    await page.goto(f"{tasks.url}/console/traces?client={tasks.client_id}")
    await expect(page.locator("tbody tr").first).to_contain_text("its status cannot be read")
    await page.get_by_role("link", name="delete_task").click()
    await expect(page.get_by_role("alert")).to_contain_text("only an action is ever confirmed")
    await expect(page.get_by_text("not checked")).to_be_visible()
