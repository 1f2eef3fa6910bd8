"""From settings to `poptorch.Options`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import headrace
from headrace.backends.ipu import sdk
from headrace.backends.ipu.instances import under_poprun
from headrace.backends.ipu.modules import strides_groups
from headrace.config.phases import stage_count
from headrace.config.sections.data import DataSpec
from headrace.config.settings import FIELDS, Config, names_in
from headrace.files import user_path

SCHEDULE_SETTINGS = ("lr", "epochs", "training_steps", "warmup_")
"""How the names begin of settings that the host applies, between calls."""


def training_options(config: Config, constants: Iterable[torch.Tensor] = ()) -> Any:
    """`constants` are those of the program that no setting decides, such as class weights."""
    poptorch, popart = sdk.load(), sdk.load("popart")
    options = _shared_options(config, constants)
    options.deviceIterations(config.device_iterations)
    options.Training.gradientAccumulation(config.gradient_accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Precision.enableStochasticRounding(config.enable_stochastic_rounding)
    options.enableStableNorm(not config.disable_stable_batchnorm)
    options.broadcastBuffers(False)  # batch norm writes to its buffers

    if config.offload_optimizer or config.enable_optimizer_rts:
        location = poptorch.TensorLocationSettings()
        location.useOnChipStorage(not config.offload_optimizer)
        location.useReplicatedTensorSharding(config.enable_optimizer_rts)
        options.TensorLocations.setOptimizerLocation(location)
    # A pipeline recomputes each stage without being asked, and honours the same checkpoints.
    if config.recompute_mode != "none" and not config.pipeline_splits:
        options._Popart.set("explicitRecomputation", True)
        options._Popart.set("autoRecomputation", int(popart.RecomputationType.RecomputeAll))

    # The published batch sizes were fitted to the IPU's memory with these on. Graphcore's examples
    # also set disableOptimizerStateTensorStreams, which would keep the state out of checkpoints.
    schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
    options._Popart.set("accumulateOuterFragmentSettings.schedule", int(schedule))
    for name in (
        "disableGradAccumulationTensorStreams",
        "scheduleNonWeightUpdateGradientConsumersEarly",
        "replicatedCollectivesSettings.prepareScheduleForMergingCollectives",
        "replicatedCollectivesSettings.mergeAllReduceCollectives",
    ):
        options._Popart.set(name, True)
    return options


def inference_options(config: Config) -> Any:
    """A pipeline needs an iteration for each stage, to fill."""
    options = _shared_options(config)
    options.deviceIterations(max(config.device_iterations, stage_count(config)))
    return options


def _shared_options(config: Config, constants: Iterable[torch.Tensor] = ()) -> Any:
    poptorch, stages = sdk.load(), stage_count(config)
    if under_poprun():
        options = sdk.load("popdist.poptorch").Options(ipus_per_replica=sdk.reserved(stages))
    else:
        options = poptorch.Options()
        options.replicationFactor(config.replicas or 1)
    options.autoRoundNumIPUs(True)
    options.outputMode(poptorch.OutputMode.All)
    options.Precision.setPartialsType(torch.float16 if config.half_partial else torch.float32)
    options._Popart.set("groupNormStridedChannelGrouping", strides_groups(config))

    shares = config.available_memory_proportion
    if shares:
        shares = shares * stages if len(shares) == 1 else shares
        options.setAvailableMemoryProportion({f"IPU{i}": share for i, share in enumerate(shares)})
    # Otherwise the replicas round differently, and their weights drift apart.
    engine = {"target.deterministicWorkers": "portable"}
    if config.exchange_memory_target:
        engine["opt.internalExchangeOptimisationTarget"] = config.exchange_memory_target
    options._Popart.set("engineOptions", engine)

    if config.model_cache_path:
        folder = user_path(config.model_cache_path) / _cache_key(config.as_dict(), constants)
        options.enableExecutableCaching(str(folder))
    if config.compile_only:
        options.useOfflineIpuTarget()
    return options


def _cache_key(settings: Mapping[str, Any], constants: Iterable[torch.Tensor]) -> str:
    """PopART's own hash covers the graph's operators and shapes, but neither the values of its
    constants nor RMSprop's TF variant. With one folder for all, the old program would run."""
    compiled = {
        name: value
        for name, value in settings.items()
        if not FIELDS[name].metadata.get("free")
        and not name.startswith(SCHEDULE_SETTINGS)
        and name not in names_in(DataSpec)
    }
    facts = headrace.__version__, sorted(compiled.items()), [each.tolist() for each in constants]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
