"""Apache TVM, compiled for this processor."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

from headrace.export.runtimes import ONNX_FILE, BuildContext, Runner
from headrace.export.runtimes.tvm_schedules import scheduled

FILE = "tvm.so"


def build(context: BuildContext) -> None:
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = scheduled(from_onnx(onnx.load(context.folder / ONNX_FILE)))
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    tvm.compile(module, target=target).export_library(str(context.folder / FILE))


def load(folder: Path, threads: int) -> Runner:
    import tvm
    from tvm import relax

    # The dynamic linker remembers a path, and would hand back an earlier export's library.
    with tempfile.TemporaryDirectory() as scratch:
        library = tvm.runtime.load_module(shutil.copy(str(folder / FILE), scratch))
    machine = relax.VirtualMachine(library, tvm.cpu())

    def run(inputs: list[Any]) -> list[Any]:
        result = machine["main"](*map(tvm.runtime.tensor, inputs))
        return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]

    return run
