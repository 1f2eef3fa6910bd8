"""From a module to a traced program and an ONNX file, both with a dynamic batch.

This happens in the caller's process, the only one sure to know the module's classes.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from headrace.errors import HeadraceError, first_line
from headrace.export.nesting import flatten
from headrace.export.runtimes import ONNX_FILE, PROGRAM_FILE, SCRIPT_FILE
from headrace.export.runtimes.onnxruntime import import_quietly
from headrace.export.verification.original import VARYING_OUTPUTS, NeedsBatchOfOne

TRACED_BATCH = 2
"""Tracing takes a size of 1 for a constant."""
OPSET = 18


class _Flat(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(flatten(self.model(*inputs))[0].values())


def trace(
    model: nn.Module,
    example: Sequence[np.ndarray],
    folder: Path,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    import_quietly()  # before the ONNX exporter has a chance to import it
    with _quiet():
        program = _export(model, tuple(map(torch.from_numpy, example)))
        _save(torch.export.save, program, folder / PROGRAM_FILE)
        converted = _to_onnx(program, input_names, output_names)
    graph = converted.model.graph
    converted.rename_axes({graph.inputs[0].shape[0].value: "batch"})
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths in them
    _cast_first(graph)
    converted.model.metadata_props.update(metadata or {})
    converted.save(folder / ONNX_FILE)


def trace_batch_of_one(
    model: nn.Module,
    example: Sequence[np.ndarray],
    folder: Path,
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> None:
    """Through TorchScript, because torch.export cannot follow torchvision's detectors."""
    import_quietly()
    flat, inputs = _Flat(model).eval(), tuple(map(torch.from_numpy, example))
    axes = {name: {0: f"{name}_rows"} for name in output_names}
    names: dict[str, Any] = {"input_names": input_names, "output_names": output_names}
    try:
        with _quiet(), torch.no_grad():
            traced = torch.jit.trace(flat, inputs, check_trace=False, strict=False)
            _save(torch.jit.save, traced, folder / SCRIPT_FILE)
            file = str(folder / ONNX_FILE)
            torch.onnx.export(
                flat, inputs, file, opset_version=OPSET, dynamo=False, dynamic_axes=axes, **names
            )
    except Exception as error:
        place = _source_location(traceback.extract_tb(error.__traceback__))
        raise HeadraceError(
            f"The model cannot be traced{place}: {first_line(error)}. Rewrite that with "
            "operators that ONNX has."
        ) from error


def _save(save: Callable[[Any, Any], None], program: Any, file: Path) -> None:
    """Through memory, because torch's archive writer aborts the process when a write fails."""
    archive = io.BytesIO()
    save(program, archive)
    file.write_bytes(archive.getbuffer())


def _cast_first(graph: Any) -> None:
    """TensorRT takes a uint8 input only into a Cast, so a Shape reads the Cast's result instead."""
    for value in graph.inputs:
        users = [use.node for use in value.uses()] if value.dtype.name == "UINT8" else []
        cast = next((node for node in users if node.op_type == "Cast"), None)
        for node in users:
            if cast and node.op_type == "Shape":
                node.replace_input_with(0, cast.outputs[0])
    graph.sort()


def _export(model: nn.Module, example: tuple[torch.Tensor, ...]) -> Any:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if isinstance(model, torch.jit.ScriptModule):
        raise HeadraceError("A TorchScript module cannot be traced again. Give the original.")
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    export = functools.partial(
        torch.export.export, _Flat(model), example, dynamic_shapes=shapes, strict=False
    )
    try:
        program = export()
    except Exception as error:
        if "specialized it to be a constant" in str(error):
            raise NeedsBatchOfOne(
                f"The model cannot be traced, because it freezes the batch size"
                f"{_source_location(_freezing_frames(export))}. Use x.shape[0] as it is, with no "
                "len(), int() or loop over the batch; or give batch_sizes=[1]."
            ) from error
        frames = [f for e in _causes(error) for f in traceback.extract_tb(e.__traceback__)]
        raise NeedsBatchOfOne(
            f"The model cannot be traced{_source_location(frames)}: {first_line(error)}. Rewrite "
            "that with tensor operations alone, such as torch.where in place of an `if` on values."
        ) from error
    outputs = list(program.graph.nodes)[-1].all_input_nodes
    if any(free_unbacked_symbols(node.meta.get("val")) for node in outputs):
        raise NeedsBatchOfOne(VARYING_OUTPUTS)
    return program


def _freezing_frames(export: Callable[[], Any]) -> list[traceback.FrameSummary]:
    """torch complains only once the trace is over, so watch a second one for the moment itself."""
    stacks = []

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        is_solved = event == "call" and frame.f_code.co_name == "_set_replacement"
        if is_solved and frame.f_locals.get("tgt") == TRACED_BATCH:
            stacks.append(traceback.extract_stack(frame))

    depth, before = len(traceback.extract_stack()), sys.getprofile()
    sys.setprofile(watch)
    try:
        with contextlib.suppress(Exception):
            export()
    finally:
        sys.setprofile(before)
    return stacks[0][depth:] if stacks else []


def _to_onnx(program: Any, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
    try:
        return torch.onnx.export(
            program,
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except Exception as error:
        causes = _causes(error)
        operator = re.search(r"target=torch\.ops\.([\w.]+)", " ".join(map(str, causes)))
        what = f"The operator {operator[1]}" if operator else "The model"
        raise HeadraceError(
            f"{what} cannot be converted to ONNX: {first_line(causes[-1])}. "
            "Replace it with operators that ONNX has."
        ) from error


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else [])]


def _source_location(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    others = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", contextlib.__file__
    own = [frame for frame in frames if not frame.filename.startswith(others)]
    if not own:
        return ""
    code = f" (`{own[-1].line}`)" if own[-1].line else ""
    return f" at {own[-1].filename}, line {own[-1].lineno}{code}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print whole graphs when they fail, and notes for their authors when not."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
