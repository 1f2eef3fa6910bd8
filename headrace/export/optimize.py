"""`headrace.optimize_model`: an export of any module, from Python."""

from __future__ import annotations

import contextlib
import copy
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from headrace.errors import HeadraceError
from headrace.export.inputs.input_data import read_input_data
from headrace.export.optimized import OptimizedModel
from headrace.export.options import Options, PerOutput, require_extra
from headrace.export.scratch import scratch_folder
from headrace.export.trials import run_trials
from headrace.export.verification.original import NeedsBatchOfOne

log = logging.getLogger(__name__)


def optimize_model(
    model: nn.Module,
    input_data: Iterable[Any],
    metric_drop: PerOutput = 0.05,
    *,
    tolerance: PerOutput = Options.tolerance,
    candidates: str | Sequence[str] | None = None,
    batch_sizes: Sequence[int] = Options.batch_sizes,
    samples: int = Options.samples,
    time_limit: float = Options.time_limit,
    measure_time: float = Options.measure_time,
    threads: int | None = None,
) -> OptimizedModel:
    """The fastest runtime here that reproduces `model` in evaluation mode, which is left as it is.

    `input_data` is a DataLoader or a list, of tensors or of (input, label) pairs. A part of it
    calibrates int8, and the rest verifies. `metric_drop` and `tolerance` are one number, or one
    for each output. With `batch_sizes=[1]`, a model may take only that batch, and its outputs may
    vary in length. docs/export.md describes the rest.
    """
    options = Options(
        metric_drop, tolerance, candidates, batch_sizes, samples, time_limit, measure_time, threads
    )
    if not isinstance(model, nn.Module):
        raise HeadraceError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    require_extra()
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_folder())
        with _evaluating_on_cpu(model) as original:
            may_be_fixed = set(batch_sizes) == {1}
            data = read_input_data(original, input_data, samples, may_be_fixed)
            try:
                run_trials(original, data, options, folder)
            except NeedsBatchOfOne:
                if not may_be_fixed:
                    raise
                run_trials(original, data, options, folder, batch_of_one=True)
        optimized = OptimizedModel(folder, threads)
        weakref.finalize(optimized, cleanup.pop_all().close)  # `save` copies from the folder
    return optimized


@contextlib.contextmanager
def _evaluating_on_cpu(model: nn.Module) -> Iterator[nn.Module]:
    if any(tensor.device.type != "cpu" for tensor in (*model.parameters(), *model.buffers())):
        log.warning("Speed-ups are over PyTorch on the CPU, and only TensorRT uses the GPU.")
        model = copy.deepcopy(model).cpu()
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield model
    finally:
        for module, training in modes:
            module.training = training
