"""Compressed files cannot be read at random, so each is unpacked once into the cache."""

from __future__ import annotations

import bz2
import gzip
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from headrace.errors import DatasetError, OverLimit, first_line
from headrace.files import replacing
from headrace.hashing import derive
from headrace.storage.base import Location, StorageError
from headrace.storage.cache_folder import cache_folder, locked
from headrace.storage.local import LOCAL

PIECE = 1 << 20
RESERVE_BYTES = 64 << 20
MAX_GROWTH = 200
"""How many times its own size a file may unpack to, once it is past FREE_GROWTH_BYTES."""
FREE_GROWTH_BYTES = 64 << 20

if TYPE_CHECKING:
    Unpacker = Callable[[IO[bytes]], Iterator[bytes]]


def _as_it_is(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE), b"")


def _through(opener: Callable[..., IO[bytes]]) -> Unpacker:
    def pieces(file: IO[bytes]) -> Iterator[bytes]:
        with opener(file) as stream:
            yield from _as_it_is(stream)

    return pieces


def _inflate(file: IO[bytes]) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(PIECE // 16)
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


def unpacked_path(shard: Location, folder: Path) -> Path:
    return folder / f"{derive(ascii(shard.name), *shard.stat() or ()):016x}.shard"


def prepare(folder: Path, wanted: Sequence[tuple[Location, Path]]) -> None:
    """Drop outdated copies, and make sure of room for the (shard, copy) pairs still to unpack."""
    folder.mkdir(exist_ok=True)
    for stale in set(folder.iterdir()) - {copy for _, copy in wanted}:
        stale.unlink()
    # Images hardly compress, so this is close. `unpack` keeps checking as it goes.
    needed = sum(shard.size() for shard, copy in wanted if not copy.exists())
    if needed:
        _require_space(folder, needed)


def unpack(shard: Location, copy: Path, unpacker: Unpacker | None) -> None:
    _write_once(copy, unpacked_pieces(shard, unpacker))


def home_of(file: Location) -> Path:
    """The folder of the cache for what is made from this file."""
    return cache_folder() / "unpacked" / f"{derive(ascii(str(file))):016x}"


def plain_copy(file: Location, free_bytes: int = FREE_GROWTH_BYTES) -> Location:
    """On this machine, and not compressed."""
    pieces = unpacked_pieces(file, unpacker_for(file.read_start(8)), free_bytes)
    return Location(LOCAL, str(cached_copy(file, "", pieces)))


def cached_copy(file: Location, part: str, pieces: Iterable[bytes]) -> Path:
    """`pieces`, which come from this part of the file, are read only if it has changed."""
    folder = home_of(file) / f"{derive(ascii(part)):016x}"
    copy = unpacked_path(file, folder)
    with locked(home_of(file)):
        prepare(folder, [(file, copy)])
        _write_once(copy, pieces)
    return copy


def _write_once(copy: Path, pieces: Iterable[bytes]) -> None:
    if not copy.exists():
        with replacing(copy) as out:
            for piece in pieces:
                _require_space(copy.parent, len(piece))
                out.write(piece)


def unpacked_pieces(
    packed: Location, unpacker: Unpacker | None, free_bytes: int = FREE_GROWTH_BYTES
) -> Iterator[bytes]:
    """Without an unpacker, the file is plain but for the zip archive around it."""
    total, squeezed = 0, packed.storage.compression_ratio(packed.key)
    with packed.open() as file:
        try:
            for piece in (unpacker or _as_it_is)(file):
                total += len(piece)
                if total > free_bytes + MAX_GROWTH * file.tell() / squeezed:
                    raise OverLimit(
                        f"{packed} unpacks to over {MAX_GROWTH} times its size, which images do "
                        "not. If you trust it, unpack it yourself and give the result."
                    )
                yield piece
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DatasetError(
                f"{packed} is corrupt: {first_line(error)}. Copy or download it again."
            ) from None


def _require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed + RESERVE_BYTES:
        raise StorageError(
            f"Unpacking the compressed files needs {(needed + RESERVE_BYTES) / 1e6:,.0f} MB more "
            f"in {folder}, which has {free / 1e6:,.0f} MB free. Set HEADRACE_CACHE to a folder "
            "on a larger disk, or unpack the files where they lie."
        )
