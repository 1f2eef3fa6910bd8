"""Settings that an IPU cannot run. Compiling takes minutes, so these are found first."""

from __future__ import annotations

from headrace.backends.ipu import sdk
from headrace.backends.ipu.instances import Instances
from headrace.config.sections.execution import ExecutionSpec
from headrace.errors import SettingsError


def check_training(spec: ExecutionSpec, instances: Instances | None) -> None:
    if instances:
        _check_replicas(spec, instances)
    check_hardware(spec, instances)


def check_hardware(spec: ExecutionSpec, instances: Instances | None) -> None:
    stages, replicas = spec.stages, spec.replicas or 1
    if instances:
        if instances.ipus_per_replica != sdk.reserved(stages):
            raise SettingsError(
                f"poprun gives each replica {instances.ipus_per_replica} IPUs, but pipeline_splits "
                f"makes {stages} stages. Launch with --ipus-per-replica {sdk.reserved(stages)}."
            )
    elif not (spec.compile_only or sdk.is_simulated() or sdk.has_ipus(replicas * stages)):
        if not sdk.has_ipus(1):
            raise SettingsError(
                "device is ipu, but PopTorch finds no IPU. Check `gc-monitor`, or use "
                "--compile-only or --device cpu."
            )
        raise SettingsError(
            f"This run needs {sdk.reserved(replicas * stages)} IPUs ({replicas} replicas × "
            f"{stages} stages), and PopTorch finds fewer. Halve replicas and double "
            "gradient_accumulation, which keeps the batch."
        )


def _check_replicas(spec: ExecutionSpec, instances: Instances) -> None:
    assert spec.replicas
    if spec.replicas % instances.count:
        raise SettingsError(
            f"{spec.replicas} replicas do not divide among {instances.count} instances. "
            "Change replicas, or poprun's --num-instances."
        )
    if spec.replicas != instances.replicas:
        accumulation, rest = divmod(spec.micro_batches, instances.replicas)
        same_batch = (
            f", or keep the batch with --replicas {instances.replicas} "
            f"--gradient-accumulation {accumulation}"
        )
        raise SettingsError(
            f"replicas is {spec.replicas}, but poprun started {instances.replicas}. Launch with "
            f"--num-replicas {spec.replicas}{'' if rest else same_batch}."
        )
