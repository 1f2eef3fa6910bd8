"""Training on the processor."""

from __future__ import annotations

import logging
import os

import torch

from headrace.backends.distributed.cluster import Cluster
from headrace.backends.torch_device import TorchDevice
from headrace.config.launch import Launch, cores_per_process, has_bfloat16
from headrace.config.sections.execution import ExecutionSpec

log = logging.getLogger(__name__)


def share_cores() -> None:
    """Keep torch to this process's share of the machine, unless the user has set its threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_per_process()))


class CpuDevice(TorchDevice):
    name = "cpu"

    def __init__(self, spec: ExecutionSpec, cluster: Cluster) -> None:
        super().__init__(spec, cluster, torch.device("cpu"))

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def select(cls, launch: Launch) -> None:
        pass

    def _announce_precision(self) -> None:
        if self._compute_type(training=True) == torch.bfloat16:
            self.name = "cpu (bfloat16)"
        elif self._spec.precision != "32.32":
            log.info(f"Precision {self._spec.precision} runs as float32 on the CPU.")

    def _compute_type(self, training: bool) -> torch.dtype:
        """Scores are of float32, in which `predict` and exports run."""
        mixed = training and self._spec.cpu_amp and has_bfloat16()
        return torch.bfloat16 if mixed else torch.float32
