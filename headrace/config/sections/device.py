"""Where and how a run computes."""

from dataclasses import dataclass
from typing import Any, Tuple, Union

from headrace.config.sections.setting import FALSE, TRUE, setting
from headrace.errors import SettingsError

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _parse_compile(given: Any) -> Union[bool, str]:
    word = str(given).strip().lower().replace("_", "-")
    if word not in (*TRUE, *FALSE, *COMPILE_MODES):
        raise SettingsError(
            f"compile must be true, false or a mode ({', '.join(COMPILE_MODES)}), not '{given}'."
        )
    return word if word in COMPILE_MODES else word in TRUE


@dataclass(frozen=True)
class DeviceSpec:
    device: str = setting(
        "auto",
        "device to run on; auto prefers an IPU, then an NVIDIA GPU",
        choices=("auto", "cpu", "cuda", "ipu", "mps"),
        free=True,
    )
    precision: str = setting(
        "32.32",
        "bits for compute and for weights; 16.32 is float16 AMP",
        choices=("32.32", "16.32", "16.16", "bfloat16"),
    )
    cpu_amp: bool = setting(False, "train in bfloat16 on a CPU that supports it natively")
    compile: Union[bool, str] = setting(
        False,
        "compile the model with torch.compile; reduce-overhead and max-autotune add CUDA graphs",
        parse=_parse_compile,
        free=True,
    )
    sync_batchnorm: bool = setting(False, "take batch norm's statistics over all the processes")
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
