"""A page, and the text and tables on it."""

from __future__ import annotations

import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape


def page(title: str, subtitle: str, *parts: object) -> str:
    template = string.Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.substitute(title=escape(title), subtitle=escape(subtitle), body=join(*parts))


def join(*parts: object) -> Markup:
    return Markup().join(map(escape, parts))


def element(tag: str, *parts: object, css: str = "") -> Markup:
    opening = f'{tag} class="{css}"' if css else tag
    return join(Markup(f"<{opening}>"), *parts, Markup(f"</{tag}>"))


def section(title: str, *parts: object) -> Markup:
    return element("section", element("h2", title), *parts)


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
    """`right` lists the columns of numbers. A long or wide table scrolls in its own box."""

    def row(tag: str, cells: Sequence[object]) -> Markup:
        return element(
            "tr", *(element(tag, c, css="n" if i in right else "") for i, c in enumerate(cells))
        )

    body = [row("td", cells) for cells in rows]
    if not body:
        return paragraph("None.")
    return element("div", element("table", row("th", headings), *body), css="scroll")
