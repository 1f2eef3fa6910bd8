"""Small images and datasets, written without any of Headrace's own code."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

CLASSES = ("ant", "bee", "cat")
SHARED = Path(__file__).parents[2] / "shared"

needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(),
    reason="needs real photos in ../shared, which are not ours to ship",
)


def picture(seed, size=(61, 47), tint=None):
    """Smooth colour with sharp noise on it, so that a shift of one pixel shows."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (5, 6, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC), np.float64)
    pixels = 0.7 * pixels + random.integers(0, 77, pixels.shape)
    if tint is not None:
        pixels = 0.6 * pixels + 100 * np.eye(3)[tint]
    return Image.fromarray(pixels.astype(np.uint8))


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def samples(split, count):
    """(key, label, JPEG) in a folder's order. The classes differ in tint, and in size."""
    labels = sorted((0, 1, 2, 0, 1, 0)[i % 6] for i in range(count))
    for i, label in enumerate(labels):
        image = picture([len(split), i], (50 + i % 17, 40 + 3 * (i % 11)), tint=label)
        yield f"{split}{i:04d}", label, encode(image, quality=90, subsampling=i % 3)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_folder(root, **counts):
    for split, count in (counts or {"train": 12, "validation": 6}).items():
        for key, label, jpeg in samples(split, count):
            write(root / split / CLASSES[label] / f"{key}.jpg", jpeg)
    return root
