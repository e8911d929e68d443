"""Steps that the console's browser tests share."""

import secrets

import pytest
from playwright.async_api import expect

from tests.support.browser import tab

expect.set_options(timeout=20_000)

PHONE = {"width": 360, "height": 740}
PASSWORD = "a long enough password"


@pytest.fixture
async def page(browser):
    """With JavaScript. It skips the pause in which a new page ignores clicks, which test_forms.py tests."""
    async with tab(browser) as opened:
        opened.on("dialog", lambda dialog: dialog.accept())
        await opened.context.add_init_script(
            "addEventListener('DOMContentLoaded', () => document.body.classList.remove('just-loaded'))"
        )
        yield opened


def new_name():
    return f"person-{secrets.token_hex(4)}"


async def sign_in(page, gateway, scope=None, at=None, **more):
    name = new_name()
    await page.goto(gateway.ok("POST", "/operators", {"name": name, "scope": scope, **more})["link"])
    if at:
        await page.goto(f"{gateway.url}/console/{at}")
    return name


async def go(page, *links):
    for name in links:
        async with page.expect_navigation():
            await page.get_by_role("link", name=name, exact=True).first.click()


async def press(page, name):
    async with page.expect_navigation():
        await page.get_by_role("button", name=name, exact=True).first.click()


async def send_twice(page, name):
    """Presses a button, has the server get that request again, and reloads the page that follows."""
    async with page.expect_request(
        lambda request: request.method == "POST" and request.is_navigation_request()
    ) as sent:
        await press(page, name)
    request = await sent.value
    again = await page.request.post(request.url, data=request.post_data, headers=await request.all_headers())
    assert again.ok, await again.text()
    await page.reload()


async def fits_a_phone(page):
    await page.set_viewport_size(PHONE)
    return await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
