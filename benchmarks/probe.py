"""The linear probe and `suggest`, in CPU time and peak memory, start-up included.

    python benchmarks/probe.py runs ../earlier DATASET   # a first probe, and one after corrections
    python benchmarks/probe.py fit ../earlier            # 2,000 classes of 10 made-up images
    python benchmarks/probe.py suggest                   # 100,000 cached features

against_release.py says how to make the earlier checkout.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

HERE = Path(__file__).parents[1]


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    result: Any


def measure(checkout: Path, work: Path, *arguments: object) -> Measured:
    variables = {"PYTHONPATH": str(checkout.absolute()), "HEADRACE_CACHE": f"{work}/cache"}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, cwd=work, env={**os.environ, **variables}, stdout=subprocess.PIPE
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return Measured(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, json.loads(output))


def show(rows: dict[str, Measured], against: dict[str, str]) -> None:
    print("| Job | CPU seconds | Peak GB | Share of the time | Result |\n|---|--:|--:|---|---|")
    for job, (seconds, gigabytes, result) in rows.items():
        other = against.get(job)
        share = f"{seconds / rows[other].seconds:.0%} of {other}" if other else ""
        print(f"| {job} | {seconds:.1f} | {gigabytes:.2f} | {share} | {result} |")


def runs(work: Path, earlier: Path, dataset: Path, model: str) -> None:
    """The corrections move 20 training images to another class, and leave out 5."""
    files = sorted(dataset.absolute().glob("train/*/*"))
    chosen = np.random.default_rng(0).choice(len(files), 25, replace=False)
    lines = [f"{files[n]},{files[0].parent.name * (i < 20)}\n" for i, n in enumerate(chosen)]
    (work / "corrections.csv").write_text("".join(["image,label\n", *lines]))

    def probe(checkout: Path, *flags: str) -> Measured:
        command = "train", "--config", "probe", "--data-path", dataset.absolute(), "--json"
        found = measure(checkout, work, "-m", "headrace", *command, "--model", model, *flags)
        return found._replace(result=f"top-1 {found.result['best']['top1']:.1%}")

    rows = {"earlier": probe(earlier), "first": probe(HERE)}
    rows["second"] = probe(HERE, "--corrections", "corrections.csv")
    show(rows, {"first": "earlier", "second": "first"})


def fit(work: Path, earlier: Path, classes: int, width: int) -> None:
    """Only the fit's own time counts."""
    rows = {}
    for name, checkout in (("now", HERE), ("earlier", earlier)):
        found = measure(checkout, work, Path(__file__).absolute(), "--fit", classes, width)
        rows[name] = found._replace(seconds=found.result[0], result=f"top-1 {found.result[1]:.1%}")
    show(rows, {"now": "earlier"})


def fit_once(classes: int, width: int) -> tuple[float, float]:
    """Gaussian classes that overlap."""
    import torch

    try:
        from headrace.tasks.logistic_regression import assign_folds, fit_logistic
    except ImportError:  # release 0.2
        from headrace.models.regression import assign_folds
        from headrace.models.regression import fit_regression as fit_logistic

    torch.manual_seed(0)
    labels, centres = torch.arange(classes).repeat(10), torch.randn(classes, width)
    seen, unseen = centres[labels] + torch.randn(2, len(labels), width) * width**0.25 / 1.6
    folds = assign_folds(labels.numpy(), None, np.arange(len(labels)))
    began = time.process_time()
    found = fit_logistic(seen, labels, classes, torch.ones(len(labels)), folds)
    seconds = time.process_time() - began
    said = torch.cat([(part @ found.weight.T + found.bias).argmax(1) for part in unseen.split(999)])
    return seconds, float((said == labels).float().mean())


def suggest(work: Path, images: int, model: str) -> None:
    """The images are tiny, so that the cache fills quickly. The features are of full width."""
    chance = np.random.default_rng(0)
    for number in range(images):
        folder = work / "pool" / str(number // 1000)
        folder.mkdir(parents=True, exist_ok=True)
        colours = Image.fromarray(chance.integers(256, size=(2, 2, 3), dtype=np.uint8))
        colours.resize((14, 14)).save(folder / f"{number}.jpg")
    command = "-m", "headrace", "suggest", "pool", "--json", "--model", model
    command += "--image-size", "14", "--micro-batch-size", "500"
    chosen = measure(HERE, work, *command).result["images"]
    lines = (f"{name},{'abcde'[n % 5]}\n" for n, name in enumerate(chosen))
    (work / "labels.csv").write_text("".join(["image,label\n", *lines]))
    rounds = {"no labels": (), "30 labels": ("--labels", "labels.csv")}
    found = {name: measure(HERE, work, *command, *flags) for name, flags in rounds.items()}
    show({name: each._replace(result="") for name, each in found.items()}, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    parsers = {job: jobs.add_parser(job.__name__) for job in (runs, fit, suggest)}
    for job, own in parsers.items():
        own.set_defaults(job=job)
        if job is not suggest:
            own.add_argument("earlier", type=Path)
        if job is not fit:
            own.add_argument("--model", default="facebook/dinov2-small")
    parsers[runs].add_argument("dataset", type=Path)
    parsers[fit].add_argument("--classes", type=int, default=2000)
    parsers[fit].add_argument("--width", type=int, default=384)
    parsers[suggest].add_argument("--images", type=int, default=100_000)
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as work:
        arguments.pop("job")(Path(work), **arguments)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--fit"]:
        print(json.dumps(fit_once(*map(int, sys.argv[2:]))))
    else:
        main()
