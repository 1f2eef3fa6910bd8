"""A packed set on S3, with a delay on each request, beside its peers and the disk; and Parquet.

    pip install litdata webdataset datasets
    python benchmarks/remote.py FOLDER_OF_JPEGS [--images 20000] [--rounds 5] [--link MB/S]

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
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Dict, List, Tuple

import remote_contenders
from comparison import copy_photos, find_photos, in_turn
from contenders import BATCH

import headrace
from headrace.datasets.decode import native

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers_for_tests as servers

DELAY, CONSUMER_RATE, WORKERS, WINDOW = 0.03, 500, 2, 1000
Figure = Tuple[str, List[str]]
Measures = Dict[str, float]


def delaying_proxy(port: int, target: int, sent: Any, link: float | None) -> None:
    """`link` is the MB a second that all connections share."""
    busy_until = 0.0

    def delay_of(answer: bytes) -> float:
        nonlocal busy_until
        sent.value += len(answer)
        if not link:
            return 0
        now = time.monotonic()
        # The slack makes up for sleeps that end late.
        busy_until = max(busy_until, now - 0.005) + len(answer) / link / 1e6
        return busy_until - now

    async def pump(reader: Any, writer: Any, is_request: bool) -> None:
        while data := await reader.read(1 << 16 if link else 1 << 20):
            await asyncio.sleep(DELAY if is_request else delay_of(data))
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


def epoch(path: object, number: int = 0, rate: float | None = None, **settings: Any) -> Measures:
    began = time.perf_counter()
    pipeline = headrace.get_preprocessing_pipeline(True, eightbit=True)
    loader = headrace.Loader(
        headrace.open_dataset(str(path), **settings), pipeline, BATCH, True, workers=WORKERS
    )
    loader.set_epoch(number)
    waits, count = [], 0
    opened = asked = time.perf_counter()
    for _, labels in loader:
        count += len(labels)
        waits.append(time.perf_counter() - asked)
        time.sleep(BATCH / rate if rate else 0)
        asked = time.perf_counter()
    for thread in threading.enumerate():  # the last blocks count, and must not meet the next run
        if thread.name.startswith("headrace-download"):
            thread.join()
    return {
        "first": opened - began + waits[0],
        "waiting": sum(waits[1:]) / (asked - opened - waits[0]),
        "rate": count / (asked - began),
    }


def use_cache(folder: Path) -> None:
    os.environ["HEADRACE_CACHE"] = str(folder)
    os.sync()


def start_afresh(cache: Path) -> None:
    """As before a first epoch: with no index, no cached bytes and no seek points."""
    shutil.rmtree(cache, ignore_errors=True)
    native.kernel().forget()
    use_cache(cache)


def spread(values: Iterable[float], form: str) -> str:
    values = list(values)
    middle, low, high = (form.format(f(values)) for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def from_s3(
    files: Path, work: Path, endpoint: str, sent: Any, count: int, peers: bool
) -> Iterator[Figure]:
    def upload(folder: Path) -> str:
        url = servers.upload(endpoint, folder, folder.name)
        if folder != packed:
            shutil.rmtree(folder)
        os.sync()
        return url

    def first_epoch(**settings: Any) -> Measures:
        start_afresh(work / "remote-cache")
        sent.value = 0
        return {**epoch(url, **settings), "bytes": sent.value / size}

    def one_round(number: int, window: int | None) -> dict[str, Measures]:
        found = {"paced": first_epoch(rate=CONSUMER_RATE, shuffle_window=window)}
        found["first"] = first_epoch(shuffle_window=window)
        later = [("cached", url, "remote-cache"), ("local", packed, "cache")]
        for name, path, cache in later[:: -1 if number % 2 else 1]:
            use_cache(work / cache)
            found[name] = epoch(path, number + 1, shuffle_window=window)
        return found

    def figure(run: str, measure: str, form: str, over: float = 1) -> list[str]:
        return [spread((each[run][measure] / over for each in own), form) for own in rounds]

    def ratio(run: str, other: str, measure: str, form: str) -> list[str]:
        return [spread((e[run][measure] / e[other][measure] for e in own), form) for own in rounds]

    packed = work / "packed"
    size, url = headrace.pack(files, packed)["bytes"], upload(packed)
    epoch(packed)
    rounds = [*zip(*([one_round(n, w) for w in (None, WINDOW)] for n in range(count)))]
    yield "From opening to the first batch", figure("paced", "first", "{:.1f} s")
    yield "A consumer of 500 images/s waits", figure("paced", "waiting", "{:.1%}")
    yield "The first epoch's images/s", figure("first", "rate", "{:,.0f}")
    yield "Its bytes, over the set's", figure("first", "bytes", "{:.2f}×")
    yield "A cached epoch's speed, over local files'", ratio("cached", "local", "rate", "{:.0%}")
    for prepare in (remote_contenders.litdata, remote_contenders.webdataset) * peers:
        name = prepare.__name__
        theirs = prepare(sorted(files.glob("*/*")), work / name, upload, WORKERS)
        yield f"The first epoch's speed, over {name}'s", figure("first", "rate", "{:.2f}×", theirs)


def write_parquet(folder: Path, plain: Path, compressed: Path) -> None:
    """As `datasets` writes it, and again with pyarrow's defaults: Snappy and a dictionary."""
    import datasets
    from pyarrow import parquet

    files = sorted(folder.glob("*/*"))
    columns = {
        "image": [{"bytes": f.read_bytes(), "path": f.name} for f in files],
        "label": [int(f.parent.name) for f in files],
    }
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
    datasets.Dataset.from_dict(columns, features).to_parquet(plain, batch_size=100)
    parquet.write_table(parquet.read_table(plain), compressed, row_group_size=100)


