"""Show runs side by side: their scores, and the settings in which they differ."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from headrace.cli.console import print_table

if TYPE_CHECKING:
    from headrace.tasks.base import Task

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder or a checkpoint")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from headrace.api.comparing import compare

    result, tasks = compare(arguments.runs)
    if not arguments.json:
        print_table(list(_rows(result["runs"], tasks)))
    for warning in result["warnings"]:
        log.warning(warning)
    return result


def _rows(runs: Sequence[Mapping[str, Any]], tasks: Sequence[Task]) -> Iterator[list[str]]:
    yield ["", *(each["run"] for each in runs)]
    for split in ("validation", "test"):
        metrics = [_metrics(task, each[split]) for each, task in zip(runs, tasks)]
        for name in dict.fromkeys(name for each in metrics for name in each):
            yield [f"{split} {name}", *(each.get(name, "") for each in metrics)]
    yield ["best", *map(_origin, runs)]
    for name in runs[0]["settings"]:
        yield [name, *(str(each["settings"][name]) for each in runs)]


def _origin(run: Mapping[str, Any]) -> str:
    origin = f"update {run['step']:,}" if run["step"] else "the linear probe"
    origin += ", chosen by validation" if run["chose_epoch"] else ""
    return origin if run["finished"] else f"{origin}, unfinished"


def _metrics(task: Task, score: Mapping[str, Any] | None) -> dict[str, str]:
    found = {"score": task.describe(score)} if score else {}
    if score and task.interval(score):  # release 0.1 stored fewer
        found.update({"95% CI": task.interval(score), **task.details(score)})
    return found
