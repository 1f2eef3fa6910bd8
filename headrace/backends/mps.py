"""Training on Apple's GPU. This has not run on one."""

from __future__ import annotations

import logging

import torch

from headrace.backends.device import Capabilities
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.torch_device import TorchDevice
from headrace.config.launch import Launch
from headrace.config.sections.execution import ExecutionSpec
from headrace.errors import SettingsError

log = logging.getLogger(__name__)


class MpsDevice(TorchDevice):
    name = "mps"
    capabilities = Capabilities(streams=True)
    layout = torch.contiguous_format

    def __init__(self, spec: ExecutionSpec, cluster: Cluster) -> None:
        super().__init__(spec, cluster, torch.device(self.name))

    @classmethod
    def is_available(cls) -> bool:
        return torch.backends.mps.is_available()

    @classmethod
    def select(cls, launch: Launch) -> None:
        if not cls.is_available():
            raise SettingsError(
                f"device is mps, but torch {torch.__version__} finds no Apple GPU. Use a Mac with "
                "Apple silicon, or --device cpu."
            )
        if launch.size > 1:
            raise SettingsError("Apple's GPU takes one process. Launch one, or use --device cpu.")

    def _send(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The copies block, as the loader decodes the next batch over this one."""
        return [tensor.contiguous().to(self._device) for tensor in tensors]

    def _seed(self, key: int) -> None:
        super()._seed(key)
        getattr(torch, self.name).manual_seed(key)

    def _announce_precision(self) -> None:
        if self._spec.precision != "32.32":
            log.info(f"Precision {self._spec.precision} runs as float32 on Apple's GPU.")

    def _compute_type(self, training: bool) -> torch.dtype:
        return torch.float32
