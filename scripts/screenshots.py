"""Takes the README's screenshot, of made-up traffic. With a folder, saves every page there: light, dark and on a phone.

Usage: .venv/bin/python -m scripts.screenshots [FOLDER]
"""

import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support import showcase
from tests.support.gateway import ROOT, Gateway

LOOKS = {"light": ("light", 1200), "dark": ("dark", 1200), "phone": ("light", 375)}


def photograph(gateway: Gateway, pages: dict[str, str], folder: Path | None) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(gateway.ok("POST", "/operators", {"name": "on-call"})["link"])
        if folder is None:
            page.set_viewport_size({"width": 1200, "height": 700})
            page.screenshot(path=ROOT / "docs" / "console.png", full_page=True)
            return
        for look, (scheme, width) in LOOKS.items():
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 500})
            for name, path in pages.items():
                if not page.goto(gateway.url + path).ok:
                    sys.exit(f"{path} failed:\n{gateway.log[-2000:]}")
                page.screenshot(path=folder / f"{name}-{look}.png", full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, closing(Gateway(Path(scratch), showcase.CONFIG)) as gateway:
        pages = showcase.play(gateway.start())
        showcase.invent_history(gateway, 4000, days=1)
        photograph(gateway, pages, Path(sys.argv[1]) if sys.argv[1:] else None)
