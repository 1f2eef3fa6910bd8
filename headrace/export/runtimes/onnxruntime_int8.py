"""ONNX Runtime with 8-bit weights and activations, whose ranges come from calibration samples or,
in a transformer, from each input."""

from __future__ import annotations

import platform
import tempfile
from pathlib import Path
from typing import Any

from headrace.export.machine import processor_features
from headrace.export.runtimes import NOVELTY, ONNX_FILE, BuildContext, Runner, Unavailable
from headrace.export.runtimes.onnxruntime import import_quietly, open_session

FILE = "int8.onnx"


class _Reader:
    """One sample at a time, because calibration holds every activation of a batch at once."""

    def __init__(self, names: list[str], arrays: list[Any]) -> None:
        self._feeds = (
            {name: array[i : i + 1].copy() for name, array in zip(names, arrays)}
            for i in range(len(arrays[0]))
        )

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def build(context: BuildContext) -> None:
    if not len(context.calibration[0]):
        raise Unavailable("there is no sample to spare for calibration: give more data")
    import_quietly()
    import onnx
    from onnxruntime import quantization

    # Without VNNI, x86 sums pairs of products in 16 bits, which signed 8-bit weights can overflow.
    # Weights of seven bits avoid that. So do unsigned ones, which are slower but round less.
    saturates = platform.machine() == "x86_64" and "vnni" not in processor_features()
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused.onnx")
        quantization.quant_pre_process(context.folder / ONNX_FILE, fused, skip_symbolic_shape=True)
        graph = onnx.load(fused).graph
        names, exact = [each.name for each in graph.input], _only_for_novelty(graph)
        kinds = [node.op_type for node in graph.node if node.name not in exact]
        options = {"per_channel": True, "nodes_to_exclude": exact}
        if kinds.count("MatMul") > kinds.count("Conv"):
            # A transformer's activations have outliers that no range fixed in advance can hold.
            kind = quantization.QuantType.QUInt8 if saturates else quantization.QuantType.QInt8
            quantization.quantize_dynamic(
                fused, context.folder / FILE, ["MatMul"], weight_type=kind, **options
            )
            return
        quantization.quantize_static(
            fused,
            context.folder / FILE,
            _Reader(names, context.calibration),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            reduce_range=saturates,
            **options,
        )


def _only_for_novelty(graph: Any) -> list[str]:
    """These nodes stay in float32: they cost little, and 8 bits would blur close distances."""
    needed, others = {each.name for each in graph.output if each.name != NOVELTY}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
        else:
            others.append(node.name)
    return others if graph.output[-1].name == NOVELTY else []


def load(folder: Path, threads: int) -> Runner:
    return open_session(folder / FILE, threads)
