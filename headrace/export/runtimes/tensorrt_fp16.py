"""TensorRT in float16. Release 11 has no flag for that, so the graph itself is converted."""

from __future__ import annotations

import tempfile
from pathlib import Path

from headrace.export.runtimes import ONNX_FILE, BuildContext, Runner
from headrace.export.runtimes.onnxruntime import import_quietly
from headrace.export.runtimes.tensorrt import Engine, build_engine, import_with_gpu

FILE = "float16.engine"


def build(context: BuildContext) -> None:
    import_with_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        halved = Path(scratch, "float16.onnx")
        halve(context.folder / ONNX_FILE, halved)
        build_engine(halved, context.folder / FILE, context)


def load(folder: Path, threads: int) -> Runner:
    return Engine(folder / FILE)


def halve(source: Path, target: Path) -> None:
    """The inputs and outputs keep their types."""
    import_quietly()
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.topological_sort()  # the conversion appends its casts, wherever they are needed
    onnx.save(model.model, target)
