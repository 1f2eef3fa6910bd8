"""Any positions of any epoch as images and labels. A stream is pure, and it pickles."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.datasets import order
from headrace.datasets.decode.pillow import decode
from headrace.datasets.decode.seek_store import keep_seek_points
from headrace.datasets.loading import user_code
from headrace.datasets.loading.sampler import Sampler
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.plan import Plan
from headrace.errors import CorruptImage, DatasetError

log = logging.getLogger(__name__)

SKIPPED = -1
REPLACEMENT_TRIES = 100


class Corruption(NamedTuple):
    sample: int
    reason: str
    position: int
    """Where in the epoch it was met."""


class Arrays(NamedTuple):
    """Room for some samples."""

    views: list[np.ndarray]
    """NHWC. There are none for a plan that runs in Python."""
    labels: np.ndarray
    valid: np.ndarray

    def rows(self, rows: slice) -> Arrays:
        return Arrays([view[rows] for view in self.views], self.labels[rows], self.valid[rows])


@dataclass(frozen=True)
class Stream:
    source: Source
    plan: Plan
    sampler: Sampler | None = None
    """Without one, the samples come in the dataset's order."""
    seed: int = 0
    replace_corrupt: bool = False

    @property
    def shuffle(self) -> bool:
        return self.sampler is not None

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The samples that come at these positions."""
        return self.sampler.indices(epoch, positions) if self.sampler else positions

    def keys(self, epoch: int, positions: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """What each sample's random numbers follow from."""
        keys = order.keys_for(positions, "sample", self.seed, epoch)
        return order.with_turns(keys, indices, self.seed, epoch) if self.plan.alternates else keys

    def shapes(self, count: int) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The NHWC shape and the type of each view."""
        return [((count, view.height, view.width, 3), view.dtype) for view in self.plan.views]

    def allocate(self, count: int, empty: Callable[..., np.ndarray] = np.empty) -> Arrays:
        """A label is an int64 class, or a float32 row: of 0 and 1, or of regression targets."""
        classes = self.source.labels.shape[1:]
        labels = np.zeros((count, *classes), np.float32 if classes else np.int64)
        return Arrays([empty(*form) for form in self.shapes(count)], labels, np.zeros(count, bool))

    def fill(
        self,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        stored: Sequence[Any] | np.ndarray,
        out: Arrays,
    ) -> list[Corruption]:
        """Write the samples at `positions` into `out`, given what `read` gave."""
        keys = self.keys(epoch, positions, indices)
        out.labels[:], out.valid[:] = self.source.labels[indices], True
        corruptions = []
        for row, error in sorted(self._render(indices, stored, keys, out.views).items()):
            corruptions.append(Corruption(int(indices[row]), str(error), int(positions[row])))
            out.labels[row], out.valid[row] = SKIPPED, False
            one = slice(row, row + 1)
            for other in self._replacements(keys[row]):
                index = np.array([other])
                again = [self._read_one(other, keys[row])]
                failed = self._render(index, again, keys[one], out.rows(one).views)
                if not failed:
                    out.labels[row], out.valid[row] = self.source.labels[other], True
                    break
                corruptions.append(Corruption(other, str(failed[0]), int(positions[row])))
        return corruptions

    def transform(
        self, epoch: int, positions: np.ndarray, indices: np.ndarray, stored: Sequence[Any] = ()
    ) -> tuple[list[Any], Arrays, list[Corruption]]:
        """As `fill`, for a plan that runs in Python. A sample that is not valid is None."""
        at_hand = dict(zip(indices.tolist(), stored))
        keys = self.keys(epoch, positions, indices)
        samples: list[Any] = [None] * len(keys)
        out, corruptions = self.allocate(len(keys)), []
        out.labels[:] = SKIPPED
        with user_code.own_random_state():
            for row, key in enumerate(keys):
                for index in self._candidates(int(indices[row]), key):
                    try:
                        own = at_hand[index] if index in at_hand else self._read_one(index, key)
                        image: Any = decode(own, self.source.pixels)
                    except CorruptImage as error:
                        corruptions.append(Corruption(index, str(error), int(positions[row])))
                        continue
                    user_code.seed_everything(int(key), self._generators)
                    sample = (image, self.source.boxes(index)) if self.plan.uses_boxes else image
                    samples[row] = self.plan.transform(sample)
                    out.labels[row], out.valid[row] = self.source.labels[index], True
                    break
        return samples, out, corruptions

    def read(self, epoch: int, positions: np.ndarray, indices: np.ndarray) -> list[Any]:
        """As `source.read`. A user's own dataset may draw random numbers, and is seeded."""
        if self.source.thread_safe:
            return self.source.read(indices)
        return list(map(self._read_one, indices.tolist(), self.keys(epoch, positions, indices)))

    def _read_one(self, index: int, key: np.uint64) -> Any:
        if self.source.thread_safe:
            return self.source.read(np.array([index]))[0]
        with user_code.own_random_state(), user_code.no_early_end():
            user_code.seed_everything(order.derive("dataset", int(key)), self._generators)
            return self.source.read(np.array([index]))[0]

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return user_code.own_generators(self.plan.transform, self.source)

    def _render(
        self,
        indices: np.ndarray,
        stored: Sequence[Any] | np.ndarray,
        keys: np.ndarray,
        outputs: Sequence[np.ndarray],
    ) -> dict[int, CorruptImage]:
        boxes = [self.source.boxes(i) for i in indices.tolist()] if self.plan.uses_boxes else []
        keep_seek_points(self.source.cache_size)
        return self.plan.render(stored, boxes, keys, self.source.pixels, outputs)

    def _candidates(self, index: int, key: np.uint64) -> Iterator[int]:
        yield index
        yield from self._replacements(key)

    def _replacements(self, key: np.uint64) -> Iterator[int]:
        if self.replace_corrupt:
            for attempt in range(REPLACEMENT_TRIES):
                yield order.derive("replacement", int(key), attempt) % len(self.source)
            raise DatasetError(
                f"{REPLACEMENT_TRIES} images of {self.source.path} in a row are unreadable. "
                f"`headrace check {self.source.path}` says why."
            )


@contextlib.contextmanager
def without_naming_corrupt_images() -> Iterator[None]:
    """For another pass over images that the run has already read."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


class CorruptionLog:
    """Names each corrupt image once, and stops the run when there are too many."""

    def __init__(self, stream: Stream, max_share: float) -> None:
        self._source = stream.source
        self._outcome = "Replacing" if stream.replace_corrupt else "Skipping"
        self._share = max_share
        self.samples: set[int] = set()

    def record(self, corruptions: Sequence[Corruption]) -> None:
        for sample, reason, _ in corruptions:
            if sample in self.samples:
                continue
            name = self._source.name(sample)
            listing = f"`headrace check {self._source.path}` lists every such image."
            if self._share == 0:
                raise CorruptImage(f"Cannot use {name}: {reason}. Remove or replace it. {listing}")
            log.warning(f"{self._outcome} {name}: {reason}.")
            if len(self.samples) >= math.ceil(self._share * len(self._source)):
                raise DatasetError(
                    f"{len(self.samples) + 1} of {len(self._source):,} images are unreadable, "
                    f"which is over max_damaged ({self._share:.2%}); the last was {name}. "
                    f"Fix them, or raise that share. {listing}"
                )
            self.samples.add(sample)
