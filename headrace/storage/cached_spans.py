"""Which ranges of remote files the disk cache has: each by itself, or within its file's blocks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Tuple

from headrace.hashing import derive
from headrace.storage.base import Span
from headrace.storage.disk_cache import DiskCache

BLOCK_BYTES = 4 << 20

Block = Tuple[str, int]
"""A key and an offset."""


class CachedSpans:
    """It takes many spans a call, since each visit to the disk gives up the GIL."""

    def __init__(self, cache: DiskCache, objects: Mapping[str, Any]) -> None:
        """`objects` has the size and the tag of each key that is asked about."""
        self._cache, self._objects = cache, objects
        self._seen: dict[Block, str] = {}

    def name(self, span: Span) -> str:
        return f"{_file_name(span.key, self._objects[span.key])}-{span.offset}-{span.size}"

    def uncached(self, spans: Sequence[Span]) -> list[Span]:
        in_blocks = self._in_blocks(spans)
        return self._absent([span for span in spans if span not in in_blocks])

    def uncached_blocks(self, files: Iterable[Span]) -> list[Span]:
        return self._absent([self._span_of(b) for file in files for b in _blocks_under(file)])

    def read(self, spans: Sequence[Span]) -> dict[Span, Any]:
        """Those that are here."""
        found = self._read_blocks(self._in_blocks(spans))
        rest = [span for span in spans if span not in found]
        own = self._cache.read([(self.name(span), 0, span.size) for span in rest])
        found.update((span, data) for span, data in zip(rest, own) if data is not None)
        return found

    def _absent(self, spans: Sequence[Span]) -> list[Span]:
        present = self._cache.has_each([self.name(span) for span in spans])
        return [span for span, is_here in zip(spans, present) if not is_here]

    def _in_blocks(self, spans: Sequence[Span]) -> dict[Span, list[Block]]:
        """Never a whole file, which is cached as it is."""
        under = {s: _blocks_under(s) for s in spans if s.size < self._objects[s.key].size}
        unseen = list(set(itertools.chain.from_iterable(under.values())).difference(self._seen))
        names = [self.name(self._span_of(block)) for block in unseen]
        self._seen.update(itertools.compress(zip(unseen, names), self._cache.has_each(names)))
        return {span: each for span, each in under.items() if all(map(self._seen.get, each))}

    def _span_of(self, block: Block) -> Span:
        key, offset = block
        return Span(key, offset, min(BLOCK_BYTES, self._objects[key].size - offset))

    def _read_blocks(self, under: Mapping[Span, list[Block]]) -> dict[Span, Any]:
        pairs = [(span, block) for span, blocks in under.items() for block in blocks]
        parts = []
        for span, block in pairs:
            start = max(span.offset - block[1], 0)
            end = min(span.offset + span.size - block[1], BLOCK_BYTES)
            parts.append((self._seen.get(block, ""), start, end - start))
        pieces: dict[Span, list[Any]] = {}
        for (span, _), piece in zip(pairs, self._cache.read(parts)):
            if piece is None:  # another dataset has evicted them
                self._seen.clear()
                return {}
            pieces.setdefault(span, []).append(piece)
        return {
            span: own[0] if len(own) == 1 else memoryview(b"".join(own))
            for span, own in pieces.items()
        }


def _blocks_under(span: Span) -> list[Block]:
    key, offset, size, _ = span
    return [(key, at) for at in range(offset - offset % BLOCK_BYTES, offset + size, BLOCK_BYTES)]


@functools.lru_cache(maxsize=4096)
def _file_name(key: str, found: Any) -> str:
    return f"{derive(ascii(key), *found):016x}"
