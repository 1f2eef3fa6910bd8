"""One candidate's own process: build it, load it from its files, run it and time it.

Started as `python -m headrace.export.worker JOB RESULT`, so the user's script never runs twice.
"""

from __future__ import annotations

import functools
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import numpy as np

from headrace.export.inputs.samples import Samples
from headrace.export.isolation import Job, Result
from headrace.export.latency import measure
from headrace.export.runtimes import BuildContext, Unavailable


def work(job: Job) -> Result:
    calibration, inputs = (
        [np.load(file, mmap_mode="r") for file in files]
        for files in (job.calibration_files, job.verification_files)
    )
    samples, runtime = Samples(inputs, None), job.candidate.runtime()
    largest = max(len(rows) for rows in job.batches)
    runtime.build(BuildContext(job.folder, calibration, (*job.timed_sizes, 1)[0], largest))
    run = runtime.load(job.folder, job.threads)
    answers = [[np.asarray(each) for each in run(samples.rows(r).inputs)] for r in job.batches]
    latencies = [
        measure(functools.partial(run, samples.batch(size)), job.measure_time)
        for size in job.timed_sizes
    ]
    return Result("ran", None, answers, latencies)


def _end_with_parent() -> None:
    """The parent holds our standard input open for as long as it lives."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _summary(error: BaseException) -> str:
    """Compilers often put the cause a few lines down."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")


def main(job_file: str, result_file: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = work(pickle.loads(Path(job_file).read_bytes()))
    except Unavailable as error:
        result = Result("unavailable", str(error))
    except Exception as error:
        result = Result("failed", _summary(error))
    Path(result_file).write_bytes(pickle.dumps(result))
    os._exit(0)  # a runtime's threads and destructors get no chance to hang or crash


if __name__ == "__main__":
    main(*sys.argv[1:])
