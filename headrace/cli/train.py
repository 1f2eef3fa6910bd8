"""Train a model from a recipe, with any setting on top as a flag."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from headrace.api.request import request_for
from headrace.cli import flags
from headrace.cli.tuning import tune_allocator
from headrace.config.launch import detect_launch
from headrace.errors import counted

if TYPE_CHECKING:
    from headrace.tasks.base import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config RECIPE [--SETTING VALUE]... [--resume] [--dry-run] [--json]"
    flags.add_recipe(parser)
    parser.add_argument("--resume", action="store_true", help="resume from the last checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved settings only")
    data = "data_path", *flags.COMMON_DATA, "holdout", "class_balance"
    model = "model", "pretrained", "weights", "image_size"
    training = (
        "epochs",
        "time_limit",
        "micro_batch_size",
        "optimizer",
        "lr",
        "early_stopping",
        "seed",
    )
    running = "run_dir", "device", "precision", "workers"
    flags.add_settings(parser, (*data, *model, *training, *running))


def run(arguments: argparse.Namespace) -> dict[str, Any] | None:
    settings = flags.stated_settings(arguments)
    request = request_for(arguments.config, arguments.config_file, settings, arguments.resume)
    if arguments.dry_run:
        from headrace.cli.dry_run import dry_run

        return dry_run(request, show=not arguments.json)

    from headrace.api.fit import launch
    from headrace.storage import is_url, without_secrets
    from headrace.train.checkpoint.resuming import resume_command
    from headrace.train.setup.request import Overrides

    tune_allocator()
    ended, signal_number = launch(request, Overrides())
    run_dir = request.config.run_dir or ""
    place = without_secrets(run_dir) if is_url(run_dir) else str(ended.path)
    speaks = detect_launch().rank == 0
    if signal_number:
        if speaks:
            stopped = f"Stopped and saved at step {ended.summary['steps']:,}. To carry on:"
            print(f"{stopped}\n  {resume_command(place)}", file=sys.stderr)
        raise SystemExit(128 + signal_number)
    if not speaks:
        return None
    if "compiled" in ended.summary:
        print(f"Compiled the programs for: {', '.join(ended.summary['compiled'])}.")
        return ended.summary
    _show(ended._task, ended.summary)
    print(f"The checkpoints and report.html are in {place}")
    return {**ended.summary, "run_dir": place}


def _show(task: Task, summary: Mapping[str, Any]) -> None:
    from headrace.reports.run.scores import CHOSE_EPOCH, before_and_after
    from headrace.reports.run.suspects import PAGE, in_summary, verdict

    def in_full(score: Mapping[str, Any]) -> str:
        interval = task.interval(score)
        return task.describe(score) + (f", 95% CI {interval}" if interval else "")

    last, best, test = summary["validation"], summary["best"], summary["test"]
    done = counted(summary["steps"], "update") if summary["steps"] else "the linear probe"
    print(f"Finished {done}" + (f": validation {in_full(last)}." if last else "."))
    if best and best["step"] != summary["steps"]:
        origin = f"step {best['step']:,}" if best["step"] else "the linear probe"
        print(f"The best checkpoint, from {origin}, has {in_full(best)}. `predict` uses that.")
    if best and best["chose_epoch"]:
        print(CHOSE_EPOCH)
    if "continued" in summary:
        print(before_and_after(task, summary["continued"]))
    if test:
        print(f"On the test split, scored once, it has {in_full(test)}.")
    if suspects := in_summary(summary):
        print(f"{verdict(suspects)} Open {PAGE} to check them.")
