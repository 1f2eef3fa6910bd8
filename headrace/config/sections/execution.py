"""What a device must know to run updates. These settings are declared in other sections."""

from dataclasses import dataclass
from typing import Any, Optional

from headrace.config.sections.device import DeviceSpec
from headrace.config.sections.ipu import IpuSpec
from headrace.config.sections.loading import LoadingSpec
from headrace.config.sections.optimizer import OptimizerSpec


@dataclass(frozen=True)
class ExecutionSpec(DeviceSpec, IpuSpec, LoadingSpec, OptimizerSpec):
    stem_epochs: Optional[float] = None
    strided_groups: bool = False
    graph_settings: Any = ()
