"""Training on one NVIDIA GPU per process."""

from __future__ import annotations

import logging
import os

import torch

from headrace.backends.device import Capabilities
from headrace.backends.distributed.cluster import Cluster
from headrace.backends.torch_device import TorchDevice
from headrace.backends.transfer import PinnedTransfer
from headrace.config.launch import Launch
from headrace.config.sections.execution import ExecutionSpec
from headrace.errors import SettingsError

log = logging.getLogger(__name__)


class CudaDevice(TorchDevice):
    capabilities = Capabilities(streams=True, pinned_memory=True, fused_optimizers=True)

    def __init__(self, spec: ExecutionSpec, cluster: Cluster) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(spec, cluster, device)
        self.name = f"cuda ({torch.cuda.get_device_name(device)})"
        self._transfer = PinnedTransfer(device)
        torch.backends.cudnn.benchmark = not spec.deterministic
        if spec.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    @classmethod
    def is_available(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def select(cls, launch: Launch) -> None:
        if not cls.is_available():
            raise SettingsError(
                f"device is cuda, but torch {torch.__version__} finds no GPU. Check `nvidia-smi` "
                "and that torch is a CUDA build, or use --device cpu."
            )
        count = torch.cuda.device_count()
        # Slurm, or a wrapper under mpirun, may show each process only a GPU of its own.
        masked = launch.launcher == "slurm" or "CUDA_VISIBLE_DEVICES" in os.environ
        bound = count == 1 and masked and launch.launcher != "torchrun"
        if launch.local_size > count and not bound:
            raise SettingsError(
                f"This machine runs {launch.local_size} processes but has {count} GPUs. "
                "Launch one process per GPU."
            )
        torch.cuda.set_device(launch.local_rank % count)

    def _send(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._transfer(*tensors)

    def _seed(self, key: int) -> None:
        super()._seed(key)
        torch.cuda.manual_seed(key)

    def _announce_precision(self) -> None:
        if self._spec.precision == "bfloat16" and self._compute_type(True) == torch.float16:
            log.info("This GPU has no bfloat16, so it computes in float16 with a loss scaler.")
        if self._spec.precision == "16.16":
            log.info("Precision 16.16 keeps float32 master weights on a GPU, as 16.32 does.")

    def _compute_type(self, training: bool) -> torch.dtype:
        if self._spec.precision == "32.32":
            return torch.float32
        has_bfloat16 = torch.cuda.get_device_capability(self._device) >= (8, 0)
        wanted = self._spec.precision == "bfloat16"
        return torch.bfloat16 if wanted and has_bfloat16 else torch.float16
