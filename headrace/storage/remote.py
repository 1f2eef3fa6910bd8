"""Files in an object store or on the web, each held to the version that was first seen."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from headrace.hashing import derive
from headrace.storage.base import (
    MAX_RECORD_BYTES,
    WHOLE,
    Entry,
    FileChanged,
    Listed,
    Location,
    Prefetch,
    RangeStream,
    Span,
    Stat,
    Storage,
    StorageError,
    os_error,
)
from headrace.storage.cached_spans import CachedSpans
from headrace.storage.clients import AccessDenied
from headrace.storage.disk_cache import DiskCache
from headrace.storage.downloading import Download
from headrace.storage.prefetching import CONNECTIONS, Backlog, Prefetcher, StorageCalls, merged
from headrace.storage.retrying import ServerDown
from headrace.storage.stores import (
    FOLDER,
    MANIFEST,
    NO_TAG,
    Listing,
    Object,
    Store,
    manifest_of,
    open_store,
)
from headrace.urls import without_secrets

STREAM_BUFFER = 1 << 19


def locate_url(url: str, cache_size: int | None) -> Location:
    store, path = open_store(url)
    folder, _, name = path.rpartition("/")
    storage = RemoteStorage(store, DiskCache(without_secrets(url), cache_size), f"/{path}")
    if "{" in name:  # WebDataset's shard-{000..009}.tar, which needs no listing
        from braceexpand import braceexpand

        storage.listings[f"/{folder}"] = dict.fromkeys(braceexpand(name))
        return Location(storage, f"/{folder}")
    return Location(storage, f"/{path}")


class RemoteStorage(Storage):
    is_remote = True

    def __init__(self, store: Store, cache: DiskCache, root: str) -> None:
        """`root` is the key that the user gave."""
        self._store, self.cache, self._root = store, cache, root
        self.listings: dict[str, Listing] = {}
        self._objects: dict[str, Object | None] = {}
        self._cached = CachedSpans(cache, self._objects)
        self._backlog = Backlog()

    def describe(self, key: str) -> str:
        return self._store.name + key.rstrip("/")

    def scan(self, key: str) -> list[Entry]:
        return [Listed(name, found == FOLDER) for name, found in self._listing(key).items()]

    def stat(self, key: str) -> Stat | None:
        if self._is_below_nothing(key):
            return None
        found = self._object(key)
        if found and found != FOLDER:
            return Stat(False, found.size, _version(found))
        known = self.listings.get(posixpath.dirname(key))
        listing = self._listing(key) if found or known is None or key == "/" else None
        return Stat(True, 0, derive(ascii(sorted(listing))) >> 1) if listing else None

    def has_ranges(self, key: str) -> bool:
        return self._store.has_ranges(key[1:])

    def has_version(self, key: str) -> bool:
        found = self._object(key)
        return found is not None and found.tag != NO_TAG

    def open(self, key: str) -> IO[bytes]:
        whole = self._sized(Span(key))
        if whole is None:
            raise os_error(errno.ENOENT, self.describe(key))
        if whole.size > STREAM_BUFFER and self.has_ranges(key):
            stream = RangeStream(lambda offset, size: self._get(key, offset, size), whole.size)
            return io.BufferedReader(stream, STREAM_BUFFER)
        name = self._cached.name(whole)
        if whole.size > STREAM_BUFFER and not self.cache.has(name):
            self.cache.add(name, whole.size, functools.partial(self._get, key, 0, whole.size))
        return self.cache.open(name) or io.BytesIO(self._get(key, 0, whole.size))

    def read(self, spans: Sequence[Span]) -> list[Any]:
        sized = self._each_sized(spans)
        wanted = _readable(sized)
        found = self._own_backlog().collect(wanted)
        found.update(self._cached.read([span for span in wanted if found.get(span) is None]))
        for fetched in _at_once(self._fetch, merged([s for s in wanted if found.get(s) is None])):
            found.update(fetched)

        def unread(span: Span | None, key: str) -> Any:
            if span and not span.size:
                return memoryview(b"")
            return os_error(errno.EFBIG if span else errno.ENOENT, self.describe(key))

        return [found[s] if s in found else unread(s, a.key) for s, a in zip(sized, spans)]

    def prefetch(self, upcoming: Iterable[Sequence[Span]]) -> Prefetch:
        work = StorageCalls(self._sized_if_readable, self._cached.uncached, self._fetch)
        return Prefetcher(upcoming, work, self._own_backlog())

    def download(self, keys: Sequence[str], examples: Sequence[Span]) -> Prefetch:
        if not self._cached.uncached(self._sized_if_readable(examples)):
            return Prefetch()
        files = [file for key in keys if self.has_ranges(key) and (file := self._sized(Span(key)))]
        missing = self._cached.uncached_blocks(files)
        # Samples that are needed before their block comes are cached by themselves too.
        with contextlib.suppress(StorageError, OSError):  # a cache that fails is only not used
            fits = missing and self.cache.could_hold(2 * sum(file.size for file in files))
            lock = self.cache.try_lock() if fits else None
            if lock:
                return Download(missing, self._download_block, lock)
        return Prefetch()

    def _own_backlog(self) -> Backlog:
        """A forked process has none of the threads that would finish its parent's requests."""
        if self._backlog.process != os.getpid():
            self._backlog = Backlog()
        return self._backlog

    def _sized_if_readable(self, spans: Sequence[Span]) -> list[Span]:
        return _readable(self._each_sized(spans))

    def _each_sized(self, spans: Sequence[Span]) -> list[Span | None]:
        """A web server's listing gives no sizes, so each file takes a request."""
        places = map(posixpath.split, {span.key for span in spans}.difference(self._objects))
        unknown = [(a, b) for a, b in places if not self.listings.get(a, {}).get(b)]
        _at_once(self._object, [posixpath.join(*place) for place in unknown])
        return [self._sized(span) for span in spans]

    def _download_block(self, block: Span) -> bool:
        data = self._get(block.key, block.offset, block.size)
        return self.cache.write_each({self._cached.name(block): data})

    def _is_below_nothing(self, key: str) -> bool:
        """Whether what is known already rules out one of the folders above it."""
        parent = self._objects.get(posixpath.dirname(key))
        if parent and parent.size > 0:  # an empty object may mark a folder
            return True
        above, name = posixpath.split(posixpath.dirname(key))
        is_absent = bool(name) and name not in (self.listings.get(above) or [name])
        return is_absent or (bool(name) and self._is_below_nothing(f"{above.rstrip('/')}/{name}"))

    def _listing(self, key: str) -> Listing:
        if key not in self.listings:
            listing = self._manifest(key) if key == self._root else {}
            try:
                self.listings[key] = listing or self._store.list(key[1:])
            except AccessDenied:
                if f"{key}/".startswith(self._root.rstrip("/") + "/"):
                    raise
                return {}  # a key may be good for one folder only
        return self.listings[key]

    def _manifest(self, key: str) -> Listing:
        """It is read again as the pack's metadata, which then takes no request."""
        listing, data = manifest_of(self._store, key[1:])
        if listing:
            whole = Span(posixpath.join(key, MANIFEST), 0, len(data))
            self._objects[whole.key] = listing[MANIFEST]
            if not self.cache.has(name := self._cached.name(whole)):
                self.cache.write(name, data)
        return listing

    def _object(self, key: str) -> Object | None:
        if key not in self._objects:
            folder, name = posixpath.split(key)
            listing = self.listings.get(folder)
            if key in self.listings or not name:
                return FOLDER if self.listings.get(key) or not name else None
            is_absent = listing is not None and name not in listing
            self._objects[key] = None if is_absent else (listing or {}).get(name) or self._head(key)
        return self._objects[key]

    def _head(self, key: str) -> Object | None:
        try:
            return self._store.head(key[1:])
        except AccessDenied:  # as a key with no right to list gets for a folder
            if self._listing(key):
                return FOLDER
            raise

    def _sized(self, span: Span) -> Span | None:
        found = self._object(span.key)
        if found is None and self._is_listed(span.key):
            raise StorageError(
                f"{self.describe(span.key)} is listed, and is no longer there. Restore it, or take "
                "it off the list and start again."
            )
        if found is None or found == FOLDER:
            return None
        if span.version and span.version != _version(found):
            raise FileChanged.at(self.describe(span.key))
        left = max(found.size - span.offset, 0)
        return Span(span.key, span.offset, left if span.size == WHOLE else min(span.size, left))

    def _is_listed(self, key: str) -> bool:
        folder, name = posixpath.split(key)
        return name in self.listings.get(folder, ())

    def _fetch(self, run: list[Span]) -> dict[Span, Any]:
        start = run[0].offset
        data = self._get(run[0].key, start, run[-1].offset + run[-1].size - start)
        parts = {span: data[span.offset - start :][: span.size] for span in run}
        self.cache.write_each({self._cached.name(span): part for span, part in parts.items()})
        return parts

    def _get(self, key: str, offset: int, size: int, into: bytes | None = None) -> Any:
        known = self._objects[key]
        assert known
        is_whole = size == known.size or not self.has_ranges(key)
        wanted = None if is_whole else (offset, offset + size)
        try:
            data, found = self._store.get(key[1:], wanted, into)
        except FileNotFoundError:
            found = None
        except ServerDown:
            raise
        except StorageError:  # such as a range past the end of a file that has shrunk
            if self._store.head(key[1:]) == known:
                raise
            found = None
        if found != known:
            raise FileChanged.at(self.describe(key))
        return memoryview(data)[offset if is_whole else 0 :][:size]


def _readable(spans: Iterable[Span | None]) -> list[Span]:
    return [span for span in spans if span and 0 < span.size <= MAX_RECORD_BYTES]


def _at_once(request: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if len(items) < 2:
        return list(map(request, items))
    # With no `with`, Ctrl-C does not wait for threads that a busy server has told to wait.
    return list(ThreadPoolExecutor(CONNECTIONS).map(request, items))


@functools.lru_cache(maxsize=4096)
def _version(found: Object) -> int:
    return derive(*found) >> 1