def from_parquet(files: Path, work: Path, count: int, peers: bool) -> Iterator[Figure]:
    def rate(path: Path, is_first: bool) -> float:
        (start_afresh if is_first else use_cache)(work / f"cache-{path.name}")
        return epoch(path, 0 if is_first else next(numbers))["rate"]

    paths, numbers = [work / "plain.parquet", work / "snappy.parquet"], itertools.count(1)
    write_parquet(files, *paths)
    epoch(files)
    theirs = [remote_contenders.datasets(paths[0], WORKERS) for _ in range(3 if peers else 0)]
    for name, is_first in (("The first epoch", True), ("A later epoch", False)):
        sides = {path.name: partial(rate, path, is_first) for path in (*paths, files)}
        *ours, folders = in_turn(sides, count).values()
        shares = [spread((a / b for a, b in zip(own, folders)), "{:.0%}") for own in ours]
        yield f"{name}'s speed, over folders'", shares
        if theirs:
            speedups = [[each / statistics.median(theirs) for each in own] for own in ours]
            yield "The same, over that of `datasets`", [spread(own, "{:.1f}×") for own in speedups]


def print_table(columns: list[str], figures: Iterator[Figure]) -> None:
    print(f"| Measure | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for measure, results in figures:
        print(f"| {measure} | {' | '.join(results)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--link", type=float, metavar="MB/S", help="limit the bandwidth")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    arguments = parser.parse_args()
    photos, options = find_photos(arguments.photos), (arguments.rounds, not arguments.alone)
    with tempfile.TemporaryDirectory() as name, servers.minio(Path(name, "server")) as endpoint:
        work, port, sent = Path(name), servers.free_port(), multiprocessing.Value("q", 0)
        target = int(endpoint.rpartition(":")[2])
        multiprocessing.Process(
            target=delaying_proxy, args=(port, target, sent, arguments.link), daemon=True
        ).start()
        os.environ.update(
            servers.KEYS,
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            AWS_DEFAULT_REGION="us-east-1",
            HEADRACE_CACHE=f"{name}/cache",
        )
        files = copy_photos(photos, work / "files", arguments.images)
        figures = from_s3(files, work, endpoint, sent, *options)
        print_table(["Full shuffle", f"`shuffle_window: {WINDOW}`"], figures)
        few = copy_photos(photos, work / "few", min(arguments.images, 5000))
        print_table(["Uncompressed", "Snappy"], from_parquet(few, work, *options))


if __name__ == "__main__":
    main()
