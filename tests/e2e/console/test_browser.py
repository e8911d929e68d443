"""The console in Chromium, with JavaScript on."""

import asyncio
import json
import secrets
from pathlib import Path

import pytest
from playwright.async_api import expect

from counterfoil.catalog.policy import Policy

from tests.support import showcase
from tests.support.browser import browser, tab  # noqa: F401
from tests.support.gateway import ROOT, id_of, within

pytestmark = pytest.mark.anyio
expect.set_options(timeout=20_000)

AXE = ROOT / "tests/node/node_modules/axe-core/axe.min.js"
MARKUP = '</pre></textarea><img src=x onerror="document.title=1"><b id="injected">{{ 7 * 7 }}</b>'
PREVIEW = {"tool": "get_task", "arguments": {"task_id": "arguments.task_id"}}


@pytest.fixture
async def page(browser):
    async with tab(browser) as opened:
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened


async def sign_in(page, gateway, scope=None):
    name = f"person-{secrets.token_hex(4)}"
    await page.goto(gateway.ok("POST", "/operators", {"name": name, "scope": scope})["link"])
    return name


async def go(page, *links):
    for name in links:
        await page.get_by_role("link", name=name, exact=True).first.click()
        await page.wait_for_load_state()


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def test_an_operator_signs_in_and_switches_a_tool_off_by_keyboard(tasks, page):
    tasks.cli("operator", "create", "ada", "--password-stdin", stdin="a long enough password\n")
    await page.goto(f"{tasks.url}/console/tools?search=delete")
    await page.get_by_label("Name").fill("ada")
    await page.get_by_label("Password").fill("a long enough password")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("switch")).to_have_count(2)
    switch = page.get_by_role("switch", name="delete_task: enabled")

    async with tasks.client() as client, client.listen(tools_list_changed=True) as events, asyncio.timeout(30):
        assert "delete_task" in [tool.name for tool in (await client.list_tools()).tools]
        await switch.press("Space")
        await anext(aiter(events))
        assert "delete_task" not in [tool.name for tool in (await client.list_tools()).tools]
    await expect(switch).not_to_be_checked()
    await expect(switch).to_be_focused()
    assert tasks.get("/changes")["items"][0]["actor"] == "ada"


async def test_a_rename_is_previewed_and_then_saved(tasks, page):
    name = await sign_in(page, tasks)
    await go(page, "Tools", "delete_task")
    await page.get_by_label("Rename task_id to").fill("ticket")
    await expect(page.locator("#seen pre")).to_contain_text('"ticket"')
    assert not tasks.get("/tools/delete_task")["overridden"]

    await press(page, "Save")
    await expect(page.locator(".timeline li").first).to_contain_text(name)
    await expect(page.get_by_role("columnheader", name="Rename to")).to_contain_text("override")
    tasks.call("delete_task", {"ticket": "T-1"})
    assert tasks.sent("delete_task") == [{"task_id": "T-1"}]


async def test_a_tools_form_has_every_policy_field_and_keeps_those_left_alone(tasks, page):
    await sign_in(page, tasks)
    await go(page, "Tools", "delete_task")
    names = await page.locator("[data-preview] [name]").evaluate_all("fields => fields.map(field => field.name)")
    assert set(Policy.model_fields) - {name.partition(":")[0] for name in names} == {"rules"}  # which have their own

    rule = "result.state == 'locked'"
    await page.get_by_label("It has failed if").fill(rule)
    await press(page, "Save")
    await expect(page.locator(".timeline li").first).to_contain_text("failed_if")
    await page.get_by_label("Rate limit").fill("5/minute")
    await press(page, "Save")
    await expect(page.locator(".timeline li").first).to_contain_text("5/minute")
    await expect(page.get_by_label("It has failed if")).to_have_value(rule)
    tool = tasks.get("/tools/delete_task")
    assert (tool["failed_if"], tool["overridden"]) == (rule, ["failed_if", "rate_limit"])


