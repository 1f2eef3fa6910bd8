"""PyTorch's ahead-of-time compiler. Building needs a C++ compiler."""

from __future__ import annotations

from pathlib import Path

import torch

from headrace.export.runtimes import PROGRAM_FILE, BuildContext, Runner
from headrace.export.runtimes.eager import on_arrays

FILE = "aotinductor.pt2"


def build(context: BuildContext) -> None:
    from torch._inductor import aoti_compile_and_package

    program = torch.export.load(context.folder / PROGRAM_FILE)
    with torch.no_grad():
        aoti_compile_and_package(program, package_path=str(context.folder / FILE))


def load(folder: Path, threads: int) -> Runner:
    from torch._inductor import aoti_load_package

    return on_arrays(aoti_load_package(str(folder / FILE)))
