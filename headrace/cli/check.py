"""Read and decode a whole dataset, and report what it holds and what is wrong with it."""

from __future__ import annotations

import argparse
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.errors import SettingsError, counted, printable, some_of

if TYPE_CHECKING:
    from headrace.datasets.tools.checking import Checked

log = logging.getLogger(__name__)

MOST_CLASSES_LISTED = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PATH [--report [FILE]] [--strict] [--SETTING VALUE]... [--json]"
    add = parser.add_argument
    add("path", metavar="PATH", help="the dataset's folder, archive, table or URL")
    add("--strict", action="store_true", help="also fail on audit findings, such as duplicates")
    add("--no-audit", action="store_true", help="only check that every image decodes")
    report = "write the findings as a page with pictures, and as a CSV (default: audit.html)"
    add("--report", nargs="?", const="audit.html", metavar="FILE", help=report)
    recipe = "recipe whose augmentation the report previews (default: finetune)"
    add("--config", metavar="RECIPE", help=recipe)
    add("--samples", type=Path, metavar="PNG", help="save a grid of augmented images")
    add("--chart", type=Path, metavar="PNG", help="save a chart of the label distribution")
    add("--seek-points", action="store_true", help="also index each JPEG, for a faster first epoch")
    add("--workers", type=flags.positive, metavar="N", help="parallel workers (default: all cores)")
    flags.add_data_settings(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.api.check import checked

    if arguments.strict and arguments.no_audit:
        raise SettingsError("--strict fails on the audit's findings. Leave out --no-audit.")
    options = not arguments.no_audit, arguments.strict, arguments.report, arguments.config
    found = checked(
        arguments.path,
        flags.stated_settings(arguments),
        *options,
        arguments.workers,
        arguments.seek_points,
    )
    result = found.as_dict()
    if found.sources and not arguments.json:
        _print_contents(found)
    for finding in () if arguments.strict else result["findings"]:
        example = (
            "" if finding["kind"] == "imbalance" else f" For instance: {finding['examples'][0]}"
        )
        log.warning(f"{finding['kind']}: {finding['message']}{example}")
    for problem in found.problems:
        print(f"problem: {printable(problem)}", file=sys.stderr)
    if found.sources and (arguments.samples or arguments.chart):
        _draw(found, arguments.samples, arguments.chart)
    if not arguments.json:
        count = len(found.problems)
        print(f"{counted(count, 'problem')}." if count else found.verdict())
    if arguments.report:
        log.info(f"The report is in {arguments.report}")
    elif any(finding.sets for finding in found.findings):
        log.info("--report writes a page with the findings' pictures, and a CSV of them all.")
    return result


def _print_contents(found: Checked) -> None:
    first, counts = next(iter(found.sources.values())), found.label_counts().values()
    targets = found.target_statistics().values()
    size = some_of(first.classes) if targets else f"{len(first.classes):,} classes"
    print(printable(f"{first.path}: {first.format}, {first.task}, {size}"), end="\n\n")
    rows = [[name, *(f"{n:,}" for n in row)] for name, *row in zip(first.classes, *counts)]
    if targets:
        rows = [
            [f"{row[0]['name']}, {key}", *(f"{each[key]:,.7g}" for each in row)]
            for row in zip(*targets)
            for key in ("min", "median", "max")
        ]
    elif len(rows) > MOST_CLASSES_LISTED:
        extremes = {"smallest class": min, "largest class": max}
        rows = [[name, *(f"{pick(c):,}" for c in counts)] for name, pick in extremes.items()]
    totals = [
        "images" if targets else "all",
        *(f"{len(source):,}" for source in found.sources.values()),
    ]
    print_table([["", *found.sources], *rows, totals], right=(1, 2, 3))
    for split, source in found.sources.items():
        if source.applied_steps:
            print(printable(f"Already applied to {split}: {', '.join(source.applied_steps)}"))
    print(flush=True)


def _draw(found: Checked, samples: Path | None, chart: Path | None) -> None:
    from headrace.datasets.tools import plots

    first = next(iter(found.sources.values()))
    if samples:
        plots.save_samples(first, samples)
    if chart:
        plots.save_label_chart(found.sources, chart)
