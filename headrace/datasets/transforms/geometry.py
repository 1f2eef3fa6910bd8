"""Where each output comes from in its image. The kernel and Pillow both draw from this."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from headrace.datasets.decode import native
from headrace.datasets.order import SampleRng

log = logging.getLogger(__name__)

# A placement is one row of an int32 array: a crop of the image, the size to which that is
# resized, the corner of the output within the result, and whether the output is mirrored.
X, Y, WIDTH, HEIGHT, RESIZED_WIDTH, RESIZED_HEIGHT, LEFT, TOP, FLIP = range(9)
CROP = slice(X, HEIGHT + 1)
SIZE = slice(WIDTH, HEIGHT + 1)
RESIZED = slice(RESIZED_WIDTH, RESIZED_HEIGHT + 1)
CORNER = slice(LEFT, TOP + 1)

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MOST_RESIZED_PIXELS = 80_000_000
LONGEST_ENLARGED_SIDE = 32_768
SHAPE_TRIES = 10
BOX_TRIES = 10
BOX_COVERAGE = 0.1


def whole_images(sizes: np.ndarray) -> np.ndarray:
    """Placements that change nothing, for (width, height) rows."""
    placements = np.zeros((len(sizes), 9), np.int32)
    placements[:, SIZE] = placements[:, RESIZED] = sizes
    return placements


def cover(sizes: np.ndarray, frame: tuple[int, int]) -> np.ndarray:
    """The least (width, height) of each aspect ratio that covers `frame`, rounded down."""
    sizes = sizes.astype(np.int64)
    matched = sizes * frame[::-1] // sizes[:, ::-1]
    return np.maximum(matched, frame).clip(max=2**31 - 1)


def fit(sizes: np.ndarray, frame: tuple[int, int]) -> np.ndarray:
    """The largest (width, height) of each aspect ratio that fits in `frame`."""
    return np.rint(sizes / sizes[:, ::-1] * frame[::-1]).clip(1, frame)


def centre(sizes: np.ndarray, frame: tuple[int, int]) -> np.ndarray:
    """The corner of a central `frame`, rounded as torchvision rounds it."""
    room = sizes - np.array(frame)
    return np.where(room < 0, -(-room // 2), np.rint(room / 2))


def fill_margins(images: np.ndarray, placements: np.ndarray, colour: Sequence[int]) -> None:
    """Paint the parts of NHWC outputs that their resized images leave bare."""
    for image, placement in zip(images, placements):
        start = -placement[CORNER]
        (left, top), (right, bottom) = start.clip(0), start + placement[RESIZED]
        image = image[:, ::-1] if placement[FLIP] else image
        image[:top] = image[bottom:] = image[:, :left] = image[:, right:] = colour


def origins(
    placements: np.ndarray, size: tuple[int, int], reflect: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For outputs of (width, height), the row of its resized image that each of their rows shows,
    and the same for the columns. Unless they are reflected, some may lie outside it."""
    columns, rows = (placements[:, CORNER][:, [i]] + np.arange(size[i]) for i in (0, 1))
    columns = np.where(placements[:, [FLIP]], columns[:, ::-1], columns)
    if not reflect:
        return rows, columns
    return _fold(rows, placements[:, [RESIZED_HEIGHT]]), _fold(
        columns, placements[:, [RESIZED_WIDTH]]
    )


