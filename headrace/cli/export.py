"""Write model.onnx, and keep the fastest runtime that gives the same answers."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from headrace.cli import flags
from headrace.cli.console import print_table
from headrace.cli.trained import MODEL_FLAGS, add_checkpoint, open_trained
from headrace.cli.tuning import exiting_on_termination, tune_process
from headrace.config.launch import detect_launch
from headrace.config.phases import with_preprocessing
from headrace.errors import SettingsError
from headrace.export import folder as folders
from headrace.export.options import Options, require_extra
from headrace.export.runtimes import CANDIDATES
from headrace.files import user_path

IMAGE_FLAGS = ("image_size", "resize_mode", "crop_ratio", "crop_mode", "interpolation", "workers")
TIMING_HEADER = ("Batch", "Latency, ms", "99% interval", "Images/s", "Speed-up")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--checkpoint PATH | --model NAME --pretrained) --output DIR ..."
    add_checkpoint(parser, "a checkpoint or a run folder")
    output = "a new folder, or an earlier export to replace"
    parser.add_argument("--output", required=True, metavar="DIR", help=output)

    def add(name: str, metavar: str, text: str, **options: Any) -> None:
        default = getattr(Options, name.replace("-", "_"))
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += "" if default is None else f" (default: {shown})"
        parser.add_argument(f"--{name}", metavar=metavar, default=default, help=text, **options)

    slow = " and ".join(name for name, candidate in CANDIDATES.items() if candidate.slow)
    names = f"runtimes to try: all, or some of {', '.join(CANDIDATES)} (default: all but {slow})"
    add("candidates", "RUNTIME", names, nargs="+")
    sizes = "batch sizes to time; the first decides the fastest runtime"
    add("batch-sizes", "N", sizes, nargs="+", type=flags.positive)
    add("metric-drop", "FRACTION", "top-1, mAP or R² that int8 or float16 may lose", type=float)
    add("tolerance", "FLOAT", "rtol and atol for comparing float32 outputs", type=float)
    add("samples", "N", "maximum number of images to verify on", type=flags.positive)
    add("time-limit", "SECONDS", "time limit for each runtime", type=float)
    add("measure-time", "SECONDS", "maximum time to measure one batch size", type=float)
    add("threads", "N", "CPU threads for each runtime (default: all cores)", type=flags.positive)
    common = "data_path", *MODEL_FLAGS, "image_size"
    flags.add_settings(parser, common, (*common, *flags.DATA_SETTINGS, *IMAGE_FLAGS))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    stated, target = flags.stated_settings(arguments), user_path(arguments.output)
    require_extra()
    if detect_launch().size > 1:
        raise SettingsError("Processes would spoil each other's timings. Export with no launcher.")
    if arguments.checkpoint and folders.is_export(arguments.checkpoint):
        raise SettingsError(
            f"{arguments.checkpoint} is already an export. Give the checkpoint that it came from."
        )
    folders.require_room(target)
    trained = open_trained(arguments.checkpoint, stated)
    trained = replace(trained, config=with_preprocessing(trained.config))

    from headrace.api.exporting import verification_data
    from headrace.export.classifier import export_classifier

    tune_process()
    data = verification_data(trained, stated, options.samples)
    with exiting_on_termination():
        report = export_classifier(trained, data, options, target)
    if not arguments.json:
        _print_report(report, target)
    return {"output": str(target), **report}


def _print_report(report: Mapping[str, Any], target: Path) -> None:
    from headrace.export.verification.judge import METRICS

    labelled = report["original_top1"] is not None
    title, form = METRICS[report["metric"]]
    header = (
        "Candidate",
        "Result",
        "MB",
        title if labelled else "Agreement",
    )
    table: list[tuple[str, ...]] = [(*header, *TIMING_HEADER)]
    for row in report["candidates"]:
        score = row["top1" if labelled else "agreement"]
        size = "" if row["bytes"] is None else f"{row['bytes'] / 1e6:.1f}"
        start = row["name"], row["status"], size, "" if score is None else format(score, form)
        for line, cells in enumerate([*map(_timing_cells, row["timings"])] or [("",) * 5]):
            table.append((*(("",) * 4 if line else start), *cells))
    print_table(table, right=range(2, 9))
    print()
    for row in report["candidates"]:
        if row["reason"]:
            print(f"{row['name']}: {row['reason']}.")
    original = (
        f", on which the original scores {report['original_top1']:{form}}" if labelled else ""
    )
    print(f"Verified on {report['verification_samples']:,} images{original}.")
    chosen = next(row for row in report["candidates"] if row["name"] == report["chosen"])
    if chosen["status_agreement"] is not None:
        print(f"The export gives {chosen['status_agreement']:.1%} of them the original's status.")
    print(f"Chose {report['chosen']}. The export is in {target}")


def _timing_cells(timing: Mapping[str, Any]) -> tuple[str, ...]:
    interval, speedup = timing["interval_ms"], timing["speedup"]
    return (
        str(timing["batch_size"]),
        f"{timing['latency_ms']:.2f}",
        f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "too few calls",
        f"{timing['images_per_second']:,.1f}",
        f"{speedup:.2f}×" if speedup else "",
    )
