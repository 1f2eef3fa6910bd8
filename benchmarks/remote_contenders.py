"""LitData, WebDataset and `datasets`, each with its own copy of the data and its usual set-up.

Each function prepares that copy, and returns the images per second of one epoch.
"""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from contenders import BATCH
from torchvision import io
from torchvision.transforms import v2

Upload = Callable[[Path], str]
CROP = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
SHARD_BYTES = 64 << 20


def cropped(jpeg: bytes) -> torch.Tensor:
    stored = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
    return CROP(io.decode_image(stored, io.ImageReadMode.RGB))


def rate(loader: Iterable[Any], labels: int | str = 1) -> float:
    began = time.perf_counter()
    return sum(len(batch[labels]) for batch in loader) / (time.perf_counter() - began)


def webdataset(files: list[Path], work: Path, upload: Upload, workers: int) -> float:
    import boto3
    import webdataset

    work.mkdir()
    with webdataset.ShardWriter(f"{work}/%05d.tar", maxsize=SHARD_BYTES, verbose=0) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": str(number), "jpg": file.read_bytes(), "cls": number % 10})
    names = sorted(file.name for file in work.iterdir())
    bucket, _, prefix = upload(work)[len("s3://") :].partition("/")
    sign = boto3.client("s3").generate_presigned_url
    urls = [sign("get_object", {"Bucket": bucket, "Key": f"{prefix}/{name}"}) for name in names]

    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000)
    pairs = samples.map(lambda sample: (cropped(sample["jpg"]), int(sample["cls"])))
    loader = torch.utils.data.DataLoader(pairs, BATCH, num_workers=workers)
    return rate(loader)


def litdata(files: list[Path], work: Path, upload: Upload, workers: int) -> float:
    from litdata.streaming import Cache

    writer = Cache(str(work), chunk_bytes=SHARD_BYTES)
    for number, file in enumerate(files):
        writer[number] = file.read_bytes(), number % 10
    writer.done()
    writer.merge()
    url, cache = upload(work), work.with_name("litdata-cache")
    cache.mkdir()
    # Its workers use obstore, which does not survive a fork from a process that has used it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_litdata_rate, url, str(cache), workers).result()


def _litdata_rate(url: str, cache: str, workers: int) -> float:
    import litdata

    multiprocessing.set_start_method("fork", force=True)
    # It has no setting for an http:// endpoint.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    samples = litdata.StreamingDataset(
        url,
        cache,
        shuffle=True,
        transform=lambda record: (cropped(record[0]), record[1]),
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
    )
    loader = litdata.StreamingDataLoader(samples, batch_size=BATCH, num_workers=workers)
    return rate(loader)


def datasets(parquet: Path, workers: int) -> float:
    """Its conversion to Arrow is not timed, and it hands over bytes, which is its fastest."""
    import datasets

    table = datasets.Dataset.from_parquet(str(parquet), cache_dir=str(parquet.parent / "arrow"))
    table = table.cast_column("image", datasets.Image(decode=False)).with_transform(
        lambda rows: {**rows, "image": [cropped(each["bytes"]) for each in rows["image"]]}
    )
    loader = torch.utils.data.DataLoader(table, BATCH, True, num_workers=workers)
    return rate(loader, "label")
