"""What poprun has arranged. Each of its processes, an instance, drives some of the replicas."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.backends.ipu import sdk
from headrace.config.launch import Launch
from headrace.errors import SettingsError


@dataclass(frozen=True)
class Instances:
    count: int
    replicas: int
    """Of all the instances together."""
    ipus_per_replica: int


def under_poprun() -> bool:
    return sdk.is_installed("popdist") and bool(sdk.load("popdist").isPopdistEnvSet())


def join(launch: Launch) -> None:
    if not under_poprun():
        if launch.size > 1:
            raise SettingsError(
                f"{launch.launcher} started {launch.size} processes, but IPUs exchange gradients "
                "between processes only under poprun. Launch with poprun, or run one process."
            )
        return
    popdist = sdk.load("popdist")
    popdist.init()
    index, count = popdist.getInstanceIndex(), popdist.getNumInstances()
    if (index, count) != (launch.rank, launch.size):
        raise SettingsError(
            f"poprun calls this instance {index} of {count}, but the environment says process "
            f"{launch.rank} of {launch.size}. Unset other launchers' variables, such as RANK."
        )


def find_instances() -> Instances | None:
    if not under_poprun():
        return None
    popdist = sdk.load("popdist")
    return Instances(
        popdist.getNumInstances(), popdist.getNumTotalReplicas(), popdist.getNumIpusPerReplica()
    )
