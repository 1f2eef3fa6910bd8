"""Settings that only an IPU reads."""

from dataclasses import dataclass
from typing import Optional, Tuple

from headrace.config.sections.setting import setting


@dataclass(frozen=True)
class IpuSpec:
    device_iterations: int = setting(1, "optimizer steps per call to the IPU", least=1, free=True)
    pipeline_splits: Tuple[str, ...] = setting((), "modules that start pipeline stages", free=True)
    half_partial: bool = setting(False, "accumulate matmuls and convs in float16", free=True)
    enable_stochastic_rounding: bool = setting(False, "round float16 stochastically", free=True)
    available_memory_proportion: Tuple[float, ...] = setting(
        (), "temporary memory: one share, or one per pipeline stage", above=0, most=1, free=True
    )
    offload_optimizer: bool = setting(False, "keep optimizer state off the chip", free=True)
    enable_optimizer_rts: bool = setting(False, "shard optimizer state over replicas", free=True)
    exchange_memory_target: Optional[str] = setting(
        None,
        "what to tune exchanges between tiles for",
        choices=("cycles", "balanced", "memory"),
        free=True,
    )
    disable_stable_batchnorm: bool = setting(
        False, "use a faster, less stable variance in batch norm", free=True
    )
    model_cache_path: Optional[str] = setting(None, "cache of compiled IPU programs", free=True)
    compile_only: bool = setting(False, "compile for the IPU, offline, and exit", free=True)

    @property
    def stages(self) -> int:
        return len(self.pipeline_splits) + 1
