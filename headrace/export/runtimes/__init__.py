"""The candidates. Each names a module with two functions, and imports its runtime only in them.

`build(context)` writes the candidate's files. `load(folder, threads)` reads only those files,
and returns a `Runner`.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, List, NamedTuple

from headrace.errors import SettingsError, suggest
from headrace.extras import install_command

if TYPE_CHECKING:
    import numpy as np

Runner = Callable[[List[Any]], List[Any]]
"""From contiguous arrays on the host, to arrays on the host that are the caller's to keep."""

ONNX_FILE, PROGRAM_FILE = "model.onnx", "eager.pt2"
SCRIPT_FILE = "eager.torchscript"
"""In place of PROGRAM_FILE, for a model that takes only a batch of 1."""
ONNX_FILES = (ONNX_FILE, f"{ONNX_FILE}.data")
"""ONNX keeps weights of over 2 GB in a second file."""
NOVELTY = "novelty"
"""The name of a classifier's second output."""
BASELINE, PORTABLE = "eager", "onnxruntime"


class BuildContext(NamedTuple):
    folder: Path
    """It already holds ONNX_FILE and PROGRAM_FILE."""
    calibration: list[np.ndarray]
    """An array of samples for each of the model's inputs."""
    usual_batch: int
    largest_batch: int


class Unavailable(Exception):
    """This machine, or this data, cannot run the candidate. That is no fault of the model's."""


@dataclass(frozen=True)
class Candidate:
    name: str
    module: str
    files: tuple[str, ...]
    package: str = "torch"
    extra: str = "export"
    reduced: bool = False
    """It computes in fewer bits, and so is judged by accuracy and not by its values."""
    slow: bool = False
    native: bool = False
    """Its files hold instructions that another processor may lack."""

    @property
    def is_reentrant(self) -> bool:
        return self.package == "onnxruntime"

    def missing(self) -> str | None:
        if importlib.util.find_spec(self.package):
            return None
        return f"{self.package} is not installed: {install_command(self.extra)}"

    def runtime(self) -> Any:
        return importlib.import_module(self.module, __name__)


CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        Candidate(BASELINE, ".eager", (PROGRAM_FILE, SCRIPT_FILE)),
        Candidate(PORTABLE, ".onnxruntime", ONNX_FILES, "onnxruntime"),
        Candidate(
            "onnxruntime-int8", ".onnxruntime_int8", ("int8.onnx",), "onnxruntime", reduced=True
        ),
        Candidate(
            "openvino", ".openvino", ("openvino.xml", "openvino.bin"), "openvino", "openvino"
        ),
        Candidate("aotinductor", ".aotinductor", ("aotinductor.pt2",), slow=True, native=True),
        Candidate("tvm", ".tvm", ("tvm.so",), "tvm", "tvm", slow=True, native=True),
        Candidate("tensorrt", ".tensorrt", ("float32.engine",), "tensorrt", "tensorrt"),
        Candidate(
            "tensorrt-fp16",
            ".tensorrt_fp16",
            ("float16.engine",),
            "tensorrt",
            "tensorrt",
            reduced=True,
        ),
    )
}


def select(names: str | Sequence[str] | None) -> list[Candidate]:
    """The baseline always comes first, since every speed-up is measured against it."""
    if names is None:
        return [candidate for candidate in CANDIDATES.values() if not candidate.slow]
    words = [names] if isinstance(names, str) else names
    wanted = {name.strip() for word in words for name in str(word).split(",")} - {""}
    for name in sorted(wanted - {"all", *CANDIDATES}):
        raise SettingsError(
            f"There is no candidate '{name}'.{suggest(name, CANDIDATES)} "
            f"Choose from {', '.join(CANDIDATES)}, or all."
        )
    return [c for c in CANDIDATES.values() if c.name in {BASELINE, *wanted} or "all" in wanted]
