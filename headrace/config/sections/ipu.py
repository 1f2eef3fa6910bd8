"""Settings that only an IPU reads."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class IpuSpec:
    device_iterations: int = setting(1, "updates per host call", least=1, free=True)
    pipeline_splits: Tuple[str, ...] = setting((), "modules that each start a stage", free=True)
    half_partial: bool = setting(False, "accumulate products in float16", free=True)
    enable_stochastic_rounding: bool = setting(False, "round float16 at random", free=True)
    available_memory_proportion: Tuple[float, ...] = setting(
        (), "temporary memory, for all stages or for each", above=0, most=1, free=True
    )
    offload_optimizer: bool = setting(False, "keep optimizer state off the chip", free=True)
    enable_optimizer_rts: bool = setting(False, "shard it among replicas", free=True)
    exchange_memory_target: Optional[str] = setting(
        None, "what exchanges are tuned for", choices=("cycles", "balanced", "memory"), free=True
    )
    disable_stable_batchnorm: bool = setting(False, "use the faster variance", free=True)
    model_cache_path: Optional[str] = setting(None, "folder for compiled programs", free=True)
    compile_only: bool = setting(False, "compile, with no hardware, and stop", free=True)
