"""Passwords, and signing in, out and as someone else, in Chromium with several tabs."""

import pytest
from playwright.async_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.console import PASSWORD, go, new_name, page, press, send_twice, sign_in  # noqa: F401
from tests.support.oauth import App, Visitor

pytestmark = pytest.mark.anyio


def try_password(gateway, name, password):
    visitor = Visitor(gateway)
    return visitor.submit(visitor.get("/console/signin"), name=name, password=password).status_code


async def set_password(page, password, again):
    await page.get_by_label("New password").fill(password)
    await page.get_by_label("The same again").fill(again)


async def test_an_operator_who_is_locked_out_sets_a_password_and_signs_in_with_it(tasks, page):
    name = await sign_in(page, tasks, "mcp")
    await expect(page.locator("main")).to_contain_text(f"{tasks.url}/mcp")
    assert [try_password(tasks, name, "a wrong guess") for _ in range(6)][-1] == 429
    elsewhere = Visitor(tasks)
    elsewhere.get(tasks.ok("POST", f"/operators/{name}/link")["link"])

    await go(page, "Password")
    await set_password(page, PASSWORD, "something else")
    await press(page, "Set the password")
    await expect(page.get_by_role("alert")).to_contain_text("differ")
    await set_password(page, PASSWORD, PASSWORD)
    await send_twice(page, "Set the password")
    await expect(page.get_by_role("status")).to_have_text("Your password is set.")
    assert (try_password(tasks, name, PASSWORD), elsewhere.is_signed_in) == (303, False)
    assert [change["operation"] for change in tasks.get("/changes", target=name)["items"]].count(
        "operator.password"
    ) == 1
    assert PASSWORD not in tasks.stored() + tasks.log


async def test_an_old_session_or_a_wrong_token_sets_no_password(tasks, page):
    name = await sign_in(page, tasks, at="password")
    form = {"csrf": "wrong", "password": PASSWORD, "again": PASSWORD}
    refused = await page.request.post(page.url, form=form, headers={"Origin": tasks.url})
    assert (refused.status, PASSWORD in await refused.text()) == (403, False)

    tasks.sql("UPDATE sessions SET expires_at = datetime('now', '+1 hour') WHERE operator = ?", name)
    await set_password(page, PASSWORD, PASSWORD)
    await press(page, "Set the password")
    assert try_password(tasks, name, PASSWORD) == 403
    await press(page, "Sign in again")
    await page.goto(tasks.ok("POST", f"/operators/{name}/link")["link"])
    await expect(page.get_by_label("New password")).to_be_visible()


async def test_signing_in_and_out_works_from_a_tab_that_another_has_overtaken(tasks, page):
    name = new_name()
    tasks.cli("operator", "create", name, "--password-stdin", stdin=PASSWORD)
    await page.goto(f"{tasks.url}/console/runs")
    other_tab = await page.context.new_page()
    other = await sign_in(other_tab, tasks)

    await page.get_by_label("Name").fill(name)
    await page.get_by_label("Password").fill(PASSWORD)
    await press(page, "Sign in")
    await expect(page.get_by_role("alert")).to_contain_text(f"Another tab has signed in as {other}.")
    await page.get_by_label("Password").fill(PASSWORD)
    await press(page, "Sign in")
    await expect(page.get_by_role("heading", name="Runs")).to_be_visible()

    await press(other_tab, "Sign out")
    await expect(other_tab.get_by_role("alert")).to_contain_text(f"You are now {name}.")
    await press(other_tab, "Sign out")
    await page.reload()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


async def test_consent_can_be_given_as_someone_else_and_from_a_stale_tab(tasks, page):
    callback = f"{tasks.url}/healthz"
    app = App(tasks, redirect_uris=[callback])
    await sign_in(page, tasks)
    await page.goto(tasks.url + app.url(redirect_uri=callback))
    await press(page, "Sign in as someone else")
    second = await sign_in(page, tasks)
    await expect(page.get_by_text(f"Signed in as {second}")).to_be_visible()

    third = await sign_in(await page.context.new_page(), tasks)
    await press(page, "Approve")
    await go(page, "See the application's request again")
    await press(page, "Approve")
    await page.wait_for_url("**/healthz?code=*")
    assert tasks.sql("SELECT operator FROM grants WHERE client = ?", app.id) == [(third,)]


@pytest.mark.parametrize("headers", [{}, {"Origin": "https://elsewhere.example"}])
async def test_a_form_from_no_page_of_ours_is_not_offered_for_sending_again(tasks, page, headers):
    await sign_in(page, tasks)
    refused = await page.request.post(f"{tasks.url}/console/reload", form={"csrf": "old"}, headers=headers)
    assert (refused.status, "<form" in await refused.text()) == (403, False)
