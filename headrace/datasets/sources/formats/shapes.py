"""The quickstart's dataset: drawn shapes, saved as class folders of JPEG files."""

from __future__ import annotations

import colorsys
import logging
import math
import random
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

from headrace.storage.cache_folder import cache_folder, locked

log = logging.getLogger(__name__)

CLASSES = ("cross", "disc", "ring", "square", "star", "triangle")
PER_CLASS = {"train": 250, "validation": 50}
SIDE = 96
SUPERSAMPLING = 2


def shapes_folder() -> Path:
    """Draw the set into the user's cache the first time."""
    home = cache_folder() / "shapes-v1"
    folder, partial = home / "shapes", home / "partial"
    with locked(home):
        if not folder.is_dir():
            log.info(f"Drawing the quickstart's images into {folder}.")
            shutil.rmtree(partial, ignore_errors=True)
            draw_dataset(partial, PER_CLASS)
            partial.rename(folder)
    return folder


def draw_dataset(folder: Path, per_class: dict[str, int]) -> None:
    for split, count in per_class.items():
        for name in CLASSES:
            (folder / split / name).mkdir(parents=True)
            for i in range(count):
                image = _draw(name, random.Random(f"{split}/{name}/{i}"))
                image.save(folder / split / name / f"{i:03d}.jpg", quality=90)


def _colour(rng: random.Random, low: float, high: float) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.7), rng.uniform(low, high))
    return tuple(round(255 * channel) for channel in rgb)


def _draw(name: str, rng: random.Random) -> Image.Image:
    side = SIDE * SUPERSAMPLING
    image = Image.new("RGB", (side, side), _colour(rng, 0.1, 0.4))
    pen = ImageDraw.Draw(image)
    for _ in range(6):
        pen.line([rng.uniform(0, side) for _ in range(4)], _colour(rng, 0.1, 0.55), 3)
    x, y = (side * rng.uniform(0.42, 0.58) for _ in range(2))
    radius, turn, ink = side * rng.uniform(0.22, 0.32), rng.uniform(0, 7), _colour(rng, 0.8, 1)

    def around(*reaches: float) -> list[tuple[float, float]]:
        angles = [turn + math.tau * i / len(reaches) for i in range(len(reaches))]
        return [
            (x + radius * reach * math.cos(angle), y + radius * reach * math.sin(angle))
            for reach, angle in zip(reaches, angles)
        ]

    if name == "cross":
        ends = around(1, 1, 1, 1)
        for arm in (ends[::2], ends[1::2]):
            pen.line(arm, ink, round(0.4 * radius))
    elif name == "ring":
        pen.ellipse(
            (x - radius, y - radius, x + radius, y + radius), None, ink, round(0.3 * radius)
        )
    else:
        outlines = {"disc": [1.0] * 48, "square": [1.1] * 4, "star": [1.1, 0.45] * 5}
        pen.polygon(around(*outlines.get(name, [1.1] * 3)), ink)
    return image.reduce(SUPERSAMPLING)
