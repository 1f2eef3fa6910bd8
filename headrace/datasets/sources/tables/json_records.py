"""The records in JSON and JSON Lines, however they are arranged: by hand, by pandas, as COCO's, or
by Label Studio or Vertex AI."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Dict

from headrace.datasets.sources.splits import split_named
from headrace.errors import DatasetError, first_line

Record = Dict[Any, Any]
"""By title, or by position where there are no titles."""

VERTEX_SPLIT = "aiplatform.googleapis.com/ml_use"
LABEL_KEY = re.compile(r"(?i)label|class|categor|target|tag")
"""In a task's data, such a key came before the annotators did, and must not outrank them."""
TASK_DATA = "task.data."
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def parse_lines(text: str, file: object) -> dict[int, Record]:
    """By line."""
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = dict(_DECODER.decode(line))
        except (ValueError, TypeError, RecursionError) as error:
            raise DatasetError(
                f"{file}, line {number}, is not a JSON object ({first_line(error)}). Fix it."
            ) from None
    return records


def read_records(
    text: str, file: object, names_image: Callable[[str], float], is_lines: bool
) -> list[tuple[int, Record]]:
    """Each with its line, or its number from 1."""
    try:
        value, end = (None, 0) if is_lines else _DECODER.raw_decode(text.lstrip())
        if is_lines or text.lstrip()[end:].strip():
            numbered = list(parse_lines(text, file).items())
        else:
            numbered = list(enumerate(_records(value, names_image), 1))
        return [(number, row) for number, record in numbered for row in _rows(record)]
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{file} is not JSON ({first_line(error)}). Fix it.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise DatasetError(
            f"{file} is not laid out as the export that it resembles ({error!r}). Export it "
            "again, or save its labels as CSV."
        ) from None


def choices_in(value: Any) -> list[str] | None:
    """The classes in one of Label Studio's results, or in a list of them. Of a taxonomy's path,
    the last step."""
    if isinstance(value, list):
        found = [[each] if isinstance(each, str) else choices_in(each) for each in value]
        return None if None in found else [name for each in found for name in each or ()]
    if not isinstance(value, dict):
        return None
    if "taxonomy" in value:
        return [str(path[-1]) for path in value["taxonomy"]]
    if number := _number_in(value):
        return [str(number)]
    chosen = (value[key] for key in value if key == "choices" or str(key).endswith("labels"))
    return next((list(map(str, each)) for each in chosen if isinstance(each, list)), None)


def choices_by_cell(cells: Iterable[str]) -> dict[str, list[str] | None]:
    """`choices_in` each of a table's cells that is JSON."""
    found = {}
    for cell in cells:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, LookupError, TypeError):
            if re.match(r'[\[{][\s\[{]*["\]]', cell):
                found[cell] = choices_in(json.loads(cell, parse_int=str, parse_float=str))
            elif re.match(r"\[?\{'[^']*':", cell):  # after a trip through pandas
                found[cell] = choices_in(ast.literal_eval(cell))
    return found


def _records(value: Any, names_image: Callable[[str], float]) -> list[Record]:
    def has_image(items: Any) -> bool:
        cells = items.values() if isinstance(items, dict) else items
        return any(isinstance(c, str) and not c.isdecimal() and names_image(c) for c in cells)

    if isinstance(value, list):
        rows = (each if isinstance(each, (dict, list)) else [each] for each in value)
        return [row if isinstance(row, dict) else dict(enumerate(row)) for row in rows]
    if not isinstance(value, dict):
        return []
    parts = {key: part for key, part in value.items() if isinstance(part, (dict, list))}
    if {"images", "annotations", "categories"} <= parts.keys():
        return list(_coco(value))
    if {"columns", "data"} <= parts.keys():
        return [dict(zip(value["columns"], row)) for row in value["data"]]
    listing = [key for key, part in parts.items() if has_image(part)]
    splits = list(filter(split_named, parts))
    has_class_named_so = len(splits) == 1 and splits[0] in listing and len(listing) > 2
    if splits and not has_class_named_so:
        return [{**row, "split": s} for s in splits for row in _records(parts[s], names_image)]
    is_numbered = len(listing) > 1 and all(isinstance(parts[key], dict) for key in listing)
    if is_numbered and not has_image(list(value)):
        return _records(list(parts.values()), names_image)
    if has_image(list(value)) or not parts or all(map(str.isdecimal, value)):
        described = ((k, v if isinstance(v, dict) else {"label": v}) for k, v in value.items())
        return [{"image": key, **about} for key, about in described]
    if len(listing) > 1:  # the images of each class
        return [{"image": name, "label": key} for key in listing for name in parts[key]]
    longest = parts[listing[0]] if listing else max(parts.values(), key=len)
    columns = {key: part for key, part in parts.items() if len(part) == len(longest)}
    if len(columns) == 1:
        return _records(longest, names_image)
    places = list(longest) if isinstance(longest, dict) else range(len(longest))
    return [{key: column[place] for key, column in columns.items()} for place in places]


def _coco(content: Any) -> Iterator[Record]:
    files = {image["id"]: image["file_name"] for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    labels: dict[Any, list[str]] = {image: [] for image in files}
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(names[annotation["category_id"]])
    return ({"image": files[image], "labels": labels[image]} for image in files)


def _rows(record: Record) -> list[Record]:
    if "imageGcsUri" in record:
        given = record.get("classificationAnnotations") or [record.get("classificationAnnotation")]
        split = (record.get("dataItemResourceLabels") or {}).get(VERTEX_SPLIT)
        labels = [each["displayName"] for each in given if each]
        return [{"image": record["imageGcsUri"], "labels": labels, "split": split}]
    answers = record.get("annotations", record.get("completions"))
    if isinstance(record.get("data"), dict) and isinstance(answers, list):
        kept = [each for each in answers if not (each.get("was_cancelled") or each.get("skipped"))]
        data = {TASK_DATA + k if LABEL_KEY.match(k) else k: v for k, v in record["data"].items()}
        return [{**data, **_answer(each)} for each in kept] or [data]
    return [_flattened(record)]


def _answer(annotation: Any) -> Record:
    """As Label Studio's CSV has it: a column for each question."""
    row: Record = {"annotator": annotation.get("completed_by")}
    for result in annotation["result"]:
        value = result.get("value", {})
        if number := _number_in(value):
            row[result["from_name"]] = number
        elif (choices := choices_in(value)) is not None:
            row.setdefault(result["from_name"], []).extend(choices)
    return row


def _number_in(result: Record) -> Any:
    return result.get("rating", result.get("number")) if len(result) == 1 else None


def _flattened(record: Record) -> Record:
    """An inner object's keys are columns too. They take its name where the outer has them."""
    inner = {k: v for k, v in record.items() if isinstance(v, dict) and choices_in(v) is None}
    own = {key: value for key, value in record.items() if key not in inner}
    for name, part in inner.items():
        for key, value in _flattened(part).items():
            own[f"{name}.{key}" if key in own or key in ("name", "id") else key] = value
    return own
