"""Settings that an IPU cannot run. Compiling takes minutes, so these are found first."""

from __future__ import annotations

from headrace.backends.ipu import sdk
from headrace.backends.ipu.instances import Instances
from headrace.config.checks import check_for_ipu
from headrace.config.phases import stage_count
from headrace.config.settings import Config
from headrace.errors import SettingsError


def check_training(config: Config, instances: Instances | None) -> None:
    check_for_ipu(config)
    if instances:
        _check_replicas(config, instances)
    check_hardware(config, instances)


def check_hardware(config: Config, instances: Instances | None) -> None:
    stages, replicas = stage_count(config), config.replicas or 1
    if instances:
        if instances.ipus_per_replica != sdk.reserved(stages):
            raise SettingsError(
                f"poprun gives each replica {instances.ipus_per_replica} IPUs, but pipeline_splits "
                f"makes {stages} stages. Launch with --ipus-per-replica {sdk.reserved(stages)}."
            )
    elif not (config.compile_only or sdk.is_simulated() or sdk.has_ipus(replicas * stages)):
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


def _check_replicas(config: Config, instances: Instances) -> None:
    assert config.replicas
    if config.replicas % instances.count:
        raise SettingsError(
            f"{config.replicas} replicas do not divide among {instances.count} instances. "
            "Change replicas, or poprun's --num-instances."
        )
    if config.replicas != instances.replicas:
        accumulation, rest = divmod(config.micro_batches, instances.replicas)
        same_batch = (
            f", or keep the batch with --replicas {instances.replicas} "
            f"--gradient-accumulation {accumulation}"
        )
        raise SettingsError(
            f"replicas is {config.replicas}, but poprun started {instances.replicas}. Launch with "
            f"--num-replicas {config.replicas}{'' if rest else same_batch}."
        )
