"""Name the likeliest classes of image files, or of a dataset's images."""

from __future__ import annotations

import argparse
import csv
import logging
import sys
from collections.abc import Iterable
from typing import Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import add_model_and_images, trained_from
from headrace.config.launch import detect_launch
from headrace.errors import SettingsError, printable

log = logging.getLogger(__name__)

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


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
    count = arguments.top_k or (None if trained.multi_label else 1 if with_ids else 3)
    found = predict(trained, source, count, with_ids)
    problems = [f"{name} could not be read." for name in found.unreadable]
    if detect_launch().rank:
        return {"problems": problems}
    if arguments.heat_maps:
        write_heat_maps(trained, source, arguments.heat_maps)
        log.info(f"The heat maps are in {arguments.heat_maps}")
    if arguments.json:
        return {"predictions": list(found.records), "problems": problems}
    (_print_csv if arguments.csv else _print_table)(found.records, with_ids)
    return {"problems": problems}


def _print_table(records: Iterable[dict[str, Any]], with_ids: bool) -> None:
    key, rows = "id" if with_ids else "file", []
    for record in records:
        answers = [(each["class"], f"{each['probability']:.1%}") for each in record["top"]]
        for rank, answer in enumerate(answers or [("(no class)", "")]):
            rows.append(("" if rank else record[key], *answer))
    print_table([(key.capitalize(), "Class", "Probability"), *rows], right=[2])


def _print_csv(records: Iterable[dict[str, Any]], with_ids: bool) -> None:
    """An image with no class keeps a row, so that a join does not lose it."""
    keys, altered = ["id", "file"] if with_ids else ["file"], 0
    writer = csv.writer(sys.stdout)
    writer.writerow([*keys, "rank", "class", "probability"])
    for record in records:
        cells = [_as_text(record[key]) for key in keys]
        altered += with_ids and cells[0] != record["id"]
        answers = [
            (str(rank), _as_text(each["class"]), f"{each['probability']:.6f}")
            for rank, each in enumerate(record["top"], 1)
        ]
        writer.writerows([*cells, *answer] for answer in answers or [("", "", "")])
    if altered:
        log.warning(
            f"{altered:,} of the ids could act as a formula or a control code, and are written as "
            "text, which a join will not match. --json gives them as they are."
        )


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_risky = cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r", "\n"))
    return "'" * is_risky + printable(cell, lines=True)
