"""Opens a page in a real browser, offline, and finds what a reader would see wrong with it."""

import shutil
from pathlib import Path

import pytest

WIDTHS = {"laptop": 1280, "phone": 360}
# Chromium's own sandbox cannot start as root, which is how containers run.
ARGUMENTS = ["--no-sandbox", "--disable-background-networking"]

FAULTS = """() => {
  const root = document.documentElement, found = [];
  if (root.scrollWidth > root.clientWidth) found.push(`overflows to ${root.scrollWidth}px`);
  if ([...document.images].some(image => !image.naturalWidth)) found.push("has a broken image");
  if (document.scripts.length) found.push("has a script");
  return found;
}"""


def check_page(path, screenshots=None):
    """Fail on sideways overflow, a broken image, a script or any request. Returns the page's text.

    With a folder for `screenshots`, it saves laptop.png and phone.png there.
    """
    api = pytest.importorskip("playwright.sync_api", reason="needs `pip install playwright`")
    chromium = shutil.which("chromium") or pytest.skip("needs `apt-get install chromium`")
    address, faults = Path(path).resolve().as_uri(), []

    def allow_only_the_page(route):
        if route.request.url == address:
            route.continue_()
        else:
            faults.append(f"requests {route.request.url}")
            route.abort()

    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=ARGUMENTS)
        page = browser.new_context(offline=True).new_page()
        page.route("**/*", allow_only_the_page)
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for device, width in WIDTHS.items():
            page.set_viewport_size({"width": width, "height": 800})
            faults += [f"on a {device}, {fault}" for fault in page.evaluate(FAULTS)]
            if screenshots:
                page.screenshot(path=Path(screenshots, f"{device}.png"), full_page=True)
        text = page.inner_text("body")
        browser.close()
    assert not faults, f"{path}: {'; '.join(faults)}"
    return text
