"""A local copy of a remote folder that a run writes to."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from headrace.files import replacing
from headrace.hashing import derive
from headrace.storage.cache_folder import cache_folder
from headrace.storage.stores import open_store
from headrace.urls import without_secrets


class Mirror:
    """The store is the truth: the copy may be another launch's leftovers, or not there at all."""

    def __init__(self, url: str, purpose: str = "runs") -> None:
        self._store, self._prefix = open_store(url)
        self.url = without_secrets(url).rstrip("/")
        home = cache_folder() / purpose / f"{derive(ascii(self.url)):016x}"
        self.path = home / self.url.rpartition("/")[2]

    def download(self, names: Iterable[str]) -> None:
        for name in names:
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                data = self._store.get(self._key(name))[0]
            except FileNotFoundError:
                file.unlink(missing_ok=True)
                continue
            with replacing(file) as out:
                out.write(data)

    def upload(self, file: Path) -> None:
        self._store.put(self._key(file.relative_to(self.path).as_posix()), file)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")
