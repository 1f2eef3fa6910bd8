"""From settings to `poptorch.Options`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

import headrace
from headrace.backends.ipu import sdk
from headrace.backends.ipu.instances import under_poprun
from headrace.config.sections.execution import ExecutionSpec
from headrace.files import user_path


def training_options(spec: ExecutionSpec, constants: Iterable[torch.Tensor] = ()) -> Any:
    """`constants` are those of the program that no setting decides, such as class weights."""
    poptorch, popart = sdk.load(), sdk.load("popart")
    options = _shared_options(spec, constants)
    options.deviceIterations(spec.device_iterations)
    options.Training.gradientAccumulation(spec.gradient_accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Precision.enableStochasticRounding(spec.enable_stochastic_rounding)
    options.enableStableNorm(not spec.disable_stable_batchnorm)
    options.broadcastBuffers(False)  # batch norm writes to its buffers

    if spec.offload_optimizer or spec.enable_optimizer_rts:
        location = poptorch.TensorLocationSettings()
        location.useOnChipStorage(not spec.offload_optimizer)
        location.useReplicatedTensorSharding(spec.enable_optimizer_rts)
        options.TensorLocations.setOptimizerLocation(location)
    # A pipeline recomputes each stage without being asked, and honours the same checkpoints.
    if spec.recompute_mode != "none" and not spec.pipeline_splits:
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


def inference_options(spec: ExecutionSpec) -> Any:
    """A pipeline needs an iteration for each stage, to fill."""
    options = _shared_options(spec)
    options.deviceIterations(max(spec.device_iterations, spec.stages))
    return options


def _shared_options(spec: ExecutionSpec, constants: Iterable[torch.Tensor] = ()) -> Any:
    poptorch, stages = sdk.load(), spec.stages
    if under_poprun():
        options = sdk.load("popdist.poptorch").Options(ipus_per_replica=sdk.reserved(stages))
    else:
        options = poptorch.Options()
        options.replicationFactor(spec.replicas or 1)
    options.autoRoundNumIPUs(True)
    options.outputMode(poptorch.OutputMode.All)
    options.Precision.setPartialsType(torch.float16 if spec.half_partial else torch.float32)
    options._Popart.set("groupNormStridedChannelGrouping", spec.strided_groups)

    shares = spec.available_memory_proportion
    if shares:
        shares = shares * stages if len(shares) == 1 else shares
        options.setAvailableMemoryProportion({f"IPU{i}": share for i, share in enumerate(shares)})
    # Otherwise the replicas round differently, and their weights drift apart.
    engine = {"target.deterministicWorkers": "portable"}
    if spec.exchange_memory_target:
        engine["opt.internalExchangeOptimisationTarget"] = spec.exchange_memory_target
    options._Popart.set("engineOptions", engine)

    if spec.model_cache_path:
        folder = user_path(spec.model_cache_path) / _cache_key(spec.graph_settings, constants)
        options.enableExecutableCaching(str(folder))
    if spec.compile_only:
        options.useOfflineIpuTarget()
    return options


def _cache_key(settings: object, constants: Iterable[torch.Tensor]) -> str:
    """PopART's own hash covers the graph's operators and shapes, but neither the values of its
    constants nor RMSprop's TF variant. With one folder for all, the old program would run."""
    facts = headrace.__version__, settings, [each.tolist() for each in constants]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
