"""Streams and loaders whose steps are a recipe's updates."""

from __future__ import annotations

from headrace.config.sections.loading import LoadingSpec
from headrace.datasets.loading.loader import UpdateLoader
from headrace.datasets.loading.sampler import BatchSampler, Sampler
from headrace.datasets.loading.stream import Stream
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.plan import Plan
from headrace.errors import SettingsError


def make_stream(spec: LoadingSpec, source: Source, plan: Plan, train: bool) -> Stream:
    if not train:
        return Stream(source, plan, seed=spec.seed)
    if spec.class_balance == "sampler" and source.label_kind == "numbers":
        raise SettingsError(f"class_balance is for classes, and {source.task} has none. Remove it.")
    sampler = Sampler.of(source, spec.seed, spec.class_balance == "sampler", spec.aug_repeats)
    return Stream(source, plan, sampler, spec.seed, replace_corrupt=spec.max_damaged > 0)


def corruption_limit(spec: LoadingSpec, train: bool) -> float:
    """Validation reports what it skips, and so needs no limit unless the first is to be fatal."""
    return spec.max_damaged if train or not spec.max_damaged else 1.0


def require_one_update(spec: LoadingSpec, source: Source, updates_per_call: int = 1) -> None:
    needed = spec.global_batch_size * updates_per_call
    if needed > len(source):
        factors = f"micro_batch_size {spec.micro_batch_size} × gradient_accumulation "
        factors += f"{spec.gradient_accumulation} × replicas {spec.replicas or 1}"
        factors += f" × device_iterations {updates_per_call}" if updates_per_call > 1 else ""
        raise SettingsError(
            f"One batch takes {needed:,} images ({factors}), but {source.path} has only "
            f"{len(source):,} for training. Lower one of those settings."
        )


def batch_sampler(spec: LoadingSpec, rank: int, world_size: int, drop_last: bool) -> BatchSampler:
    return BatchSampler(spec.global_batch_size, spec.micro_batch_size, rank, world_size, drop_last)


def make_loader(
    spec: LoadingSpec, stream: Stream, rank: int, world_size: int, drop_last: bool
) -> UpdateLoader:
    if drop_last:
        require_one_update(spec, stream.source)
    sampler = batch_sampler(spec, rank, world_size, drop_last)
    limit = corruption_limit(spec, train=stream.shuffle)
    return UpdateLoader(stream, sampler, spec.workers, limit, spec.dataloader_rebatch_size)
