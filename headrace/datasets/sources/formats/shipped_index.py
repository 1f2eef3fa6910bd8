"""The index that `pack` writes beside its shards, so that remote ones need no scanning."""

from __future__ import annotations

import gzip
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from headrace.datasets.sources.index import Rows
from headrace.files import replacing
from headrace.storage import Location, locate

log = logging.getLogger(__name__)

START_BYTES = 4096
COLUMNS = ("names", "labels", "offsets", "sizes", "boxes")


def write(
    folder: Path, split: str, shards: Sequence[Path], scan: Callable[[IO[bytes], Location], Rows]
) -> None:
    with replacing(folder / f"{split}.index.gz") as file, gzip.GzipFile(
        "", "wb", 6, file, 0
    ) as out:
        for shard in map(locate, shards):
            with shard.open() as stream:
                rows = scan(stream, shard)
            line = {
                "shard": identity(shard),
                **{column: getattr(rows, column) for column in COLUMNS},
                **({"targets": rows.targets} if rows.targets else {}),
            }
            out.write(json.dumps(line).encode() + b"\n")


def identity(shard: Location) -> str:
    return f"{shard.name} {shard.size()} {zlib.crc32(shard.read_start(START_BYTES))}"


def read(folder: Location, split: str) -> dict[str, Rows]:
    """By `identity`. A shard that has been replaced has another, and is scanned."""
    file = folder / f"{split}.index.gz"
    if not folder.is_dir() or not file.is_file():
        return {}
    try:
        lines = map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
        return {
            line["shard"]: Rows(targets=line.get("targets", []), **{c: line[c] for c in COLUMNS})
            for line in lines
        }
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, KeyError, TypeError):
        log.warning(f"{file} is corrupt, so the shards are scanned. Copy it again.")
        return {}
