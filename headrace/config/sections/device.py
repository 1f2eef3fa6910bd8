"""Where and how a run computes."""

from dataclasses import dataclass
from typing import Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class DeviceSpec:
    device: str = setting(
        "auto",
        "device to run on; auto prefers an IPU, then a GPU",
        choices=("auto", "cpu", "cuda", "ipu"),
        free=True,
    )
    precision: str = setting(
        "32.32",
        "bits for compute and for weights; 16.32 is float16 AMP",
        choices=("32.32", "16.32", "16.16", "bfloat16"),
    )
    cpu_amp: bool = setting(False, "train in bfloat16 on a CPU that supports it natively")
    compile: bool = setting(False, "compile the model with torch.compile", free=True)
    deterministic: bool = setting(False, "use only deterministic GPU kernels", free=True)
    recompute_mode: str = setting(
        "none",
        "activation checkpointing: auto for every block, manual at recompute_checkpoints",
        choices=("none", "auto", "manual"),
        free=True,
    )
    recompute_checkpoints: Tuple[str, ...] = setting(
        (), "modules whose outputs activation checkpointing stores, such as layer3/0", free=True
    )
    engine: str = setting(
        "auto",
        "distributed training backend; auto follows the launcher",
        choices=("auto", "ddp", "horovod"),
        free=True,
    )
    rank_timeout: int = setting(600, "seconds to wait for an unresponsive rank", least=1, free=True)
