"""Predict the classes or values of image files, or of a dataset's images."""

from __future__ import annotations

import argparse
import csv
import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable, Dict, List

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import add_min_precision, add_model_and_images, trained_from
from headrace.config.launch import detect_launch
from headrace.errors import SettingsError
from headrace.spreadsheets import as_text

if TYPE_CHECKING:
    from headrace.tasks.base import Columns, Task, Threshold

log = logging.getLogger(__name__)

Record = Dict[str, Any]
Cells = Callable[[Record], List[List[Any]]]
"""An image's rows."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (--checkpoint PATH | --model NAME --pretrained) [IMAGES...] [--split SPLIT] "
        "[--csv | --wide | --json]"
    )
    top = "classes per image (default: 3 for files, 1 for a dataset; multi-label: by --threshold)"
    parser.add_argument("--top-k", type=flags.positive, metavar="K", help=top)
    parser.add_argument("--csv", action="store_true", help="print CSV, a row per image and class")
    wide = "print CSV, a row per image, with its status"
    parser.add_argument("--wide", action="store_true", help=wide)
    add_min_precision(parser)
    sort = "copy images into folders by class or status"
    parser.add_argument("--sort-into", metavar="DIR", help=sort)
    maps = "save heat maps of which parts of each image drove the prediction"
    parser.add_argument("--heat-maps", metavar="DIR", help=maps)
    add_model_and_images(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.json and (arguments.csv or arguments.wide):
        form = "--csv" if arguments.csv else "--wide"
        raise SettingsError(f"{form} and --json each choose the output's form. Give only one.")
    if arguments.wide and arguments.top_k:
        raise SettingsError("--wide gives every class. Leave out --top-k.")
    trained, stated = trained_from(arguments), flags.stated_settings(arguments)

    from headrace.api.prediction import predict, write_heat_maps
    from headrace.api.sorting import require_folder, sort_into
    from headrace.api.splits import images_for, names_a_dataset
    from headrace.evaluation.answers import least_confidence, require_classes

    task, least = trained.task, None
    if arguments.sort_into:
        require_classes(trained, "--sort-into")
        require_folder(arguments.sort_into)
    if arguments.min_precision is not None or arguments.sort_into or arguments.wide:
        least = least_confidence(trained, arguments.min_precision)
    source = images_for(trained, arguments.images, stated, arguments.split)
    with_ids = names_a_dataset(arguments.images, stated, arguments.split)
    in_full = bool(arguments.wide or arguments.sort_into)
    found = predict(trained, source, arguments.top_k, with_ids, least, in_full)
    problems = [f"{name} could not be read." for name in found.unreadable]
    if detect_launch().rank:
        return {"problems": problems}
    if arguments.heat_maps:
        write_heat_maps(trained, source, arguments.heat_maps)
        log.info(f"The heat maps are in {arguments.heat_maps}")
    if arguments.sort_into:
        sort_into(trained, source, found.columns, arguments.sort_into)
    if arguments.json:
        return {"predictions": list(found.records), "problems": problems}
    keys = [*(["id"] if with_ids else []), "file"]
    if arguments.wide:
        _print_csv(keys, *_wide(task, found.columns, trained.threshold), found.records)
    elif arguments.csv:
        _print_csv(keys, *_long(task, True, least is not None), found.records)
    else:
        _print_table(keys[0], *_long(task, False, least is not None), found.records)
    return {"problems": problems}


def _long(task: Task, csv: bool, with_status: bool) -> tuple[list[str], Cells]:
    headings = task.headings(csv)
    if not with_status:
        return headings, lambda record: task.cells(record, csv)

    def cells(record: Record) -> list[list[Any]]:
        status = record["status"]
        rows = [[""] * len(headings)] if status == "unreadable" else task.cells(record, csv)
        if csv:
            return [[*row, status] for row in rows]
        return [["" if rank else status, *row] for rank, row in enumerate(rows)]

    return [*headings, "status"] if csv else ["Status", *headings], cells


def _wide(task: Task, columns: Columns, threshold: Threshold) -> tuple[list[str], Cells]:
    """The records come in the order of the `columns`."""
    rows = zip(columns["predictions"], columns["status"])
    headings = [name for name, _ in _flat(task.reply(columns["predictions"][0], threshold))]

    def cells(_: Record) -> list[list[Any]]:
        predictions, status = next(rows)
        values = [value for _, value in _flat(task.reply(predictions, threshold))]
        return [[status, *([""] * len(values) if status == "unreadable" else values)]]

    return ["status", *headings], cells


def _flat(reply: Record) -> list[tuple[str, Any]]:
    """A class may have the name of another column, so its own is p(name)."""
    pairs = [(k, "; ".join(v) if isinstance(v, list) else v) for k, v in reply.items()]
    plain = [(key, value) for key, value in pairs if not isinstance(value, dict)]
    named = ((f"p({name})", value) for name, value in reply.get("probabilities", {}).items())
    return [*plain, *named, *reply.get("values", {}).items()]


def _print_table(key: str, headings: list[str], cells: Cells, records: Iterable[Record]) -> None:
    rows = [[key.capitalize(), *headings]]
    for record in records:
        rows += [["" if rank else record[key], *row] for rank, row in enumerate(cells(record))]
    print_table(rows, right=[len(rows[0]) - 1])


def _print_csv(
    keys: list[str], headings: list[str], cells: Cells, records: Iterable[Record]
) -> None:
    writer, altered = csv.writer(sys.stdout), 0
    writer.writerow(map(as_text, [*keys, *headings]))
    for record in records:
        names = [record[key] for key in keys]
        altered += "id" in keys and as_text(record["id"]) != record["id"]
        writer.writerows(map(as_text, [*names, *row]) for row in cells(record))
    if altered:
        log.warning(
            f"{altered:,} of the ids could act as a formula or a control code, and are written as "
            "text, which a join will not match. --json gives them as they are."
        )
