"""Thumbnails, embedded in the page."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable

from markupsafe import Markup
from PIL import Image

from headrace.reports.pages.elements import element, join, paragraph

THUMBNAIL = 200


def data_url(image: Image.Image, longest: int = THUMBNAIL) -> str:
    scale = min(1, longest / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    small = image.convert("RGB").resize((width, height), reducing_gap=2)
    small.info.clear()
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def picture(image: Image.Image, *caption: object, file: str = "") -> Markup:
    """Below the caption comes `file`, which one click selects."""
    name = element("small", file, css="path")
    return element(
        "figure",
        Markup('<img alt="" src="{}">').format(data_url(image)),
        element("figcaption", *caption, name if file else ""),
    )


def gallery(pictures: Iterable[Markup]) -> Markup:
    figures = join(*pictures)
    return element("div", figures, css="pictures") if figures else paragraph("None.")


def picture_sets(sets: Iterable[Iterable[Markup]]) -> Markup:
    """Pictures that belong together, each set in a box of its own."""
    return element("div", *(element("div", *pictures) for pictures in sets), css="sets")
