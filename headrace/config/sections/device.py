"""Where and how a run computes."""

from dataclasses import dataclass
from typing import Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class DeviceSpec:
    device: str = setting(
        "auto", "auto prefers an IPU, then a GPU", choices=("auto", "cpu", "cuda", "ipu"), free=True
    )
    precision: str = setting(
        "32.32",
        "mixed precision (AMP): bits for compute, then for master weights; or bfloat16",
        choices=("32.32", "16.32", "16.16", "bfloat16"),
    )
    cpu_amp: bool = setting(False, "train in bfloat16 on a CPU that has instructions for it")
    compile: bool = setting(False, "run the model through torch.compile", free=True)
    deterministic: bool = setting(False, "on a GPU, use only repeatable kernels", free=True)
    recompute_mode: str = setting(
        "none",
        "activation checkpointing, to save memory: in every block, or between the checkpoints",
        choices=("none", "auto", "manual"),
        free=True,
    )
    recompute_checkpoints: Tuple[str, ...] = setting(
        (), "modules whose outputs are kept, such as layer3/0", free=True
    )
    engine: str = setting(
        "auto",
        "how processes exchange gradients; auto follows the launcher",
        choices=("auto", "ddp", "horovod"),
        free=True,
    )
    rank_timeout: int = setting(600, "seconds to wait for a silent process", least=1, free=True)