async def test_a_trace_is_found_tailed_and_exported(tasks, page):
    deleted = id_of(tasks.call("delete_task", {"task_id": "T-7"}))
    tasks.call("get_task", {"task_id": "T-7"})
    await sign_in(page, tasks)
    await go(page, "Traces")
    await page.get_by_label("Tool").fill("delete_task")
    await page.get_by_label("Client").fill(tasks.client_id)
    await press(page, "Filter")
    await page.wait_for_url("**/console/traces?*tool=delete_task&*")
    await expect(page.locator("tbody tr")).to_have_count(1)
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Export JSON Lines").click()
    assert json.loads(Path(await (await download.value).path()).read_text())["id"] == deleted

    await go(page, "Live tail")
    await expect(page.get_by_role("status")).to_have_text("Live")
    later = id_of(tasks.call("delete_task", {"task_id": "T-8"}))
    await expect(page.locator("tbody tr")).to_have_count(2)
    await go(page, "delete_task")
    assert page.url.endswith(later)
    await expect(page.get_by_text("The receipt's signature is valid")).to_be_visible()


async def test_an_approver_sees_the_real_record_and_decides(tasks, page):
    tasks.patch("delete_task", require_approval=True, preview=PREVIEW)
    held = tasks.call("delete_task", {"task_id": "T-1"})
    name = await sign_in(page, tasks, "calls:decide")
    await go(page, "1 call waits for approval")
    await expect(page.get_by_role("article")).to_contain_text("Real title")
    await page.get_by_label("Note").fill("It is the right one.")
    await page.keyboard.press("Enter")
    assert tasks.trace(held)["status"] == "awaiting_approval"

    await press(page, "Approve")
    await expect(page.get_by_role("status")).to_contain_text("Approved, and the call succeeded: delete_task")
    assert tasks.sent("delete_task") == [{"task_id": "T-1"}]
    assert [(each["actor"], each["note"]) for each in tasks.trace(held)["decisions"]] == [
        (name, "It is the right one.")
    ]


async def test_markup_stays_text_on_every_page(tasks, page):
    tasks.patch("act", require_approval=True, description=MARKUP)
    run = tasks.open_run(task=MARKUP)
    held = id_of(tasks.call("act", {"a": MARKUP}, meta=within(run)))
    tasks.finish(run, f"I deleted {MARKUP}.")
    await sign_in(page, tasks)
    for path in ("approvals", "traces", f"traces/{held}", "runs", f"runs/{run}", "tools", "tools/act"):
        await page.goto(f"{tasks.url}/console/{path}")
        assert "</pre></textarea><img src=x onerror=" in await page.inner_text("main"), path
        assert await page.locator("img, #injected").count() == 0, path
    tasks.ok("POST", f"/calls/{held}/deny", {})


async def test_a_read_only_operator_has_no_button_that_changes_anything(tasks, page):
    tasks.patch("act", require_approval=True)
    held = id_of(tasks.call("act"))
    await sign_in(page, tasks, "tools:read traces:read")
    for path in ("", "/tools", "/tools/act", "/approvals", f"/traces/{held}"):
        assert (await page.goto(f"{tasks.url}/console{path}")).ok
        assert await page.locator("main form[method=post] button:enabled").count() == 0, path
    assert (await page.goto(f"{tasks.url}/console/access")).status == 403
    tasks.ok("POST", f"/calls/{held}/deny", {})


async def test_every_page_is_accessible_fits_a_phone_and_loads_only_from_the_gateway(serve, page):
    if not AXE.exists():
        pytest.skip("needs axe-core, which scripts/test installs with npm")
    gateway, loaded = serve(showcase.CONFIG), []
    page.on("request", lambda request: loaded.append(request.url))
    await page.context.add_init_script(path=AXE)

    async def check(path):
        await page.goto(gateway.url + path)
        for scheme, width in (("light", 1200), ("dark", 360)):
            await page.emulate_media(color_scheme=scheme)
            await page.set_viewport_size({"width": width, "height": 800})
            report = await page.evaluate("axe.run({preload: false})")
            grave = [found for found in report["violations"] if found["impact"] in ("serious", "critical")]
            assert [(found["id"], found["nodes"][0]["html"]) for found in grave] == [], (path, scheme)
            assert report["passes"]
            assert await page.evaluate("document.documentElement.scrollWidth") <= width, path

    await check("/console/signin")
    await sign_in(page, gateway)
    await check("/console")
    await expect(page.get_by_role("heading", name="Connect an assistant")).to_be_visible()
    gateway.finish(gateway.open_run(task="Delete T-1."), "I deleted T-1.")
    await page.reload()
    await expect(page.get_by_text("An answer claimed what no call backs")).to_be_visible()
    for path in showcase.play(gateway).values():
        await check(path)
    assert [url for url in loaded if not url.startswith(gateway.url)] == []
