"""The system's Chromium, headless. Import `browser` and `page` into a test file to use them."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright


@pytest.fixture(scope="module")
async def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    async with async_playwright() as playwright:
        options = ["--disable-background-networking", "--no-proxy-server"]
        async with await playwright.chromium.launch(executable_path=program, args=options) as launched:
            yield launched


@pytest.fixture
async def page(browser):
    """A tab with no cookies and no JavaScript."""
    async with tab(browser, java_script_enabled=False) as opened:
        yield opened


@asynccontextmanager
async def tab(browser, **options):
    """Anything that the page's own policy blocks fails the test."""
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(20_000)
        messages = []
        context.on("console", lambda message: messages.append(message.text))
        yield await context.new_page()
        assert [text for text in messages if "Content Security Policy" in text] == []
