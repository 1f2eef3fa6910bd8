"""From settings to `poptorch.Options`."""

from __future__ import annotations

import os
from typing import Any

import torch

from headrace.backends.ipu import sdk
from headrace.backends.ipu.instances import under_poprun
from headrace.backends.ipu.modules import strides_groups
from headrace.config.phases import stage_count
from headrace.config.settings import Config


def training_options(config: Config) -> Any:
    poptorch, popart = sdk.load(), sdk.load("popart")
    options = _shared_options(config)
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


def _shared_options(config: Config) -> Any:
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
        options.enableExecutableCaching(os.path.expanduser(config.model_cache_path))
    if config.compile_only:
        options.useOfflineIpuTarget()
    return options
