"""The review page: a person decides each image's label, and saves the decisions as a CSV file.

It needs no server and no other file. review.js draws it from the values that `render` embeds.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from headrace.datasets.sources.base import Source, image_at
from headrace.datasets.sources.corrections import Row
from headrace.errors import CorruptImage, printable
from headrace.hashing import derive
from headrace.reports import pages
from headrace.reports.pages.elements import element
from headrace.reports.pages.pictures import data_url
from headrace.spreadsheets import FORMULA_STARTS

PICTURE = 448


class Card(NamedTuple):
    source: Source
    number: int
    """The image's index in `source`."""
    row: Row
    """Its row in the file, with the label that it has now, or with no cells."""
    proposal: Sequence[str] = ()
    note: str = ""
    is_decided: bool = False
    """Whether its label is from an earlier review."""


class Form(NamedTuple):
    """What a decision is made of."""

    columns: Sequence[str] = ("label",)
    classes: Sequence[str] = ()
    kind: str = "class"
    """A `Source.label_kind`."""


def render(
    title: str,
    form: Form,
    cards: Sequence[Card],
    earlier: Iterable[Row],
    file: str,
    then: tuple[str, str],
    worthwhile: int | None = None,
) -> str:
    """`file` names the CSV, which also keeps the `earlier` rows, and `then` is a sentence and
    the command that reads it. Only the first `worthwhile` cards are likely to repay the time."""
    shown, pictures = [], []
    for place, card in enumerate(cards):
        with contextlib.suppress(CorruptImage):  # it has changed since it was chosen
            pictures.append(data_url(image_at(card.source, card.number), PICTURE))
            shown.append(
                {
                    **_plain(card.row),
                    "proposal": card.proposal,
                    "note": card.note,
                    "isDecided": card.is_decided,
                    "isDoubtful": worthwhile is None or place < worthwhile,
                }
            )
    values = {**form._asdict(), "cards": shown, "earlier": list(map(_plain, earlier))}
    key = f"headrace {derive(json.dumps(values), *then):x}"
    values.update(key=key, pictures=pictures, file=file, formulaStarts=FORMULA_STARTS)
    parts = (
        Path(__file__).with_name(f"review.{each}").read_text("utf-8") for each in ("html", "js")
    )
    return pages.page(
        title,
        "Decide each image, and then save the file. This browser remembers your decisions.",
        element("div", id="values", **{"data-json": json.dumps(values)}),
        Markup(next(parts)),
        pages.section("Then", pages.paragraph(then[0]), pages.preformatted(then[1])),
        element("script", Markup(next(parts))),
    )


def _plain(row: Row) -> dict[str, object]:
    return {**row._asdict(), "image": printable(row.image, lines=True)}
