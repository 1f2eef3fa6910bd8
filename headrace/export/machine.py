"""The processor, on which timings and compiled code depend."""

from __future__ import annotations

import platform
import re
from pathlib import Path

from headrace.config.launch import cores_per_process


def default_threads() -> int:
    """Left to count the cores themselves, runtimes overlook a container's quota."""
    import torch

    return min(torch.get_num_threads(), cores_per_process())


def processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def processor_features() -> str:
    """The names of its instruction sets, with spaces between them."""
    return f"{platform.machine()} {_cpu_info('flags|Features')}".strip()


def _cpu_info(key: str) -> str:
    try:
        found = re.search(rf"(?m)^(?:{key})\s*: (.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        return ""
    return found[1] if found else ""
