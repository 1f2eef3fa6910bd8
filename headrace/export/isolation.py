"""Running a candidate in a process of its own, which may crash or hang at no cost to the rest."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.export.latency import Latency
from headrace.export.runtimes import Candidate
from headrace.export.scratch import require_space, scratch_folder


class Job(NamedTuple):
    candidate: Candidate
    folder: Path
    calibration_files: Sequence[Path]
    verification_files: Sequence[Path]
    batches: Sequence[np.ndarray]
    """The verification samples' rows in each batch."""
    timed_sizes: Sequence[int]
    measure_time: float
    threads: int


class Result(NamedTuple):
    status: str
    reason: str | None
    answers: list[list[np.ndarray]] | None = None
    latencies: Sequence[Latency] = ()


def run_isolated(job: Job, time_limit: float) -> Result:
    with scratch_folder() as scratch:
        result = _run_worker(job, time_limit, scratch)
        for folder in (scratch, job.folder) if result.status == "failed" else ():
            require_space(folder, str(result.reason))
        return result


def _run_worker(job: Job, time_limit: float, scratch: Path) -> Result:
    job_file, result_file, log_file = (scratch / name for name in ("job", "result", "log"))
    job_file.write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", "headrace.export.worker", str(job_file), str(result_file)]
    with open(log_file, "wb") as log, subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        cwd=scratch,
        env=_environment(job.threads, scratch),
        start_new_session=True,  # a group of its own, so that its compilers end with it
    ) as process:
        try:
            status = process.wait(time_limit)
        except subprocess.TimeoutExpired:
            fix = "raise that, or verify on fewer samples"
            return Result("failed", f"it exceeded the time limit of {time_limit:g} s: {fix}")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    if status == 0 and result_file.exists():
        return pickle.loads(result_file.read_bytes())
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_line = log_file.read_text(errors="replace").strip().splitlines()[-1:]
    return Result("failed", ": ".join([f"it crashed ({cause})", *last_line])[:300])


def _environment(threads: int, scratch: Path) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TMPDIR": str(scratch),  # so that a killed compiler leaves nothing behind
        "ORT_DISABLE_TELEMETRY": "1",
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"), str(threads)),
    }
