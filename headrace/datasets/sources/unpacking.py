"""Compressed shards cannot be read at random, so each is unpacked once into the cache."""

from __future__ import annotations

import bz2
import gzip
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from headrace.datasets.order import derive
from headrace.datasets.sources.index import stamp
from headrace.errors import DatasetError, first_line
from headrace.files import replacing

PIECE = 1 << 20
RESERVE_BYTES = 64 << 20

if TYPE_CHECKING:
    Unpacker = Callable[[IO[bytes]], Iterator[bytes]]


def _through(opener: Callable[..., IO[bytes]]) -> Unpacker:
    def pieces(file: IO[bytes]) -> Iterator[bytes]:
        with opener(file) as stream:
            yield from iter(lambda: stream.read(PIECE), b"")

    return pieces


def _inflate(file: IO[bytes]) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(PIECE)
        piece = stream.decompress(data, PIECE)
        if not data and not piece:
            raise EOFError("it ends too soon")
        yield piece
    if stream.unused_data or file.read(1):
        raise EOFError("more data follows its end")


UNPACKERS: dict[bytes, Unpacker] = {
    b"\x1f\x8b": _through(gzip.open),  # type: ignore[arg-type]
    b"BZh": _through(bz2.open),
    b"\xfd7zXZ": _through(lzma.open),
    **dict.fromkeys((b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"), _inflate),
}


def unpacker_for(start: bytes) -> Unpacker | None:
    return next((each for magic, each in UNPACKERS.items() if start.startswith(magic)), None)


def unpacked_path(shard: Path, folder: Path) -> Path:
    return folder / f"{derive(ascii(shard.name), *stamp(shard)):016x}.shard"


def prepare(folder: Path, wanted: Sequence[tuple[Path, Path]]) -> None:
    """Drop outdated copies, and make sure of room for the (shard, copy) pairs still to unpack."""
    folder.mkdir(exist_ok=True)
    for stale in set(folder.iterdir()) - {copy for _, copy in wanted}:
        stale.unlink()
    # Images hardly compress, so this is close. `unpack` keeps checking as it goes.
    needed = sum(shard.stat().st_size for shard, copy in wanted if not copy.exists())
    if needed:
        _require_space(folder, needed)


def unpack(shard: Path, copy: Path) -> None:
    if copy.exists():
        return
    with open(shard, "rb") as file, replacing(copy) as out:
        unpacker = unpacker_for(file.peek(8))
        assert unpacker
        pieces = unpacker(file)
        while True:
            try:
                piece = next(pieces, None)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise DatasetError(
                    f"{shard} is corrupt: {first_line(error)}. Copy or download it again."
                ) from None
            if piece is None:
                return
            _require_space(copy.parent, len(piece))
            out.write(piece)


def _require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed + RESERVE_BYTES:
        raise DatasetError(
            f"Unpacking the compressed shards needs {(needed + RESERVE_BYTES) / 1e6:,.0f} MB more "
            f"in {folder}, which has {free / 1e6:,.0f} MB free. Set HEADRACE_CACHE to a folder "
            "on a larger disk, or unpack the shards where they lie."
        )
