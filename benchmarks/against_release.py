"""This checkout beside an earlier one, in turns: loaders, augmentation policies and `check`.

    git worktree add ../earlier COMMIT && (cd ../earlier && python setup.py build_ext --inplace)
    python benchmarks/against_release.py ../earlier FOLDER_OF_JPEGS

Rates are images per second of CPU time, and so hardly depend on what else the machine is doing.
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

import numpy as np
from comparison import Row, find_photos, link_photos, write_cifar
from PIL import Image

COUNT = 1000


def loader_rate(recipe: str, **settings: object) -> float:
    import headrace

    geometry = {"micro_batch_size": 100, "gradient_accumulation": 1, "replicas": 1, "workers": 1}
    loader = headrace.get_data(headrace.load_config(recipe, **geometry, **settings))
    list(loader)
    loader.set_epoch(1)
    began = time.process_time()
    return sum(len(labels) for _, labels in loader) / (time.process_time() - began)


def check_rate(path: Path) -> float:
    from headrace.cli import main

    began = time.process_time()
    main(["check", str(path), "--json"])
    return len(list(path.glob("*/*"))) / (time.process_time() - began)


def measure(work: Path) -> dict[str, float]:
    photos = {"data": "folder", "data_path": str(work / "photos")}
    return {
        **{
            p: loader_rate("resnet50_gpu", auto_augment=p, **photos)
            for p in ("none", "trivial", "rand")
        },
        "cifar10": loader_rate("cifar10", data_path=str(work / "cifar")),
        **{f"check {name}": check_rate(work / name) for name in ("few", "many")},
    }


def write_data(photos: list[Path], work: Path) -> None:
    """For `check`, each image is another crop, since exact copies would make the audit easy."""
    link_photos(photos, work / "photos", COUNT)
    write_cifar(work / "cifar", 10_000)
    chance = np.random.default_rng(0)
    for number in range(3000):
        photo = Image.open(photos[number % len(photos)]).convert("RGB")
        left, top = chance.random(2) * photo.size * 0.4
        crop = photo.crop((left, top, left + photo.width * 0.6, top + photo.height * 0.6))
        for name in ("few", "many")[number >= 300 :]:
            (work / name / str(number % 5)).mkdir(parents=True, exist_ok=True)
            crop.save(work / name / str(number % 5) / f"{number}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        write_data(find_photos(arguments.photos), Path(work))
        results: dict[Path, list[dict[str, float]]] = {
            Path(__file__).parents[1]: [],
            arguments.earlier: [],
        }
        for checkout in list(results) * arguments.rounds:
            variables = {
                "PYTHONPATH": str(checkout.absolute()),
                "HEADRACE_CACHE": f"{work}/cache",
                "OMP_NUM_THREADS": "1",
            }
            output = subprocess.run(
                [sys.executable, __file__, "--measure", work],
                env={**os.environ, **variables},
                capture_output=True,
                check=True,
            )
            results[checkout].append(json.loads(output.stdout.splitlines()[-1]))
    ours, theirs = (
        {job: [each[job] for each in rounds] for job in rounds[0]} for rounds in results.values()
    )
    print(Row.HEADING)
    for job in ours:
        print(Row(job, "the earlier checkout", ours[job], theirs[job]))
    print(Row("trivial", "no policy", ours["trivial"], ours["none"], 1 / 1.1))
    print(Row("check many", "a tenth as many", ours["check many"], ours["check few"], 10 / 12))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(Path(sys.argv[2]))))
    else:
        main()
