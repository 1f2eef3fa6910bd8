"""Opens a page in a real browser, offline, and finds what a reader would see wrong with it."""

import contextlib
import html
import json
import re
import shutil
from pathlib import Path

import pytest

WIDTHS = {"laptop": 1280, "phone": 375, "small phone": 360}
# Chromium's own sandbox cannot start as root, which is how containers run.
ARGUMENTS = ["--no-sandbox", "--disable-background-networking"]

FAULTS = """() => {
  const root = document.documentElement, found = [];
  if (root.scrollWidth > root.clientWidth) found.push(`overflows to ${root.scrollWidth}px`);
  if ([...document.images].some(image => !image.naturalWidth)) found.push("has a broken image");
  for (const cell of document.querySelectorAll("td, th")) {
    const edge = Math.min(cell.closest(".scroll").getBoundingClientRect().right, root.clientWidth);
    if (cell.getBoundingClientRect().right > edge + 1 || cell.scrollWidth > cell.clientWidth + 1)
      found.push(`cuts off ${cell.closest("table").rows[0].cells[cell.cellIndex].innerText}`);
  }
  for (const link of document.querySelectorAll("a[href^='#']"))
    if (!document.getElementById(link.hash.slice(1))) found.push(`has a dead link ${link.hash}`);
  return [...new Set(found)];
}"""
# Contrast is WCAG's: 4.5 for text, and 3 for a chart's lines, though not for its grid.
COLOUR_FAULTS = """dark => {
  const found = [], parts = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => parts(colour).slice(0, 3).reduce(
    (sum, c, i) => sum + [0.2126, 0.7152, 0.0722][i] * ((c / 255 + 0.055) / 1.055) ** 2.4, 0.05);
  const behind = each => {
    const colour = getComputedStyle(each).backgroundColor;
    return parts(colour)[3] === 0 ? behind(each.parentElement) : colour;
  };
  const faint = (colour, each, least) =>
    Math.abs(Math.log(light(colour) / light(behind(each)))) < Math.log(least);
  if (light(behind(document.body)) < 0.2 !== dark) found.push("ignores the theme");
  for (const each of document.querySelectorAll("body *")) {
    const style = getComputedStyle(each), inChart = each.closest("svg");
    const hasText = [...each.childNodes].some(node => node.nodeType === 3 && node.data.trim());
    if (hasText && each.tagName !== "style" && faint(inChart ? style.fill : style.color, each, 4.5))
      found.push(`has faint text in <${each.tagName}>`);
    if (!inChart || each.tagName !== "path" || each.closest("defs")) continue;
    if (style.fill !== "none" && style.opacity !== "0") found.push("has a chart with a background");
    if (style.stroke !== "none" && !each.closest("[id^=ytick]") && faint(style.stroke, each, 3))
      found.push("has a faint line in a chart");
  }
  return [...new Set(found)];
}"""


@contextlib.contextmanager
def open_page(path, **options):
    """The page, and a list for its faults. Any request or script error is one, and any fails."""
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
        page = browser.new_context(offline=True, **options).new_page()
        page.route("**/*", allow_only_the_page)
        page.on("pageerror", lambda error: faults.append(f"throws {error}"))
        page.goto(address)
        yield page, faults
        browser.close()
    assert not faults, f"{path}: {'; '.join(faults)}"


def visible_faults(page, screenshots=None):
    """Sideways overflow, a cut-off column, a broken image or link, or poor contrast in either
    theme. With a folder for `screenshots`, it saves one there for each device and theme."""
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for device, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 800})
        yield from (f"on a {device}, {fault}" for fault in page.evaluate(FAULTS))
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        found = page.evaluate(COLOUR_FAULTS, theme == "dark")
        yield from (f"in the {theme} theme, {fault}" for fault in found)
        for device, width in WIDTHS.items() if screenshots else ():
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=Path(screenshots, f"{device} {theme}.png"), full_page=True)


def check_page(path, screenshots=None):
    """Fail on any fault, and on a script. Returns the page's text."""
    with open_page(path) as (page, faults):
        faults += ["has a script"] * page.evaluate("document.scripts.length")
        faults += visible_faults(page, screenshots)
        return page.inner_text("body")


def cards_of(path):
    """What a review page shows, with no browser."""
    values = re.search('data-json="(.*?)"', Path(path).read_text("utf-8"))[1]
    return json.loads(html.unescape(values))["cards"]
