"""The C extension that kernel/ builds. Arrays are contiguous."""

from typing import Any

import numpy as np

def write(files: tuple[tuple[bytes, Any], ...], partial: bytes, /) -> None:
    """Write each (path, contents) at `partial`, and then rename it. Stops at an OSError."""

def read(spans: tuple[tuple[bytes, int, int], ...], limit: int, /) -> list[memoryview | int]:
    """The bytes at each (path, offset, size), or an errno. A size of -1 is the whole file."""

def measure(images: list[Any], exif_rotation: bool, sizes: np.ndarray, /) -> None:
    """Put each upright (width, height) in int32 `sizes`: zeros for an image that is declined."""

def render(
    images: list[Any] | np.ndarray,
    placements: np.ndarray,
    outputs: list[np.ndarray],
    filters: bytes,
    exif_rotation: bool,
    reduce: bool,
    simd: int,
    background: int = -1,
    /,
) -> bytes:
    """Draw files or RGB arrays into one NHWC output per view. Each byte says if that worked.

    `background` is 0xRRGGBB, or -1 to drop an alpha channel. `simd` is 0 for no vector
    instructions, 1 for all that the processor has, and 2 for all but AVX-512.
    """

def forget() -> int:
    """Drop the seek points that `render` has kept in memory, and return the bytes they took."""

def use_store(file: int, file_to_append: int, /) -> None:
    """Keep seek points in the file of these two descriptors, the second opened with O_APPEND."""

def wants_room(granted: int, low: int, has_use: bool, /) -> bool:
    """Let that file grow by more bytes. True if it needs room, and has under `low` left."""

def adjust(images: np.ndarray, operations: np.ndarray, count: int, simd: int, /) -> None:
    """Apply `count` float32 (operation, amount) pairs to each NHWC image, in place."""

def augment(images: np.ndarray, operations: np.ndarray, count: int, simd: int, /) -> None:
    """Apply `count` of policy.c's operations, each seven float64, to each NHWC image, in place."""

def look_up(levels: np.ndarray, table: np.ndarray, out: np.ndarray, /) -> None:
    """Convert NHWC bytes through a 3 x 256 table of 16-bit or 32-bit values."""

def tile(jpeg: Any, tile_width: int, /) -> bytes | None:
    """The JPEG with restart markers, or None where it cannot be rewritten losslessly."""

def keys(positions: np.ndarray, key: int, /) -> None:
    """As `order.keys_for`, in place, on uint64."""

def shuffle(indices: np.ndarray, length: int, keys: np.ndarray, /) -> None:
    """As `order.shuffled`, in place, on int64, with a uint64 key for each round."""

def uniform(keys: np.ndarray, drawn: int, out: np.ndarray, /) -> None:
    """As `SampleRng.uniform`, into a float64 row for each key."""

def crops(
    sizes: np.ndarray,
    numbers: np.ndarray,
    tries: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    out: np.ndarray,
    /,
) -> None:
    """As `geometry.random_crops`, from int32 sizes to int32 crops."""

def simd() -> str | None:
    """The vector instructions in use."""

def formats() -> str:
    """Those that this build decodes, such as "JPEG, PNG, WebP"."""
