"""Score a checkpoint, an export or a pretrained model on a dataset."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import MODEL_FLAGS, RUNNING_FLAGS, add_checkpoint, trained_from
from headrace.config.launch import detect_launch

if TYPE_CHECKING:
    from headrace.tasks.base import Task

log = logging.getLogger(__name__)

MOST_CLASSES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--checkpoint PATH | --model NAME --pretrained) [--data-path PATH] ..."
    add_checkpoint(parser)
    splits = "train", "validation", "val", "test"
    parser.add_argument("--split", choices=splits, help="split to score (default: validation)")
    report = "write an HTML report (default: validation.html)"
    parser.add_argument("--report", nargs="?", const="validation.html", metavar="FILE", help=report)
    common = "data_path", *flags.COMMON_DATA, *MODEL_FLAGS, "micro_batch_size", "device"
    flags.add_settings(parser, common, listed=(*common, *flags.DATA_SETTINGS, *RUNNING_FLAGS))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    trained, stated = trained_from(arguments), flags.stated_settings(arguments)

    from headrace.api.validation import validate
    from headrace.reports.run.scores import CHOSE_EPOCH
    from headrace.tasks.base import warnings_about

    summary, chose_epoch = validate(trained, stated, arguments.split, arguments.report, alone=False)
    if detect_launch().rank == 0 and not arguments.json:
        _print(trained.task, summary)
    if chose_epoch:
        log.info(CHOSE_EPOCH)
    for warning in warnings_about(trained.task, summary):
        log.warning(warning)
    if arguments.report:
        log.info(f"The report is in {arguments.report}")
    return summary


def _print(task: Task, summary: Mapping[str, Any]) -> None:
    loss = "not finite" if summary["loss"] is None else f"{summary['loss']:.4f}"
    print(f"{task.describe(summary)}, loss {loss}")
    others = "".join(f", {name} {value}" for name, value in task.details(summary).items())
    print(f"{task.title} 95% CI {task.interval(summary)}{others}\n")
    _, headings, rows, *_ = task.breakdown(summary)
    print_table([headings, *rows[:MOST_CLASSES]], right=range(1, len(headings)))
    if len(rows) > MOST_CLASSES:
        print(f"Those are the worst {MOST_CLASSES} of {len(rows):,}. --report and --json have all.")