def _fold(places: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return sides - 1 - abs(places % np.maximum(2 * sides - 2, 1) - (sides - 1))


def reflect_margins(images: np.ndarray, placements: np.ndarray) -> None:
    """Fill the bare parts of NHWC outputs from the rest, which must hold what they reflect."""
    size = images.shape[2], images.shape[1]
    pairs = zip(origins(placements, size, False), origins(placements, size, True))
    for lines, (shown, wanted) in zip((images, images.swapaxes(1, 2)), pairs):
        image, line = np.nonzero(shown != wanted)
        lines[image, line] = lines[image, abs(wanted[image, line] - shown[image, 0])]


def random_crops(
    sizes: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float], rng: SampleRng
) -> np.ndarray:
    """An (x, y, width, height) row per image, distributed as torchvision's RandomResizedCrop."""
    numbers = rng.uniform(2, SHAPE_TRIES + 1)
    crops, kernel = np.empty((len(sizes), 4), np.int32), native.kernel()
    if kernel:
        sizes = np.ascontiguousarray(sizes, np.int32)
        kernel.crops(sizes, numbers, SHAPE_TRIES, tuple(scale), tuple(ratio), crops)
        return crops
    width, height = sizes.T.astype(np.float64)[:, :, None]
    area = width * height * (scale[0] + (scale[1] - scale[0]) * numbers[:, 0])
    aspect = ratio[0] * np.exp(math.log(ratio[1] / ratio[0]) * numbers[:, 1])
    widths, heights = np.rint(np.sqrt(area * aspect)), np.rint(np.sqrt(area / aspect))
    # The last candidate always fits: the largest central crop of an allowed shape.
    widths[:, -1:] = np.minimum(width, np.rint(height * ratio[1]).clip(1))
    heights[:, -1:] = np.minimum(height, np.rint(width / ratio[0]).clip(1))
    fits = (widths > 0) & (widths <= width) & (heights > 0) & (heights <= height)
    rows, chosen = np.arange(len(sizes)), fits.argmax(axis=1)

    crops[:, 2], crops[:, 3] = widths[rows, chosen], heights[rows, chosen]
    room = sizes - crops[:, 2:]
    central = (chosen == SHAPE_TRIES)[:, None]
    crops[:, :2] = np.where(central, room // 2, numbers[:, :, -1] * (room + 1))
    return crops


def covers_a_box(crops: np.ndarray, sizes: np.ndarray, boxes: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each crop holds enough of one of its image's boxes. With no box, any crop does."""
    counts = np.array([len(each) for each in boxes])
    owners = np.repeat(np.arange(len(boxes)), counts)
    corners = np.concatenate(boxes).reshape(-1, 2, 2) * sizes[owners, None]
    low, high = crops[owners, :2], crops[owners, :2] + crops[owners, 2:]
    overlap = np.minimum(high, corners[:, 1]) - np.maximum(low, corners[:, 0])
    needed = BOX_COVERAGE * (corners[:, 1] - corners[:, 0]).prod(axis=1)
    covered = counts == 0
    covered[owners[overlap.clip(0).prod(axis=1) >= needed]] = True
    return covered


def resize(image: Image.Image, placement: np.ndarray, interpolation: str) -> Image.Image:
    """The whole resized image, but only the middle of a sliver that would swell to gigabytes."""
    resized = placement[RESIZED]
    # An even cut at each end leaves a later centre crop where it would have been.
    cut = (resized - np.maximum(placement[SIZE], LONGEST_ENLARGED_SIDE)).clip(0) // 4 * 2
    width, height = (resized - 2 * cut).tolist()
    if not cut.any():
        return image.resize((width, height), FILTERS[interpolation])
    _warn_of_slivers()
    placement[CORNER] = cut
    return Image.fromarray(draw(np.asarray(image), placement, (width, height), interpolation))


@functools.lru_cache(maxsize=None)
def _warn_of_slivers() -> None:
    log.warning(
        f"Resize would stretch a very narrow image to over {LONGEST_ENLARGED_SIDE:,} pixels. "
        "It keeps only that much of the middle of such images."
    )


def draw(
    pixels: np.ndarray, placement: np.ndarray, size: tuple[int, int], interpolation: str
) -> np.ndarray:
    """The plain form of the kernel's crop, resize and flip, with the same result."""
    x, y, width, height, new_width, new_height, left, top, flip = placement.tolist()
    image = Image.fromarray(pixels[y : y + height, x : x + width])
    if new_width * new_height > MOST_RESIZED_PIXELS:
        # A sliver of an image would swell to gigabytes, so resize only the part that is kept.
        scale = np.array([width / new_width, height / new_height] * 2)
        kept = np.clip([left, top, left + size[0], top + size[1]] * scale, 0, [width, height] * 2)
        image = image.resize(size, FILTERS[interpolation], tuple(kept.tolist()))
        (width, height), (new_width, new_height), left, top = size, size, 0, 0
    # Pillow before 13 always resizes across first. Fix the order, so that no batch depends on it.
    down_first = height - new_height > max(0, 2 * (width - new_width))
    halfway = (width, new_height) if down_first else (new_width, height)
    for stage in (halfway, (new_width, new_height)):
        image = image.resize(stage, FILTERS[interpolation])
    result = np.asarray(image.crop((left, top, left + size[0], top + size[1])))
    return result[:, ::-1] if flip else result
