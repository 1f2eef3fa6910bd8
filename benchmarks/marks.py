"""Whether `finetune` learns a small mark near the edge of a wide image, and its heat map finds it.

python benchmarks/marks.py FOLDER_OF_JPEGS
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from comparison import find_photos
from PIL import Image, ImageOps

import headrace

SIZE, MARK, COUNTS = (768, 128), 14, {"train": 200, "val": 60}


def write_strips(photos: list[Path], folder: Path) -> dict[Path, tuple[int, int]]:
    """Grey strips of the photos, half with a red square. Returns the validation marks' corners."""
    chance, corners = np.random.default_rng(0), {}
    splits = [split for split, count in COUNTS.items() for _ in range(count)]
    for number, (split, photo) in enumerate(zip(splits, chance.permutation(photos))):
        strip = ImageOps.fit(Image.open(photo).convert("L"), SIZE).convert("RGB")
        inset, y = chance.integers(4, (24, SIZE[1] - MARK - 4)).tolist()
        x, is_marked = SIZE[0] - MARK - inset if chance.random() < 0.5 else inset, number % 2
        strip.paste("red", (x, y, x + MARK * is_marked, y + MARK))
        file = folder / split / ("marked" if is_marked else "clean") / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        strip.save(file)
        if is_marked and split == "val":
            corners[file] = x, y
    return corners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the images and the run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        corners = write_strips(find_photos(arguments.photos), work / "strips")
        run = headrace.fit(
            "finetune", data_path=work / "strips", run_dir=work / "run", validation_mode="after"
        )
        model, gaps = headrace.load_model(run.path), []
        for file, corner in corners.items():
            heat = model.heat_map(file, "marked").heat
            peak = np.add(np.unravel_index(heat.argmax(), heat.shape), 0.5) / heat.shape
            gaps.append(max(np.abs(peak[::-1] * SIZE - corner - MARK / 2).max() - MARK / 2, 0))
    print(
        f"Top-1 is {run.summary['validation']['top1']:.1%}. Of {len(gaps)} heat maps, "
        f"{gaps.count(0)} peak on the mark, and the furthest {max(gaps):.0f} pixels from it."
    )


if __name__ == "__main__":
    main()
