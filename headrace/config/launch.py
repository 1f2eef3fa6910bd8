"""What the launcher's environment says about this process, and what its cores are."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import SettingsError

# Rank, size, local rank and local size. The innermost launcher comes first: torchrun and mpirun
# are often started by Slurm, and horovodrun may start mpirun.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    # Only srun sets the step's variables. A batch script's own process counts as a single one,
    # unless it has named a MASTER_ADDR.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch:
    if "MPI_LOCALNRANKS" in environment:
        # MPICH's mpirun has srun start one proxy on each node, and Slurm's variables describe that.
        # PMI_RANK alone would not tell, since `srun --mpi=pmi2` sets it too.
        environment = {k: v for k, v in environment.items() if not k.startswith("SLURM_")}
    if "SLURM_NTASKS" in environment and "MASTER_ADDR" in environment:
        environment = {"SLURM_STEP_NUM_TASKS": environment["SLURM_NTASKS"], **environment}
    for launcher, names in LAUNCHERS.items():
        if names[0] in environment and names[1] in environment:
            # Slurm writes a count per node as "4(x2),3"; the first is near enough.
            found = [re.match(r"\d+", environment.get(name, "")) for name in names]
            rank, size, local_rank, local_size = (int(m[0]) if m else None for m in found)
            if rank is None or size is None or rank >= size:
                raise SettingsError(
                    f"{names[0]}={environment[names[0]]} and {names[1]}={environment[names[1]]} "
                    "are not a valid rank and world size. Correct them, or unset them."
                )
            return Launch(launcher, rank, size, local_rank or 0, local_size or 1)
    return Launch()


def cores_per_process(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that affinity and any container quota allow, shared among this machine's ranks."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    launch = detect_launch()
    # Slurm and MPI may have bound each rank to cores of its own. torchrun's ranks share theirs.
    shared = allowed if launch.launcher in ("torchrun", "horovodrun") else machine
    return max(1, min(allowed, math.ceil(min(shared, _quota(cgroup))) // launch.local_size))


def _quota(cgroup: Path) -> float:
    """The tightest CPU limit of this process's control group and its ancestors."""
    own = re.search(r"(?m)^0::/(.*)", _text(Path("/proc/self/cgroup")))
    inner = Path(own[1] if own else "")
    limits = [_text(cgroup / group / "cpu.max") for group in (inner, *inner.parents)]
    limits.append(" ".join(_text(cgroup / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    found = [re.fullmatch(r"(\d+) (\d+)", limit) for limit in limits]
    return min((int(match[1]) / int(match[2]) for match in found if match), default=math.inf)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def has_bfloat16() -> bool:
    """torch's own test also passes where bfloat16 is emulated, and slower than float32."""
    info = Path("/proc/cpuinfo")
    return info.exists() and bool(re.search(r"\b(avx512|amx)_bf16\b", info.read_text()))
