"""Activation checkpointing with torch. It changes memory and time, and nothing that is computed."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.models.module_paths import blocks_of, find_modules


def kept_modules(model: nn.Module, mode: str, names: Sequence[str]) -> list[str]:
    """The modules whose outputs are stored."""
    if mode != "manual":
        return blocks_of(model) if mode == "auto" else []
    return [path for name in names for path in find_modules(model, name, "recompute_checkpoints")]


@contextlib.contextmanager
def recomputing(model: nn.Module, kept: Sequence[str]) -> Iterator[None]:
    """Recompute each run of blocks that ends at a kept place, or at the end of its stage.

    A block with a kept place inside it stores everything.
    """
    blocks = blocks_of(model) if kept else []
    whole = [b for b in blocks if not any(place.startswith(f"{b}.") for place in kept)]
    changed: list[Any] = []
    for path, group in itertools.groupby(whole, lambda block: block.rpartition(".")[0]):
        stage = model.get_submodule(path)
        if type(stage).forward is nn.Sequential.forward:
            changed.append(stage)
            changed[-1].forward = functools.partial(_chain, _segments(stage, path, whole, kept))
            continue
        for block in map(model.get_submodule, group):
            changed.append(block)
            changed[-1].forward = functools.partial(_recomputed, block.forward, [block])
    try:
        yield
    finally:
        for module in changed:
            vars(module).pop("forward", None)


def _segments(
    stage: nn.Module, path: str, blocks: Sequence[str], kept: Sequence[str]
) -> list[Callable[[Any], Any]]:
    segments: list[Callable[[Any], Any]] = []
    run: list[nn.Module] = []
    names = [f"{path}.{name}".lstrip(".") for name in stage._modules]
    for name, following, child in zip(names, [*names[1:], ""], stage._modules.values()):
        assert child is not None
        if name not in blocks:
            segments.append(child)
            continue
        run.append(child)
        if name in kept or following not in blocks:
            segments.append(functools.partial(_recomputed, functools.partial(_chain, run), run))
            run = []
    return segments


def _chain(functions: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def _recomputed(
    forward: Callable[..., Any], modules: Sequence[nn.Module], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    calls = itertools.count()

    def run(*inputs: Any) -> Any:
        with _scratch_statistics(modules if next(calls) else []):
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


@contextlib.contextmanager
def _scratch_statistics(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Otherwise batch norm would count each micro-batch twice in its running statistics."""
    norms = [m for top in modules for m in top.modules() if getattr(m, "track_running_stats", 0)]
    originals = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers()]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)
