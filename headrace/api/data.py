"""The data factory's public face, which has to know of launchers and of PopTorch."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from headrace.backends.ipu import sdk
from headrace.backends.ipu.loader import IpuLoader, replicas_of
from headrace.config.launch import detect_launch
from headrace.config.phases import fine_tuning_phase, main_phase
from headrace.config.settings import Config
from headrace.datasets import factory
from headrace.datasets.loading.updates import make_loader
from headrace.errors import SettingsError
from headrace.models.weights import inherited_pixels, open_weights, with_weights_preprocessing


def get_data(
    config: Config,
    opts: Any = None,
    train: bool = True,
    async_dataloader: bool = True,
    return_remaining: bool = False,
    fine_tuning: bool = False,
) -> Any:
    """A loader whose batches are this rank's share of each of the recipe's updates.

    A short last batch is dropped unless `return_remaining` is set. `fine_tuning` gives the
    training set with validation's crops. With `opts`, a `poptorch.Options`, the batches come
    through PopTorch's loader, and each is this instance's share of a host call as `opts` shape it.
    """
    if not isinstance(config, Config):
        raise SettingsError(
            f"get_data takes settings, not a {type(config).__name__}. Make them with "
            "headrace.load_config(recipe)."
        )
    if opts is not None:
        config = replace(config, **_geometry(opts))
    rank, size = _place_in_cluster()
    config = replace(config, replicas=config.replicas or size)
    weights = open_weights(config.weights)
    config = replace(config, **inherited_pixels(weights, config.non_default_pixels))
    config = with_weights_preprocessing(config, weights)
    dataset = factory.open_data(config)
    source = dataset.split("train" if train else "validation")
    if train:
        config = (fine_tuning_phase if fine_tuning else main_phase)(config).config
    stream = factory.make_stream(config, source, train, fine_tuning)
    if opts is not None:
        return IpuLoader(stream, config, opts, not return_remaining, async_dataloader)
    if not async_dataloader:
        config = replace(config, workers=0)
    return make_loader(config, stream, rank, size, drop_last=not return_remaining)


def _geometry(opts: Any) -> dict[str, Any]:
    """Synthetic data is measured in host calls, so its length depends on these."""
    if not isinstance(opts, sdk.load().Options):
        raise SettingsError(
            f"opts must be a poptorch.Options, not {type(opts).__name__}. Leave it out off the IPU."
        )
    return {
        "replicas": replicas_of(opts),
        "gradient_accumulation": opts.Training.gradient_accumulation,
        "device_iterations": opts.device_iterations,
    }


def _place_in_cluster() -> tuple[int, int]:
    """A process group that the caller has made outranks the launcher's variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    launch = detect_launch()
    return launch.rank, launch.size
