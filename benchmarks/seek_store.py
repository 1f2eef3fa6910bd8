"""What a look-up of seek points costs in a small store and in one of ImageNet's size.

    python benchmarks/seek_store.py FOLDER_OF_JPEGS [--entries 1300000]

The large store is filled up with small JPEGs that differ in a comment. Both then serve the same
1,000 photos to a new process each. The two take turns, epoch by epoch.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import contenders
from comparison import Row, copy_photos, find_photos

import headrace
from headrace.datasets.decode.seek_store import find_seek_points
from headrace.datasets.sources.formats.synthetic import photo_like_jpeg

PHOTOS, CHUNK = 1000, 1000


def fill(cache: Path, files: Path, others: int) -> None:
    os.environ["HEADRACE_CACHE"] = str(cache)
    headrace.check(files, audit=False, seek_points=True)
    jpeg = photo_like_jpeg(0, (128, 128))
    for start in range(0, others, CHUNK):
        comments = (b"\xff\xfe\x00\x0a%08d" % n for n in range(start, start + CHUNK))
        find_seek_points([memoryview(jpeg[:2] + each + jpeg[2:]) for each in comments], None)


@functools.lru_cache(None)
def loader(cache: Path, files: Path) -> Callable[[], int]:
    os.environ["HEADRACE_CACHE"] = str(cache)
    return contenders.ours(files, "train", 1)


def epoch(cache: Path, files: Path) -> tuple[float, int]:
    """Images per CPU second, and the process's private megabytes."""
    began = time.process_time()
    rate = loader(cache, files)() / (time.process_time() - began)
    private = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return rate, int(private[1]) // 1024


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--entries", type=int, default=1_300_000)
    parser.add_argument("--rounds", type=int, default=60)
    a = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        files = copy_photos(find_photos(a.photos), Path(work, "photos"), PHOTOS)
        caches = {Path(work, "large"): a.entries - PHOTOS, Path(work, "small"): 0}
        for cache, others in caches.items():
            with new_process() as process:
                process.submit(fill, cache, files, others).result()
            size = next(cache.glob("remote/*/store")).stat().st_size - (32 << 20)
            print(f"The {cache.name} store's records take {size / 1e6:.1f} MB.")
        print(f"The photos take {sum(f.stat().st_size for f in files.glob('*/*')) / 1e6:.0f} MB.")
        with new_process() as one, new_process() as other:
            turns = list(zip((one, other), caches))
            rounds = [
                [p.submit(epoch, c, files).result() for p, c in turns] for _ in range(a.rounds)
            ]
    (large, in_large), (small, in_small) = (zip(*each) for each in zip(*rounds))
    print(Row.HEADING, Row(f"{a.entries:,} entries", f"{PHOTOS:,}", large, small, 0.97), sep="\n")
    print(f"Private memory is at most {max(in_large)} MB, against {max(in_small)} MB.")


if __name__ == "__main__":
    main()
