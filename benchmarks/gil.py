"""The share of a loader's time in which it holds the GIL, as py-spy samples it from outside.

    pip install py-spy
    python benchmarks/gil.py FOLDER_OF_JPEGS

With one worker, that share is what limits how many workers can ever be busy at once.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from comparison import find_photos, link_photos, write_cifar

import headrace

SECONDS, RATE = 15, 400


def load_for_ever(recipe: str, settings: dict[str, Any], is_warm: Any) -> None:
    loader = headrace.get_data(headrace.load_config(recipe, replicas=1, workers=1, **settings))
    for epoch in itertools.count():
        for _ in loader.micro_batches(epoch):
            pass
        is_warm.set()


def gil_share(recipe: str, settings: dict[str, Any], samples: Path) -> float:
    is_warm = multiprocessing.Event()
    loader = multiprocessing.Process(target=load_for_ever, args=(recipe, settings, is_warm))
    loader.start()
    try:
        if not is_warm.wait(300):
            raise SystemExit(f"{recipe}'s loader did not finish an epoch.")
        spy = ["py-spy", "record", "--gil", "--nonblocking", "--format", "raw"]
        spy += ["--pid", loader.pid, "--duration", SECONDS, "--rate", RATE, "--output", samples]
        subprocess.run([*map(str, spy)], check=True, stdout=subprocess.DEVNULL)
    finally:
        loader.kill()
    held = sum(int(line.split()[-1]) for line in samples.read_text().splitlines())
    return held / (SECONDS * RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for py-spy's stacks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, os.environ["HEADRACE_CACHE"] = Path(name), f"{name}/cache"
        photos = link_photos(find_photos(arguments.photos), work / "photos", 10_000)
        jobs = {
            "resnet50_gpu": {"data": "folder", "data_path": photos, "auto_augment": "trivial"},
            "cifar10": {"data_path": write_cifar(work / "cifar", 50_000)},
        }
        print("| Recipe, with TrivialAugment | Holding the GIL |\n|---|--:|")
        for recipe, settings in jobs.items():
            share = gil_share(recipe, settings, (arguments.keep or work) / f"{recipe}.txt")
            print(f"| `{recipe}` | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
