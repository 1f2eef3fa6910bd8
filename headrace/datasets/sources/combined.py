"""An earlier run's images together with those that are added to them."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.datasets.sources.base import Source, relabelled, stored_bytes
from headrace.errors import CorruptImage, DatasetError, some_of
from headrace.storage import Prefetch

log = logging.getLogger(__name__)

HASHED_AT_ONCE = 64


class Concatenation(Source):
    """Sources with one kind of label, end to end, under `classes`."""

    def __init__(self, parts: Sequence[Source], classes: Sequence[str]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        first, numbers = parts[0], {name: number for number, name in enumerate(classes)}
        self.format, self.path = first.format, " and ".join(dict.fromkeys(p.path for p in parts))
        self.classes, self.class_folders = list(classes), parts[-1].class_folders
        self.labels = np.concatenate(
            [relabelled(p, classes, [numbers[name] for name in p.classes]).labels for p in parts]
        )
        self.stated_task = first.task if first.label_kind == "numbers" else None
        self.thread_safe = all(part.thread_safe for part in parts)
        self.is_remote = any(part.is_remote for part in parts)
        self.cache_size = first.cache_size
        self.shuffle_window = max(part.shuffle_window or 0 for part in parts) or None
        own = [np.arange(start, start + len(part)) for start, part in zip(self._starts, parts)]
        if any(part.block_starts is not None for part in parts):
            self.block_starts = np.concatenate(
                [n if p.block_starts is None else n[p.block_starts] for n, p in zip(own, parts)]
            )
        if any(part.groups is not None for part in parts):
            groups = (n if part.groups is None else part.groups for n, part in zip(own, parts))
            self.groups = np.concatenate([each.astype(np.int64) for each in groups])
        if all(part.applied_steps == first.applied_steps for part in parts):
            self.applied_steps = first.applied_steps
        else:
            log.warning(
                f"Only some images of {self.path} were resized or cropped as they were packed, and "
                "those have that done again. Pack the others in the same way."
            )

    def _place(self, index: int) -> tuple[Source, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self._parts[number], int(index - self._starts[number])

    def name(self, index: int) -> str:
        part, own = self._place(index)
        return part.name(own)

    def id(self, index: int) -> str:
        """Two datasets may call different images the same."""
        part, own = self._place(index)
        return part.id(own) if part.path == self.path else part.name(own)

    def boxes(self, index: int) -> np.ndarray:
        part, own = self._place(index)
        return part.boxes(own)

    def read(self, indices: np.ndarray) -> list[Any]:
        owners = self._starts.searchsorted(indices, "right") - 1
        found = {
            n: iter(self._parts[n].read(indices[owners == n] - self._starts[n]))
            for n in set(owners.tolist())
        }
        return [next(found[owner]) for owner in owners.tolist()]

    def prefetch(self, upcoming: Iterable[np.ndarray]) -> Prefetch:
        """Of the largest remote part."""
        part = max(self._parts, key=lambda each: (each.is_remote, len(each)))
        shifted = (each - self._starts[self._parts.index(part)] for each in upcoming)
        return part.prefetch(own[(own >= 0) & (own < len(part))] for own in shifted)


def combined(
    earlier: Mapping[str, Source], added: Mapping[str, Source], classes: Sequence[str]
) -> dict[str, Source]:
    """Each split of both, under `classes` and then any others that they have."""
    parts = [*earlier.values(), *added.values()]
    every = list(dict.fromkeys([*classes, *(name for part in parts for name in part.classes)]))
    for part in parts:
        if part.label_kind == "numbers" and len(part.classes) < len(every):
            raise DatasetError(
                f"The earlier run and the added images must have the same targets, and "
                f"{part.path} has only {some_of(part.classes)} of {some_of(every)}. Give the "
                "columns the same titles, and name them as label_column."
            )
    splits = {
        name: [each[name] for each in (earlier, added) if name in each]
        for name in {*earlier, *added}
    }
    return {name: Concatenation(own, every) for name, own in splits.items()}


def not_yet_in(earlier: Mapping[str, Source], added: Mapping[str, Source]) -> dict[str, Source]:
    """Without the earlier files themselves, any copy of a held-out one, and copies that keep
    their names. To find other copies, all the earlier training images would have to be read."""
    known = {name for source in earlier.values() for name in _names(source)}
    fresh = {s: each.subset([n not in known for n in _names(each)]) for s, each in added.items()}
    files = {os.path.basename(name) for each in fresh.values() for name in _names(each)}
    seen = {
        digest
        for split, source in (earlier.items() if files else ())
        for digest in _digests(source if split != "train" else _named(source, files))
    } - {None}
    kept = {s: each.subset([d not in seen for d in _digests(each)]) for s, each in fresh.items()}
    if repeated := sum(map(len, added.values())) - sum(map(len, kept.values())):
        log.info(
            f"{repeated:,} of the images are in the earlier run's data already, and keep the "
            "split and the label that they have there."
        )
    return {split: source for split, source in kept.items() if len(source)}


def _names(source: Source) -> Iterator[str]:
    return map(source.name, range(len(source)))


def _named(source: Source, files: Collection[str]) -> Source:
    return source.subset([os.path.basename(name) in files for name in _names(source)])


def _digests(source: Source) -> Iterator[bytes | None]:
    for start in range(0, len(source), HASHED_AT_ONCE):
        for stored in source.read(np.arange(start, min(start + HASHED_AT_ONCE, len(source)))):
            is_corrupt = isinstance(stored, CorruptImage)
            yield None if is_corrupt else hashlib.sha256(stored_bytes(stored)).digest()
