"""How indexing scales with samples, and what 14 million of them cost in memory. Linux only.

python benchmarks/indexing.py
"""

from __future__ import annotations

import io
import multiprocessing
import os
import re
import resource
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image

import headrace
from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.formats import shards, tars
from headrace.datasets.sources.index import Rows
from headrace.storage import locate

SHARDS = 1300
MANY = 14_000_000


def jpeg() -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_shards(folder: Path, per_shard: int) -> Path:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for i in range(per_shard):
            for name, data in ((f"{i:09d}.jpg", jpeg()), (f"{i:09d}.cls", b"%d" % i)):
                member = tarfile.TarInfo(name)
                member.size, member.mtime = (
                    len(data),
                    0.5,
                )  # a PAX header each, as webdataset writes
                archive.addfile(member, io.BytesIO(data))
    folder.mkdir()
    for shard in range(SHARDS):
        (folder / f"train-{shard:06d}.tar").write_bytes(buffer.getvalue())
    return folder


def seconds_to_open(folder: Path) -> float:
    began = time.perf_counter()
    headrace.open_dataset(folder)
    return time.perf_counter() - began


def scaling(work: Path) -> None:
    print("| Samples | Indexing, s | Per sample, µs | Reopening, s |\n|--:|--:|--:|--:|")
    for per_shard in (5, 15, 50):
        folder, trials = write_shards(work / f"{per_shard}", per_shard), []
        for trial in range(3):
            os.environ["HEADRACE_CACHE"] = str(work / f"cache{trial}")
            trials.append((seconds_to_open(folder), seconds_to_open(folder)))
        first, again = map(statistics.median, zip(*trials))
        count = per_shard * SHARDS
        print(f"| {count:,} | {first:.2f} | {first / count * 1e6:.0f} | {again:.3f} |", flush=True)


def repeated_rows(path: Path, shard: Path) -> Rows:
    """Stands in for scanning 1.4 TB: each shard claims its first image many times over."""
    first, count = tars._scan(path, shard), -(-MANY // SHARDS)
    names = [f"n{i % 21841:08d}_{i:05d}.jpg" for i in range(count)]
    return Rows(
        names,
        [i % 21841 for i in range(count)],
        first.offsets[:1] * count,
        first.sizes[:1] * count,
        [()] * count,
    )


def megabytes() -> float:
    """Of this process and its workers, with shared pages counted once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(re.findall(r"Pss: +(\d+)", text)[0]) for text in texts) / 1e3


def memory(work: Path) -> None:
    kind = shards.ShardFormat(**{**vars(tars.WEBDATASET), "scan": repeated_rows})
    os.environ["HEADRACE_CACHE"] = str(work / "large")
    sources = [
        headrace.open_dataset(work / "50"),
        shards.find_shards(kind, locate(work / "5"), DataSpec())["train"](),
    ]
    size = sum(file.stat().st_size for file in (work / "large").rglob("*") if file.is_file())
    print(f"\n{len(sources[1]):,} samples: the index takes {size / 1e6:.0f} MB in the cache.\n")
    print("| Workers | Memory beyond a small set's, MB |\n|---|--:|")
    pipeline = headrace.get_preprocessing_pipeline(True, 8, eightbit=True)
    transforms = {"threads": pipeline, "processes": lambda image: pipeline(image)}
    runs = [(name, workers) for name in transforms for workers in (1, 8)]
    used = []
    for source in sources:
        for name, workers in runs:
            with headrace.Loader(source, transforms[name], 256, True, workers=workers) as loader:
                batches = iter(loader)
                for _ in range(60):
                    next(batches)
                used.append(megabytes())
    for (name, workers), small, large in zip(runs, used, used[len(runs) :]):
        print(f"| {workers} ({name}) | {large - small:.0f} |")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with tempfile.TemporaryDirectory() as folder:
        scaling(Path(folder))
        memory(Path(folder))
