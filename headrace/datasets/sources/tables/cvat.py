"""CVAT's XML "for images", whose tags are an image's classes."""

from __future__ import annotations

import io
from typing import Any
from xml.etree.ElementTree import ParseError

from headrace.errors import DatasetError, OverLimit, first_line
from headrace.extras import import_extra
from headrace.files import read_bytes
from headrace.storage import Location

START_BYTES = 1 << 16


def read_records(file: Location) -> list[dict[str, Any]]:
    """There are none in other XML. Where all have one tag, its attributes hold the labels."""
    start = file.read_start(START_BYTES).replace(b"\0", b"")
    if b"<!ENTITY" in start:
        raise _has_entities(file)
    if b"<annotations" not in start:
        return []
    xml = import_extra("defusedxml.ElementTree", "tables", f"Reading {file}")
    records = []
    try:
        for _, element in xml.iterparse(io.BytesIO(read_bytes(file, DatasetError))):
            if element.tag == "image":
                records.append(_record(element))
                element.clear()
    except xml.EntitiesForbidden:
        raise _has_entities(file) from None
    except (ParseError, ValueError, LookupError) as error:
        raise DatasetError(f"{file} is not XML ({first_line(error)}). Export it again.") from None
    if records and not any(record["labels"] for record in records):
        raise DatasetError(
            f"{file} gives no image a tag. Boxes and other shapes are not read as classes."
        )
    if len({tuple(record["labels"]) for record in records}) == 1 and len(records[0]) > 3:
        return [{k: v for k, v in record.items() if k != "labels"} for record in records]
    return records


def _record(image: Any) -> dict[str, Any]:
    """A tag's attributes are further columns. A project's images lie in a folder per subset."""
    attributes = {each.get("name"): each.text for each in image.iterfind("tag/attribute")}
    name = "/".join(filter(None, (image.get("subset"), image.get("name"))))
    labels = [tag.get("label") for tag in image.iterfind("tag")]
    return {**attributes, "image": name, "labels": labels, "subset": image.get("subset")}


def _has_entities(file: Location) -> OverLimit:
    return OverLimit(f"{file} declares XML entities, which can expand without limit. Remove them.")
