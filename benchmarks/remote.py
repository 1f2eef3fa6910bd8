"""A packed set on S3, with a delay on each request, beside the same files on disk; and Parquet.

    python benchmarks/remote.py FOLDER_OF_JPEGS [--images 20000]

It needs `minio` on the PATH. The server and the proxy that delays it share this machine's cores.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from comparison import link_photos

import headrace

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers_for_tests as servers

DELAY, CONSUMER_RATE, BATCH = 0.03, 500, 50


def delaying_proxy(port: int, target: int, sent: Any) -> None:
    async def pump(reader: Any, writer: Any, is_request: bool) -> None:
        while data := await reader.read(1 << 20):
            await asyncio.sleep(DELAY * is_request)
            sent.value += len(data) * (not is_request)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def connect(reader: Any, writer: Any) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", target)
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
        headrace.open_dataset(str(path), **settings), pipeline, BATCH, shuffle=True
    )
    loader.set_epoch(number)
    waits, asked = [], began
    for _ in loader:
        waits.append(time.perf_counter() - asked)
        time.sleep(BATCH / rate if rate else 0)
        asked = time.perf_counter()
    seconds = asked - began - waits[0]
    return {
        "first": waits[0],
        "waiting": sum(waits[1:]) / seconds,
        "seconds": seconds,
        "cpu": time.process_time() - computed,
    }


def write_parquet(folder: Path, file: Path) -> None:
    import datasets

    files = sorted(folder.glob("*/*"))
    columns = {
        "image": [{"bytes": f.read_bytes(), "path": f.name} for f in files],
        "label": [int(f.parent.name) for f in files],
    }
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
    datasets.Dataset.from_dict(columns, features).to_parquet(file, batch_size=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    arguments = parser.parse_args()
    photos = sorted(p for p in arguments.photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    with tempfile.TemporaryDirectory() as name, servers.minio(Path(name, "server")) as endpoint:
        work, port, sent = Path(name), servers.free_port(), multiprocessing.Value("q", 0)
        target = int(endpoint.rpartition(":")[2])
        multiprocessing.Process(
            target=delaying_proxy, args=(port, target, sent), daemon=True
        ).start()
        os.environ.update(
            servers.KEYS,
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            HEADRACE_CACHE=f"{name}/cache",
        )
        size = headrace.pack(
            link_photos(photos, work / "files", arguments.images), work / "packed"
        )["bytes"]
        url = servers.upload(endpoint, work / "packed", "packed")
        epoch(work / "packed")
        paced, cached, local = (
            epoch(url, rate=CONSUMER_RATE),
            epoch(url, 1),
            epoch(work / "packed", 1),
        )
        os.environ["HEADRACE_CACHE"] = f"{name}/small"
        epoch(url, cache_size=size // 10)
        sent.value = 0
        epoch(url, 1, cache_size=size // 10)
        few = link_photos(photos, work / "few", arguments.images // 4)
        write_parquet(few, work / "train.parquet")
        folders, parquet = (
            [epoch(path, n)["seconds"] for n in (0, 1)] for path in (few, work / "train.parquet")
        )
    speeds = " and ".join(f"{f / p:.0%}" for f, p in zip(folders, parquet))
    figures = {
        "From opening to the first batch": f"{paced['first']:.2f} s",
        "A consumer of 500 images/s waits, in the first epoch": f"{paced['waiting']:.1%}",
        "CPU time in that epoch, over local files": f"{paced['cpu'] / local['cpu']:.2f}×",
        "A cached epoch's speed, over local files": f"{local['seconds'] / cached['seconds']:.0%}",
        "Bytes fetched per epoch, with a cache of a tenth": f"{sent.value / size:.2f}× the set",
        "Local Parquet's speed over folders', first and later epochs": speeds,
    }
    print(
        "| Measure | Result |\n|---|--:|", *(f"| {k} | {v} |" for k, v in figures.items()), sep="\n"
    )


if __name__ == "__main__":
    main()
