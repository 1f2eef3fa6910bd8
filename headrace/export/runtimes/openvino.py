"""OpenVINO on the CPU, held to float32."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from headrace.export.runtimes import ONNX_FILE, BuildContext, Runner

FILE = "openvino.xml"
CONVERTER = "openvino.tools.ovc"


def import_quietly() -> Any:
    """OpenVINO without its converter, which sends a usage event as soon as it is imported.

    The package carries on when that import fails, and its core reads ONNX by itself.
    """
    is_blocked = CONVERTER not in sys.modules
    if is_blocked:
        sys.modules[CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if is_blocked:
            del sys.modules[CONVERTER]
    return openvino


def build(context: BuildContext) -> None:
    openvino = import_quietly()
    model = openvino.Core().read_model(context.folder / ONNX_FILE)
    openvino.save_model(model, context.folder / FILE, compress_to_fp16=False)


def load(folder: Path, threads: int) -> Runner:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # or it picks bfloat16 wherever the processor has that
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    model = import_quietly().Core().compile_model(folder / FILE, "CPU", settings)
    return lambda inputs: list(model(inputs).to_tuple())
