"""Predict the classes or values of image files, or of a dataset's images."""

from __future__ import annotations

import argparse
import csv
import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import add_model_and_images, trained_from
from headrace.config.launch import detect_launch
from headrace.errors import SettingsError
from headrace.spreadsheets import as_text

if TYPE_CHECKING:
    from headrace.tasks.base import Task

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (--checkpoint PATH | --model NAME --pretrained) [IMAGES...] [--split SPLIT] "
        "[--csv | --json]"
    )
    top = "classes per image (default: 3 for files, 1 for a dataset; multi-label: by --threshold)"
    parser.add_argument("--top-k", type=flags.positive, metavar="K", help=top)
    parser.add_argument("--csv", action="store_true", help="print CSV, a row per image and class")
    maps = "save heat maps of which parts of each image drove the prediction"
    parser.add_argument("--heat-maps", metavar="DIR", help=maps)
    add_model_and_images(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.csv and arguments.json:
        raise SettingsError("--csv and --json each choose the output's form. Give only one.")
    trained, stated = trained_from(arguments), flags.stated_settings(arguments)

    from headrace.api.prediction import predict, write_heat_maps
    from headrace.api.splits import images_for, names_a_dataset

    source = images_for(trained, arguments.images, stated, arguments.split)
    with_ids = names_a_dataset(arguments.images, stated, arguments.split)
    found = predict(trained, source, arguments.top_k, with_ids)
    problems = [f"{name} could not be read." for name in found.unreadable]
    if detect_launch().rank:
        return {"problems": problems}
    if arguments.heat_maps:
        write_heat_maps(trained, source, arguments.heat_maps)
        log.info(f"The heat maps are in {arguments.heat_maps}")
    if arguments.json:
        return {"predictions": list(found.records), "problems": problems}
    (_print_csv if arguments.csv else _print_table)(trained.task, found.records, with_ids)
    return {"problems": problems}


def _print_table(task: Task, records: Iterable[dict[str, Any]], with_ids: bool) -> None:
    key = "id" if with_ids else "file"
    rows = [[key.capitalize(), *task.headings(csv=False)]]
    for record in records:
        cells = task.cells(record, csv=False)
        rows += [["" if rank else record[key], *row] for rank, row in enumerate(cells)]
    print_table(rows, right=[len(rows[0]) - 1])


def _print_csv(task: Task, records: Iterable[dict[str, Any]], with_ids: bool) -> None:
    keys, altered = ["id", "file"] if with_ids else ["file"], 0
    writer = csv.writer(sys.stdout)
    writer.writerow(map(as_text, [*keys, *task.headings(csv=True)]))
    for record in records:
        names = [record[key] for key in keys]
        altered += with_ids and as_text(record["id"]) != record["id"]
        writer.writerows(map(as_text, [*names, *row]) for row in task.cells(record, csv=True))
    if altered:
        log.warning(
            f"{altered:,} of the ids could act as a formula or a control code, and are written as "
            "text, which a join will not match. --json gives them as they are."
        )
