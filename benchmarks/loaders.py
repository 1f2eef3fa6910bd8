"""Headrace's loader beside its peers: median ratios over rounds taken in turn.

pip install nvidia-dali-cuda120 torchcodec turboloader
python benchmarks/loaders.py FOLDER_OF_JPEGS [--chart docs/speed.svg]
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import contenders
import training
from comparison import Row, copy_photos, draw_chart, find_photos, in_turn, link_photos
from PIL import Image

import headrace
from headrace.datasets.decode import seek_store
from headrace.storage.disk_cache import DiskCache

MODULES = {"DALI": "nvidia.dali", "torchcodec": "torchcodec.decoders", "TurboLoader": "turboloader"}


def is_installed(module: str) -> bool:
    try:
        return bool(importlib.import_module(module))
    except ModuleNotFoundError:
        return False


PEERS = {name: is_installed(module) for name, module in MODULES.items()}
HAS_DALI = PEERS["DALI"]


def measure(epochs: dict[str, Callable[[], int]], rounds: int) -> dict[str, list[float]]:
    def rate(epoch: Callable[[], int]) -> float:
        time.sleep(0.3)  # lets the contender before finish what it was prefetching
        began = time.perf_counter()
        return epoch() / (time.perf_counter() - began)

    for epoch in epochs.values():
        epoch()  # starts its workers, and fills the page cache
    return in_turn({name: lambda e=epoch: rate(e) for name, epoch in epochs.items()}, rounds)


def first_and_later(start: Callable[[], Callable[[], int]]) -> tuple[float, float]:
    """The rates of the first epoch and the next two, in a process that is new to the files."""

    def run(results: Any) -> None:
        began = time.perf_counter()
        epoch = start()
        first = epoch() / (time.perf_counter() - began)
        began = time.perf_counter()
        results.send((first, (epoch() + epoch()) / (time.perf_counter() - began)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run, args=(sender,))
    process.start()
    sender.close()
    rates = receiver.recv()
    process.join()
    return rates


def with_no_seek_points(job: Callable[[], Any]) -> Any:
    Path(os.fsdecode(DiskCache(seek_store.NAME, None).path("store"))).unlink(missing_ok=True)
    return job()


def crops(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    files, packed = copy_photos(photos, work / "crops", 3000), work / "packed"
    pack = [sys.executable, "-m", "headrace", "pack", str(files), str(packed)]
    subprocess.run(pack, check=True, capture_output=True)
    with tarfile.open(work / "crops.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for file in sorted(files.glob("*/*")):
            archive.add(file, file.name)
    starts = {
        "torchvision with Pillow": lambda: contenders.torchvision_pillow(files, "train", workers),
        "torchvision at its best": lambda: contenders.torchvision_best(files, workers),
        "ours": lambda: contenders.ours(files, "train", workers),
        "again": lambda: contenders.ours(files, "train", workers, first_epoch=3),
        "DALI": lambda: contenders.dali(files, "train", workers),
        "packed": lambda: contenders.ours(packed, "train", workers),
        "TurboLoader": lambda: contenders.turboloader(work / "crops.tar", workers),
        "torchcodec": lambda: contenders.torchcodec(files, workers),
    }
    for path in (files, packed):  # an index is built once, and not for each run
        headrace.open_dataset(path)
    jobs = {
        n: functools.partial(first_and_later, s) for n, s in starts.items() if PEERS.get(n, True)
    }
    jobs["ours"] = functools.partial(with_no_seek_points, jobs["ours"])
    found: Any = in_turn(jobs, rounds)
    first, later = ({name: [pair[i] for pair in found[name]] for name in found} for i in (0, 1))
    peers = [name for name in found if name not in ("ours", "again", "packed")]
    for peer in peers:
        yield Row("Training crops", peer, later["ours"], later[peer])
    for job, ours, theirs, target in (
        ("First epoch, files never seen", first["ours"], first, 3.8),
        ("A later epoch, in a new process", first["again"], first, 5),
        ("After pack, first epoch", first["packed"], first, 5),
        ("After pack, later epochs", later["packed"], later, None),
    ):
        rivals = [name for name in peers if name in PEERS] or peers
        best = max(rivals, key=lambda name: statistics.median(theirs[name]))
        yield Row(job, f"the best: {best}", ours, theirs[best], target)


def formats(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    """With Pillow's default settings, under which WebP is lossy."""
    for kind in ("PNG", "WebP") if HAS_DALI else ():
        copies = [work / f"{i}.{kind.lower()}" for i in range(min(len(photos), 100))]
        for copy, photo in zip(copies, photos[:: len(photos) // len(copies)]):
            Image.open(photo).convert("RGB").save(copy, icc_profile=None)
        job = link_photos(copies, work / kind, 1000), "train", workers
        r = measure({"ours": contenders.ours(*job), "DALI": contenders.dali(*job)}, rounds)
        yield Row(f"Training crops of {kind}", "DALI", r["ours"], r["DALI"], 1.2)


def scaling(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    """Three times the rounds, because the target is within a tenth of the most there can be."""
    files = link_photos(photos, work / "scaling", 3000)
    counts = {"one": 1, "all": workers}
    r = measure(
        {name: contenders.ours(files, "train", n) for name, n in counts.items()}, 3 * rounds
    )
    yield Row(f"{workers} workers", "one worker", r["all"], r["one"], 0.9 * workers)


def validation(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    if HAS_DALI:
        job = link_photos(photos, work / "validation", 2000), "validation", workers
        r = measure({"ours": contenders.ours(*job), "DALI": contenders.dali(*job)}, rounds)
        yield Row("Validation crops", "DALI", r["ours"], r["DALI"], 1.6)


def large(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    """Mosaics of the photos, which have a real picture's detail at every pixel."""
    mosaics = [work / f"mosaic{i}.jpg" for i in range(4)]
    for i, path in enumerate(mosaics):
        mosaic = Image.new("RGB", (4000, 3000))
        for cell in range(64):
            photo = Image.open(photos[(64 * i + cell) % len(photos)]).convert("RGB")
            mosaic.paste(photo.resize((500, 375)), (cell % 8 * 500, cell // 8 * 375))
        mosaic.save(path, quality=92, subsampling="4:2:0")
    files = link_photos(mosaics, work / "large", 100)
    epochs = {
        "best": contenders.torchvision_best(files, workers),
        "exact": contenders.ours(files, "train", workers),
        "reduced": contenders.ours(files, "train", workers, reduced_decode=True),
    }
    r = measure(epochs, rounds)
    yield Row("12-megapixel photos", "torchvision at its best", r["exact"], r["best"], 2)
    yield Row("The same, reduced_decode", "torchvision at its best", r["reduced"], r["best"], 2)


def multicrop(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    job = link_photos(photos, work / "multicrop", 600), "multicrop", workers
    epochs = {"Pillow": contenders.torchvision_pillow(*job), "ours": contenders.ours(*job)}
    r = measure({**epochs, **({"DALI": contenders.dali(*job)} if HAS_DALI else {})}, rounds)
    yield Row("Multi-crop", "torchvision with Pillow", r["ours"], r["Pillow"], 3)
    if HAS_DALI:
        yield Row("Multi-crop", "DALI", r["ours"], r["DALI"], 1)


def slow(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    """In a process whose C library has been made to sleep in each read."""
    library, source = str(work / "slow_reads.so"), Path(__file__).with_name("slow_reads.c")
    subprocess.run(["cc", "-shared", "-fPIC", str(source), "-ldl", "-o", library], check=True)
    files, spawn = link_photos(photos, work / "slow", 10000), multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, LD_PRELOAD=library), ProcessPoolExecutor(1, spawn) as pool:
        r = pool.submit(_with_and_without_delay, files, library, workers, rounds).result()
    yield Row("5 ms of delay on every read", "no delay", r["slow"], r["quick"], 0.8)


def _with_and_without_delay(
    files: Path, library: str, workers: int, rounds: int
) -> dict[str, list[float]]:
    shim, epoch = ctypes.CDLL(library), contenders.ours(files, "train", workers)
    delay, delayed = (ctypes.c_int.in_dll(shim, name) for name in ("read_delay", "delayed_reads"))

    def run(microseconds: int) -> int:
        delay.value, delayed.value = microseconds, 0
        count = epoch()
        assert delayed.value >= (count if microseconds else 0), "the delay did not reach the reads"
        return count

    return measure({"quick": lambda: run(0), "slow": lambda: run(5000)}, rounds)


def train(photos: list[Path], work: Path, workers: int, rounds: int) -> Iterator[Row]:
    yield from training.compare(photos, work, "cpu", "resnet18", 50, 8, workers, rounds)


JOBS = {
    job.__name__: job
    for job in (crops, formats, scaling, validation, large, multicrop, slow, train)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    photos = find_photos(arguments.photos)
    for name in sorted(name for name in PEERS if not PEERS[name]):
        print(f"{name} is not installed, so its rows are left out.\n")
    rows = []
    print(Row.HEADING)
    with tempfile.TemporaryDirectory() as work:
        os.environ["HEADRACE_CACHE"] = f"{work}/cache"
        for name in arguments.jobs:
            for row in JOBS[name](photos, Path(work), arguments.workers, arguments.rounds):
                print(row, flush=True)
                rows.append(row)
    if arguments.chart:
        draw_chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
