"""An export as a module that can be called, saved and loaded."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from pathlib import Path
from typing import Any, ContextManager, NoReturn

import torch
from torch import nn

from headrace.errors import HeadraceError, first_line
from headrace.export import folder as folders
from headrace.export.machine import default_threads, processor_features
from headrace.export.nesting import nest
from headrace.export.runtimes import CANDIDATES, ONNX_FILE, PORTABLE, Runner, Unavailable
from headrace.export.verification.original import as_array
from headrace.files import user_path

log = logging.getLogger(__name__)


class OptimizedModel(nn.Module):
    """Takes and returns what the original did, at any batch size. It gives no gradients."""

    runtime: str
    """The candidate in use: the chosen one, or ONNX Runtime where that cannot run."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        super().__init__()
        self._folder = folders.intact_copy(folder)
        self.manifest = folders.read_manifest(self._folder)
        # OpenVINO, TVM and TensorRT each reuse one set of buffers.
        self._lock: ContextManager[Any] = threading.Lock()
        self.runtime, self._run = self._open(threads or default_threads())
        self.eval()

    @property
    def report(self) -> dict[str, Any]:
        folders.require_intact(self._folder, self.manifest, [folders.REPORT])
        return json.loads((self._folder / folders.REPORT).read_bytes())

    def forward(self, *inputs: torch.Tensor) -> Any:
        return nest(iter(self.every_output(*inputs)), self.manifest["outputs"])

    def every_output(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """A classifier's export also gives the novelty, which the original did not."""
        self._check(inputs)
        arrays = [as_array(tensor, "The input") for tensor in inputs]
        with self._lock:
            outputs = self._run(arrays)
        return [torch.as_tensor(output).to(inputs[0].device) for output in outputs]

    def allow_two_callers(self) -> bool:
        """If the runtime can take them. Each computes too, so it gives up one of its threads."""
        if not CANDIDATES[self.runtime].is_reentrant:
            return False
        self._run = self._load(self.runtime, max(default_threads() - 1, 1))
        self._lock = contextlib.nullcontext()
        return True

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `headrace.load_optimized` reads."""
        folders.install(self._folder, self.manifest, user_path(folder))

    def extra_repr(self) -> str:
        return self.runtime

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise HeadraceError(
            "An optimized model cannot be pickled or copied. Use its save(folder), and "
            "headrace.load_optimized(folder)."
        )

    def _check(self, inputs: tuple[Any, ...]) -> None:
        is_batch = inputs and isinstance(inputs[0], torch.Tensor) and inputs[0].ndim
        batch = len(inputs[0]) if is_batch else 0
        if batch != self.manifest.get("batch_size", batch):
            raise HeadraceError(
                f"This model was exported for a batch of 1, and was given {batch}. Call it for "
                "each image."
            )
        wanted = [(each["dtype"], (batch, *each["shape"])) for each in self.manifest["inputs"]]
        found = [
            (str(each.dtype).rpartition(".")[2], tuple(each.shape))
            if isinstance(each, torch.Tensor)
            else (f"a {type(each).__name__}", "")
            for each in inputs
        ]
        if not batch or found != wanted:
            takes = (f"{kind} ({', '.join(map(str, ['N', *s[1:]]))})" for kind, s in wanted)
            given = " and ".join(f"{kind} {shape}".strip() for kind, shape in found) or "nothing"
            raise HeadraceError(
                f"The model takes tensors of {' and '.join(takes)}, and was given {given}. "
                "Only N may vary, from 1 up: for another shape or type, export again."
            )

    def _open(self, threads: int) -> tuple[str, Runner]:
        chosen = self.manifest["chosen"]
        try:
            return chosen, self._load(chosen, threads)
        except Unavailable as error:
            reason = str(error)
        if chosen != PORTABLE and ONNX_FILE in self.manifest["files"]:
            try:
                run = self._load(PORTABLE, threads)
            except Unavailable as error:
                reason = str(error)
            else:
                log.warning(f"Running {ONNX_FILE}, because {chosen} cannot run here: {reason}.")
                return PORTABLE, run
        raise HeadraceError(f"{self._folder} cannot run here, because {reason}.")

    def _load(self, name: str, threads: int) -> Runner:
        candidate = CANDIDATES.get(name)
        if candidate is None:
            raise Unavailable(f"this Headrace does not know {name}: upgrade it")
        missing = candidate.missing()
        if missing:
            raise Unavailable(missing)
        needed = set(self.manifest["processor_features"].split())
        if candidate.native and not needed <= set(processor_features().split()):
            raise Unavailable("it was compiled for another processor: export again here")
        folders.require_intact(self._folder, self.manifest, candidate.files)
        try:
            return candidate.runtime().load(self._folder, threads)
        except Exception as error:
            raise Unavailable(f"{name} fails to load ({first_line(error)}): export again") from None


def load_optimized(folder: str | os.PathLike[str], threads: int | None = None) -> OptimizedModel:
    """Open what `save` or `headrace export` wrote. It may hold code, so it must be trusted."""
    return OptimizedModel(user_path(folder).absolute(), threads)
