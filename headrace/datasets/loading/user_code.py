"""Running a user's dataset or transform so that its randomness follows from the sample's key."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.errors import DatasetError

SEARCH_DEPTH, SEARCH_WIDTH = 6, 64


def seed_everything(key: int, generators: Sequence[Any] = ()) -> None:
    """`generators` are what `own_generators` found."""
    import torch

    random.seed(key)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    torch.default_generator.manual_seed(key)
    for number, each in enumerate(generators):
        each.set_random_seed((key + number * 0x9E3779B9) % 2**32)


def own_generators(*owners: object) -> list[Any]:
    """The albumentations transforms that these objects hold or name, which ignore global seeds."""
    found: list[Any] = []
    seen: set[int] = set()
    level = list(owners) if "albumentations" in sys.modules else []
    for _ in range(SEARCH_DEPTH):
        fresh = [
            each for each in {id(each): each for each in level}.values() if id(each) not in seen
        ]
        seen.update(map(id, fresh))
        seeded = [each for each in fresh if hasattr(type(each), "set_random_seed")]
        found += seeded
        level = [
            inner
            for each in fresh
            if not hasattr(type(each), "set_random_seed")
            for inner in _held_by(each)
        ]
    return found


def _held_by(owner: Any) -> list[Any]:
    if inspect.isfunction(owner):
        names = inspect.getclosurevars(owner)
        return [*names.nonlocals.values(), *names.globals.values(), *(owner.__defaults__ or ())]
    if inspect.ismethod(owner):
        return [owner.__self__]
    if isinstance(owner, functools.partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if isinstance(owner, (list, tuple, dict)):
        is_data = len(owner) > SEARCH_WIDTH
        return [] if is_data else list(owner.values() if isinstance(owner, dict) else owner)
    is_shared = inspect.ismodule(owner) or inspect.isclass(owner)
    return [] if is_shared else list(getattr(owner, "__dict__", {}).values())


@contextlib.contextmanager
def own_random_state() -> Iterator[None]:
    """Leave the global generators as they were, for when this is the caller's own process."""
    import torch

    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


@contextlib.contextmanager
def no_early_end() -> Iterator[None]:
    """A StopIteration that got out would look like the end of the epoch."""
    try:
        yield
    except StopIteration as error:
        raise DatasetError(
            "The transform or the dataset raised StopIteration, which would have cut the epoch "
            "short. Look in it for a next() on an iterator that has run out."
        ) from error
