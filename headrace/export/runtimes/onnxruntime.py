"""ONNX Runtime on the CPU, with model.onnx as it is."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from headrace.export.runtimes import ONNX_FILE, BuildContext, Runner


def import_quietly() -> Any:
    """Only the variable stops the first event, and only the call helps after another's import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def build(context: BuildContext) -> None:
    """Tracing has already written model.onnx."""


def load(folder: Path, threads: int) -> Runner:
    return open_session(folder / ONNX_FILE, threads)


def open_session(file: Path, threads: int) -> Runner:
    onnxruntime = import_quietly()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs)))
