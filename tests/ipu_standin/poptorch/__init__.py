"""A strict stand-in for PopTorch 3.4, for tests. It computes on the CPU.

It has the parts of the interface that Headrace uses, under their real signatures, and it refuses
or mishandles what PopTorch does. It knows nothing of an IPU's memory or speed.
STANDIN_IPUS says how many IPUs there are.
"""

from . import optim
from ._executor import PoplarExecutor, inferenceModel, trainingModel
from ._loader import DataLoader
from ._machine import Error, ipuHardwareIsAvailable
from ._ops import BeginBlock, identity_loss, recomputationCheckpoint
from ._options import (
    ConnectionType,
    DataLoaderMode,
    Options,
    OutputMode,
    ReductionType,
    SharingStrategy,
    TensorLocationSettings,
)

__version__ = "3.4.0+standin"
__all__ = [
    "BeginBlock",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Options",
    "OutputMode",
    "PoplarExecutor",
    "ReductionType",
    "SharingStrategy",
    "TensorLocationSettings",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "optim",
    "recomputationCheckpoint",
    "trainingModel",
]
