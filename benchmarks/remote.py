"""A packed set on S3, with a delay on each request, beside its peers and the disk; and Parquet.

    pip install litdata webdataset datasets
    python benchmarks/remote.py FOLDER_OF_JPEGS [--images 20000]

It needs `minio` on the PATH. The server and the proxy that delays it share this machine's cores.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, List, Tuple

import remote_contenders
from comparison import copy_photos, find_photos, in_turn, link_photos
from contenders import BATCH

import headrace

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers_for_tests as servers

DELAY, CONSUMER_RATE, WORKERS, WINDOW, ROUNDS = 0.03, 500, 2, 1000, 7
Figure = Tuple[str, List[str]]


def delaying_proxy(port: int, target: int, sent: Any) -> None:
    async def pump(reader: Any, writer: Any, is_request: bool) -> None:
        while data := await reader.read(1 << 20):
            await asyncio.sleep(DELAY * is_request)
            sent.value += len(data) * (not is_request)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def connect(reader: Any, writer: Any) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", target, limit=1 << 22)
        pumps = pump(reader, requests, True), pump(answers, writer, False)
        await asyncio.gather(*pumps, return_exceptions=True)

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


def epoch(
    path: object, number: int = 0, rate: float | None = None, **settings: Any
) -> dict[str, float]:
    began, computed = time.perf_counter(), time.process_time()
    pipeline = headrace.get_preprocessing_pipeline(True, eightbit=True)
    loader = headrace.Loader(
        headrace.open_dataset(str(path), **settings), pipeline, BATCH, True, workers=WORKERS
    )
    loader.set_epoch(number)
    waits, asked, count = [], began, 0
    for _, labels in loader:
        count += len(labels)
        waits.append(time.perf_counter() - asked)
        time.sleep(BATCH / rate if rate else 0)
        asked = time.perf_counter()
    for thread in threading.enumerate():  # the last blocks count, and must not meet the next run
        if thread.name.startswith("headrace-download"):
            thread.join()
    seconds = asked - began - waits[0]
    return {
        "first": waits[0],
        "waiting": sum(waits[1:]) / seconds,
        "rate": count / (asked - began),
        "cpu": time.process_time() - computed,
    }


def later_epochs(ours: object, theirs: object) -> dict[str, list[float]]:
    def rates(path: object) -> Callable[[], float]:
        numbers = itertools.count(1)
        return lambda: epoch(path, next(numbers))["rate"]

    return in_turn({"ours": rates(ours), "theirs": rates(theirs)}, ROUNDS)


def share(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs)]
    return f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"


def write_parquet(folder: Path, file: Path) -> None:
    import datasets

    files = sorted(folder.glob("*/*"))
    columns = {
        "image": [{"bytes": f.read_bytes(), "path": f.name} for f in files],
        "label": [int(f.parent.name) for f in files],
    }
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
    datasets.Dataset.from_dict(columns, features).to_parquet(file, batch_size=100)


def from_s3(files: Path, work: Path, endpoint: str, sent: Any, peers: bool) -> Iterator[Figure]:
    def upload(folder: Path) -> str:
        url = servers.upload(endpoint, folder, folder.name)
        if folder != packed:
            shutil.rmtree(folder)
        os.sync()
        return url

    def first_epoch(**settings: Any) -> dict[str, float]:
        shutil.rmtree(os.environ["HEADRACE_CACHE"])
        sent.value = 0
        return epoch(url, **settings)

    packed = work / "packed"
    size, url = headrace.pack(files, packed)["bytes"], upload(packed)
    epoch(packed)
    paced, first, fetched = [], [], []
    for window in (None, WINDOW):
        paced.append(first_epoch(rate=CONSUMER_RATE, shuffle_window=window))
        first.append(first_epoch(shuffle_window=window))
        fetched.append(sent.value / size)
    yield "From opening to the first batch", [f"{each['first']:.1f} s" for each in paced]
    yield "A consumer of 500 images/s waits", [f"{each['waiting']:.1%}" for each in paced]
    yield "The first epoch's images/s", [f"{each['rate']:,.0f}" for each in first]
    yield "Its bytes, over the set's", [f"{each:.2f}×" for each in fetched]
    os.sync()
    headrace.open_dataset(packed)
    cpu = statistics.mean(epoch(packed, n)["cpu"] for n in (1, 2))
    yield "Its CPU time, over local files'", [f"{each['cpu'] / cpu:.2f}×" for each in first]
    yield "A cached epoch's speed, over local files'", [share(**later_epochs(url, packed))]
    for prepare in (remote_contenders.litdata, remote_contenders.webdataset) * peers:
        name = prepare.__name__
        theirs = prepare(sorted(files.glob("*/*")), work / name, upload, WORKERS)
        yield (
            f"The first epoch's speed, over {name}'s",
            [f"{e['rate'] / theirs:.2f}×" for e in first],
        )
    first_epoch(cache_size=size // 10)
    yield "An epoch's bytes, with a cache of a tenth", [f"{sent.value / size:.2f}×"]


def from_parquet(files: Path, file: Path) -> Iterator[Figure]:
    def first_epoch(path: Path) -> float:
        shutil.rmtree(os.environ["HEADRACE_CACHE"], ignore_errors=True)
        os.sync()
        return epoch(path)["rate"]

    write_parquet(files, file)
    paths = {"ours": file, "theirs": files}
    first = in_turn({side: partial(first_epoch, path) for side, path in paths.items()}, ROUNDS)
    epoch(file)
    later = later_epochs(**paths)
    theirs = remote_contenders.datasets(file, WORKERS)
    for name, rates in (("the first epoch", first), ("later ones", later)):
        ratios = f"{share(**rates)}, {statistics.median(rates['ours']) / theirs:.1f}×"
        yield f"Local Parquet's speed over folders' and `datasets`', in {name}", [ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--alone", action="store_true", help="leave out the peers and Parquet")
    arguments = parser.parse_args()
    photos = find_photos(arguments.photos)
    with tempfile.TemporaryDirectory() as name, servers.minio(Path(name, "server")) as endpoint:
        work, port, sent = Path(name), servers.free_port(), multiprocessing.Value("q", 0)
        target = int(endpoint.rpartition(":")[2])
        multiprocessing.Process(
            target=delaying_proxy, args=(port, target, sent), daemon=True
        ).start()
        os.environ.update(
            servers.KEYS,
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            AWS_DEFAULT_REGION="us-east-1",
            HEADRACE_CACHE=f"{name}/cache",
        )
        files = link_photos(photos, work / "files", arguments.images)
        figures = from_s3(files, work, endpoint, sent, not arguments.alone)
        if not arguments.alone:
            few = copy_photos(photos, work / "few", arguments.images // 4)
            figures = itertools.chain(figures, from_parquet(few, work / "train.parquet"))
        print(f"| Measure | Full shuffle | `shuffle_window: {WINDOW}` |\n|---|--:|--:|")
        for measure, results in figures:
            print(f"| {measure} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
