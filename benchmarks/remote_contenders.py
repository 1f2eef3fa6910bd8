"""LitData, WebDataset and `datasets`, each with its own copy of the data and its usual set-up.

Each function prepares that copy, and returns one that runs an epoch from the opening on.
"""

from __future__ import annotations

import os
from collections.abc import Callable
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


def count(loader: Any) -> int:
    return sum(len(labels) for _, labels in loader)


def webdataset(files: list[Path], work: Path, upload: Upload, workers: int) -> Callable[[], int]:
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

    def epoch() -> int:
        samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000)
        pairs = samples.map(lambda sample: (cropped(sample["jpg"]), int(sample["cls"])))
        return count(torch.utils.data.DataLoader(pairs, BATCH, num_workers=workers))

    return epoch


def litdata(files: list[Path], work: Path, upload: Upload, workers: int) -> Callable[[], int]:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata
    from litdata.streaming import Cache

    writer = Cache(str(work), chunk_bytes=SHARD_BYTES)
    for number, file in enumerate(files):
        writer[number] = file.read_bytes(), number % 10
    writer.done()
    writer.merge()
    url, cache = upload(work), work.with_name("litdata-cache")
    cache.mkdir()

    def epoch() -> int:
        samples = litdata.StreamingDataset(
            url,
            str(cache),
            shuffle=True,
            transform=lambda record: (cropped(record[0]), record[1]),
            storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        )
        return count(litdata.StreamingDataLoader(samples, batch_size=BATCH, num_workers=workers))

    return epoch


def datasets(parquet: Path, workers: int) -> Callable[[], int]:
    """Its conversion to Arrow is not timed, and it hands over bytes, which is its fastest."""
    import datasets

    table = datasets.Dataset.from_parquet(str(parquet), cache_dir=str(parquet.parent / "arrow"))
    table = table.cast_column("image", datasets.Image(decode=False)).with_transform(
        lambda rows: {**rows, "image": [cropped(each["bytes"]) for each in rows["image"]]}
    )
    loader = torch.utils.data.DataLoader(table, BATCH, True, num_workers=workers)
    return lambda: sum(len(batch["label"]) for batch in loader)
