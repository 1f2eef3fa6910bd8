"""Show runs side by side: their scores, and the settings in which they differ."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.cli.console import print_table

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder or a checkpoint")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.api.comparing import compare

    result = compare(arguments.runs)
    if not arguments.json:
        print_table(list(_rows(result["runs"])))
    for warning in result["warnings"]:
        log.warning(warning)
    return result


def _rows(runs: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    yield ["", *(each["run"] for each in runs)]
    for split in ("validation", "test"):
        figures = [_figures(each[split]) for each in runs]
        for name in dict.fromkeys(name for each in figures for name in each):
            yield [f"{split} {name}", *(each.get(name, "") for each in figures)]
    yield [
        "best update",
        *(
            f"{each['step']:,}"
            + ", chosen by validation" * each["chose_epoch"]
            + ", unfinished" * (not each["finished"])
            for each in runs
        ),
    ]
    for name in runs[0]["settings"]:
        yield [name, *(str(each["settings"][name]) for each in runs)]


def _figures(score: Mapping[str, Any] | None) -> dict[str, str]:
    from headrace.train import scores

    if not score:
        return {}
    found = {"score": scores.describe_score(score)}
    if "top1_interval" in score:  # release 0.1 stored fewer
        found.update({"95% CI": scores.describe_interval(score), **scores.other_scores(score)})
    return found
