"""Train a model from a recipe, with any setting on top as a flag."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.cli import flags
from headrace.cli.tuning import tune_process
from headrace.config.launch import detect_launch
from headrace.config.settings import Config
from headrace.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config RECIPE [--SETTING VALUE]... [--resume] [--dry-run] [--json]"
    flags.add_recipe(parser)
    parser.add_argument("--resume", action="store_true", help="carry on from the last checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and do nothing")
    flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any] | None:
    run_dir = flags.stated_settings(arguments).get("run_dir")
    own_settings = Path(arguments.config or Path(run_dir or "", "config.yaml"))
    is_a_runs = (
        own_settings.name == "config.yaml" and own_settings.with_name("metrics.jsonl").exists()
    )
    if arguments.resume and is_a_runs and not arguments.config_file:
        # The run may have been moved or copied since it wrote its own folder's name.
        arguments.config = str(own_settings)
        config = replace(flags.config_from(arguments), run_dir=run_dir or str(own_settings.parent))
    else:
        config = flags.config_from(arguments)
        if arguments.resume and run_dir and config.data == "auto" and not config.data_path:
            raise SettingsError(
                f"{run_dir} holds no run to resume. Check the path, or give a --data-path to "
                "start one there."
            )
    if arguments.dry_run:
        from headrace.cli.dry_run import dry_run

        return dry_run(config, show=not arguments.json)
    return _train(config, Path(arguments.config or config.model.replace(":", "-")).stem, arguments)


def _train(config: Config, name: str, arguments: argparse.Namespace) -> dict[str, Any] | None:
    from headrace.train.evaluation import describe_score
    from headrace.train.run import train
    from headrace.train.signals import Stopped

    tune_process()
    try:
        summary = train(config, name, arguments.resume)
    except Stopped as stop:
        if detect_launch().rank == 0:
            print(stop, file=sys.stderr)
        raise SystemExit(stop.exit_status) from None
    if summary and "compiled" in summary:
        print(f"Compiled the programs for: {', '.join(summary['compiled'])}.")
    elif summary:
        score, best = summary["validation"], summary["best"]
        ending = f": validation {describe_score(score)}" if score else ""
        print(f"Finished {summary['steps']:,} updates{ending}.")
        if best and score and best["top1"] > score["top1"]:
            print(f"The best checkpoint, from step {best['step']:,}, has {describe_score(best)}.")
        print(f"The checkpoints and report.html are in {summary['run_dir']}")
    return summary
