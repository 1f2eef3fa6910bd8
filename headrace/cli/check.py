"""Read and decode a whole dataset, and report what it holds and what is wrong with it."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.config.launch import cores_per_process

if TYPE_CHECKING:
    from headrace.datasets.tools.checking import Findings

MOST_CLASSES_LISTED = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--samples", type=Path, metavar="PNG", help="draw augmented samples")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="chart the classes' sizes")
    parser.add_argument("--workers", type=flags.positive, metavar="N", help="default all cores")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.datasets.tools.checking import check_dataset

    findings = check_dataset(arguments.path, arguments.workers or cores_per_process())
    if findings.sources and not arguments.json:
        _print_contents(findings)
    for problem in findings.problems:
        print(f"problem: {problem}", file=sys.stderr)
    if findings.sources and (arguments.samples or arguments.chart):
        _draw(findings, arguments.samples, arguments.chart)
    if not arguments.json:
        count = len(findings.problems)
        print(f"{count:,} problem{'s' * (count > 1)}." if count else "Every image decodes.")
    return findings.as_dict()


def _print_contents(findings: Findings) -> None:
    first = next(iter(findings.sources.values()))
    print(f"{first.path}: {first.format}, {len(first.classes):,} classes\n")
    counts = [findings.label_counts(split) for split in findings.sources]
    rows = [[name, *(f"{n:,}" for n in row)] for name, *row in zip(first.classes, *counts)]
    if len(rows) > MOST_CLASSES_LISTED:
        extremes = {"smallest class": min, "largest class": max}
        rows = [[name, *(f"{pick(c):,}" for c in counts)] for name, pick in extremes.items()]
    totals = ["all", *(f"{sum(each):,}" for each in counts)]
    print_table([["", *findings.sources], *rows, totals], right=(1, 2))
    for split, source in findings.sources.items():
        if source.applied_steps:
            print(f"Already applied to {split}: {', '.join(source.applied_steps)}")
    print(flush=True)


def _draw(findings: Findings, samples: Path | None, chart: Path | None) -> None:
    from headrace.datasets.tools import plots

    first = next(iter(findings.sources.values()))
    if samples:
        plots.save_samples(first, samples)
    if chart:
        counts = {split: findings.label_counts(split) for split in findings.sources}
        plots.save_class_counts(first.classes, counts, chart)
