"""Who has access, as the Access page and a person's own accounts page show it in Chromium."""

from contextlib import closing

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.console import fits_a_phone, go, new_name, page, press, send_twice, sign_in  # noqa: F401
from tests.support.oauth import App, Visitor, age
from tests.support.rest import RestApi, document

pytestmark = pytest.mark.anyio


async def test_an_assistant_is_shown_by_name_with_its_true_tools_until_its_consent_is_ended(tasks, page):
    person = Visitor.operator(tasks, "mcp", tools=["look"])
    app = App(tasks, client_name="Helpful Desk")
    tokens = app.connect(person, scope="mcp")
    tasks.call("look", token=tokens["access_token"])
    await sign_in(page, tasks, at="traces?search=helpful")
    await expect(page.locator("tbody tr")).to_contain_text(["“Helpful Desk”"])

    await go(page, "Access")
    await page.get_by_label("Search the clients").fill("helpful")
    await press(page, "Search")
    await expect(page.locator('[data-label="Tools"]')).to_contain_text(f"look for {person.name}")
    await go(page, person.name)
    [consent] = tasks.get("/consents", search=person.name)["items"]
    await send_twice(page, f"End: {consent['id']}")
    await expect(page.locator("tbody tr", has_text=person.name)).to_contain_text("revoked")
    assert app.refresh(tokens).status_code == 400
    assert tasks.rpc("tools/list", token=tokens["access_token"]).status_code == 401


@pytest.mark.parametrize("why", ["denied", "operator revoked"])
async def test_an_assistant_that_nobody_allows_has_no_tools(tasks, page, why):
    person = Visitor.operator(tasks, "mcp")
    app = App(tasks)
    if why == "denied":
        person.submit(person.get(app.url()), decision="deny")
    else:
        app.connect(person, scope="mcp")
        tasks.ok("DELETE", f"/operators/{person.name}")
    await sign_in(page, tasks, at=f"access?search={app.id}")
    await expect(page.locator('[data-label="Tools"]')).to_contain_text("None")
    await expect(page.locator("tbody tr")).to_contain_text("no consent")


async def test_a_token_needs_a_unit_and_is_marked_once_it_has_expired(tasks, page):
    name = new_name()
    await sign_in(page, tasks, at="access/tokens")
    await page.get_by_label("Client", exact=True).fill(name)
    await page.get_by_label("Lasts").fill("30")
    await page.get_by_role("checkbox", name="tools:read").check()
    await press(page, "Create")
    await expect(page.get_by_role("alert")).to_contain_text("needs a unit, such as 30d")
    await page.get_by_label("Lasts").fill("30d")
    await press(page, "Create")
    age(tasks, "tokens", where=f"client = '{name}'")
    await page.goto(f"{tasks.url}/console/access/tokens?search={name}")
    await expect(page.locator("tbody tr")).to_contain_text("expired")
    await expect(page.locator("tbody button")).to_have_count(0)


async def test_errors_are_in_plain_words_and_long_values_leave_the_buttons_in_view(tasks, page):
    app = App(tasks, client_name="N" * 100)
    app.connect(Visitor.operator(tasks, "mcp", tools=["t" * 100, "u" * 100]), scope="mcp")
    await sign_in(page, tasks, at="access")
    await expect(page.get_by_role("link", name="My accounts")).to_have_count(0)
    await page.get_by_role("checkbox", name="tools:read").check()
    await press(page, "Create")
    await expect(page.get_by_role("alert")).to_have_text("Fill in “Name”.")
    for kind in ("clients", "consents", "tokens", "operators"):
        await page.set_viewport_size({"width": 900, "height": 800})
        await page.goto(f"{tasks.url}/console/access/{kind}")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 900, kind
        assert await fits_a_phone(page), kind


async def test_a_person_connects_an_account_on_a_phone_and_an_admin_disconnects_it(serve, page):
    source = "a-tracker-with-a-rather-long-name"
    with closing(RestApi()) as api:
        api.fixed["/openapi.json"] = (200, document({"/tasks": {"get": {"operationId": "list_tasks"}}}))
        gateway = serve(f'[sources.{source}]\nopenapi = "{api.url}/openapi.json"\nper_user = true\n')
        gateway.tool_names()
        name = await sign_in(page, gateway, "mcp")
        await go(page, "My accounts")
        assert await fits_a_phone(page)
        await page.get_by_label("key or token").fill("a-key-of-my-own")
        await send_twice(page, "Save the key")
        await expect(page.get_by_role("region", name=source)).to_contain_text("connected")

        [account] = gateway.get("/accounts")["items"]
        await sign_in(page, gateway, at="access/accounts")
        await expect(page.locator("tbody tr")).to_contain_text(name)
        assert "a-key-of-my-own" not in await page.content()
        await send_twice(page, f"Disconnect: {account['id']}")
        assert gateway.get("/accounts")["items"] == []
