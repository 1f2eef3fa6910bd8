"""PyTorch, one operator at a time. The traced program needs none of the model's own classes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from headrace.export.runtimes import PROGRAM_FILE, SCRIPT_FILE, BuildContext, Runner


def build(context: BuildContext) -> None:
    """Tracing has already written the program."""


def load(folder: Path, threads: int) -> Runner:
    if (folder / SCRIPT_FILE).exists():
        import torchvision  # noqa: F401  (it registers the operators of its detectors)

        return on_arrays(torch.jit.load(folder / SCRIPT_FILE))
    return on_arrays(torch.export.load(folder / PROGRAM_FILE).module())


def on_arrays(module: Any) -> Runner:
    def run(inputs: list[Any]) -> list[Any]:
        with torch.inference_mode():
            return [output.detach().numpy() for output in module(*map(torch.from_numpy, inputs))]

    return run
