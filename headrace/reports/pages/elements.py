"""A page, and the text and tables on it."""

from __future__ import annotations

import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape

MOST_ROWS = 40
PHONE_CHARACTERS = 38


def page(title: str, subtitle: str, *parts: object) -> str:
    template = string.Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.substitute(title=escape(title), subtitle=escape(subtitle), body=join(*parts))


def join(*parts: object) -> Markup:
    return Markup().join(map(escape, parts))


def element(tag: str, *parts: object, css: str = "", **attributes: str) -> Markup:
    given = {"class": css, **attributes}
    opening = tag + "".join(f' {name}="{escape(text)}"' for name, text in given.items() if text)
    return join(Markup(f"<{opening}>"), *parts, Markup(f"</{tag}>"))


def section(title: str, *parts: object, anchor: str = "") -> Markup:
    return element("section", element("h2", title), *parts, id=anchor)


def link(text: str, address: str) -> Markup:
    return element("a", text, href=address)


def numbered(items: Iterable[object]) -> Markup:
    return element("ol", *(element("li", item) for item in items))


def verdict(text: str, is_good: bool) -> Markup:
    return element("p", text, css="verdict good" if is_good else "verdict")


def paragraph(*parts: object) -> Markup:
    return element("p", *parts)


def notice(*parts: object) -> Markup:
    """A warning that the reader must not miss."""
    return element("p", *parts, css="notice")


def bold(text: object) -> Markup:
    return element("b", text)


def code(text: object) -> Markup:
    return element("code", text)


def preformatted(text: str) -> Markup:
    """One click selects all of it."""
    return element("pre", text)


def details(summary: str, *parts: object) -> Markup:
    return element("details", element("summary", summary), *parts)


def columns(*parts: object) -> Markup:
    """Sections or charts side by side, as many as fit."""
    return element("div", *parts, css="columns")


def facts(values: Mapping[str, object]) -> Markup:
    """Headline numbers, each above its name."""
    tiles = (element("div", bold(value), element("small", name)) for name, value in values.items())
    return element("div", *tiles, css="facts")


def bar(share: float) -> Markup:
    """For a table's cell. `share` is from 0 to 1."""
    return Markup(f'<div class="bar"><i style="width:{share:.1%}"></i></div>')


def table(
    headings: Sequence[object], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> Markup:
    """`right` lists the columns of numbers. A long table scrolls in its own box."""
    body = [[escape(cell) for cell in cells] for cells in rows]
    if not body:
        return paragraph("None.")
    # In characters: a heading may wrap between its words, and a number may not wrap at all.
    widths = [
        max(1, *map(len, str(heading).split()), *(len(cell.striptags()) for cell in cells))
        for heading, *cells in zip(headings, *body)
    ]
    needed = sum(2 + (width if i in right else 12) for i, width in enumerate(widths))
    is_wide = needed > PHONE_CHARACTERS
    styles = [
        f"--width:{width if i in right else 12}ch" if is_wide else ""
        for i, width in enumerate(widths)
    ]

    def row(tag: str, cells: Sequence[object]) -> Markup:
        kinds = ("n" if i in right else "" for i in range(len(cells)))
        return element(
            "tr", *(element(tag, c, css=k, style=s) for c, k, s in zip(cells, kinds, styles))
        )

    parts = element("thead", row("th", headings)), element("tbody", *(row("td", c) for c in body))
    whole, is_long = element("table", *parts, css="wide" if is_wide else ""), len(body) > MOST_ROWS
    box = element("div", whole, css="scroll long" if is_long else "scroll")
    return join(box, paragraph(f"Scroll the table for all {len(body):,} rows.") if is_long else "")
