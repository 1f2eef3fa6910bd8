"""Name the likeliest classes of image files."""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Sequence
from typing import Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import MODEL_FLAGS, RUNNING_FLAGS, add_checkpoint, open_trained
from headrace.cli.tuning import tune_process
from headrace.config.sections.pixels import PixelSpec
from headrace.errors import SettingsError

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (--checkpoint PATH | --model NAME --pretrained) IMAGES... [--csv | --json]"
    )
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="files, and folders to search")
    add_checkpoint(parser)
    parser.add_argument("--top-k", type=flags.positive, default=3, metavar="K", help="default 3")
    parser.add_argument("--csv", action="store_true", help="print a row per image and class")
    parser.add_argument(
        "--pretrained",
        action="store_const",
        const=True,
        dest="setting:pretrained",
        default=argparse.SUPPRESS,
        help="use the model hub's weights",
    )
    flags.add_settings(parser, {*MODEL_FLAGS, *RUNNING_FLAGS} - {"pretrained"})


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.csv and arguments.json:
        raise SettingsError("--csv and --json each choose the output's form. Give only one.")
    from headrace.backends import open_backend
    from headrace.datasets.sources.formats.folders import FileList
    from headrace.models.labels import readable_names
    from headrace.train.evaluation import logits_of

    source = FileList(arguments.images)
    trained = open_trained(arguments.checkpoint, flags.stated_settings(arguments))
    source.pixels = trained.config.spec(PixelSpec)
    names, count = readable_names(trained.classes), min(arguments.top_k, len(trained.classes))
    tune_process()
    found: list[tuple[int, Any]] = []
    with open_backend(trained.config) as (device, cluster):
        for position, _, valid, logits in logits_of(
            device, trained.classifier, trained.config, source
        ):
            odds, guesses = (each.tolist() for each in logits.softmax(dim=1).topk(count))
            for row, readable in enumerate(valid.tolist()):
                top = [
                    {"class": names[g], "probability": p} for g, p in zip(guesses[row], odds[row])
                ]
                found.append((position + row, top if readable else None))
        found = sorted(pair for part in cluster.gather(found) for pair in part)
    predictions = [{"file": source.name(index), "top": top} for index, top in found if top]
    if cluster.rank == 0 and not arguments.json:
        (_print_csv if arguments.csv else _print_table)(predictions)
    problems = [f"{source.name(index)} could not be read." for index, top in found if not top]
    return {"predictions": predictions, "problems": problems}


def _print_table(predictions: Sequence[dict[str, Any]]) -> None:
    rows = [
        ("" if rank else each["file"], guess["class"], f"{guess['probability']:.1%}")
        for each in predictions
        for rank, guess in enumerate(each["top"])
    ]
    print_table([("File", "Class", "Probability"), *rows], right=[2])


def _print_csv(predictions: Sequence[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["file", "rank", "class", "probability"])
    for each in predictions:
        for rank, guess in enumerate(each["top"], 1):
            cells = _as_text(each["file"]), rank, _as_text(guess["class"])
            writer.writerow([*cells, f"{guess['probability']:.6f}"])


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_risky = cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r", "\n"))
    return f"'{cell}" if is_risky else cell
