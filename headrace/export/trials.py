"""The whole contest: trace the model, try each candidate, and choose the fastest that is right."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from headrace.errors import HeadraceError
from headrace.evaluation.calibration import Calibration
from headrace.export import folder as folders
from headrace.export import report
from headrace.export.inputs.samples import Data, Samples, probes, sweep
from headrace.export.isolation import Job, Result, run_isolated
from headrace.export.machine import default_threads
from headrace.export.options import Options, for_each_output
from headrace.export.runtimes import CANDIDATES, NOVELTY, PORTABLE, select
from headrace.export.scratch import scratch_folder
from headrace.export.tracing import TRACED_BATCH, trace, trace_batch_of_one
from headrace.export.verification.detections import DetectionJudge, row_groups, stated_limits
from headrace.export.verification.judge import Judge
from headrace.export.verification.original import run_original
from headrace.export.verification.statuses import StatusJudge
from headrace.tasks.base import Task

log = logging.getLogger(__name__)


class ClassifierFacts(NamedTuple):
    """What a trained model of images has, and any other module lacks."""

    task: Task
    calibration: Calibration
    manifest: dict[str, Any]
    """What `predict` and `validate` need to know."""
    metadata: dict[str, str]
    """What a reader of the ONNX file alone needs to know."""


def run_trials(
    model: nn.Module,
    data: Data,
    options: Options,
    folder: Path,
    classifier: ClassifierFacts | None = None,
    batch_of_one: bool = False,
) -> dict[str, Any]:
    """Turn the empty `folder` into an export, and return its report."""
    task, calibration, facts, metadata = classifier or (None, Calibration(), {}, {})
    samples, sizes = data.verification, list(dict.fromkeys(options.batch_sizes))
    swept, probed = sweep(samples.size), probes(samples.size, sizes)
    if batch_of_one:
        swept, probed = list(np.arange(samples.size)[:, None]), []
    expected, names, layout = run_original(model, samples, swept + probed)
    input_names = [f"input_{index}" for index in range(len(samples.inputs))]
    output_names = [f"output_{index}" for index in range(len(names))]
    if task:
        input_names, output_names = ["images"], [task.output_name, NOVELTY][: len(names)]
        names, layout = [task.output_name], "tensor"  # as a module, it gives only the first
    tolerances = for_each_output("tolerance", options.tolerance, names)
    drops = for_each_output("metric_drop", options.metric_drop, names)
    judge: Judge | DetectionJudge | StatusJudge
    if batch_of_one and row_groups(expected, names):
        judge = DetectionJudge(expected, names, tolerances, drops, *stated_limits(model))
    else:
        judged = [batch[: len(names)] for batch in expected]
        judge = Judge(judged, swept, probed, samples.labels, names, tolerances, drops, task)
        if task and (calibration.levels or NOVELTY in output_names):
            limits = tolerances[0], drops[0]
            judge = StatusJudge(judge, expected, samples, task, calibration, limits)
    log.info("Tracing the model.")
    if batch_of_one:  # a trace follows only the path that its example takes
        richest = max(range(samples.size), key=lambda row: sum(each.size for each in expected[row]))
        trace_batch_of_one(
            model, samples.rows(swept[richest]).inputs, folder, input_names, output_names
        )
    else:
        trace(model, samples.batch(TRACED_BATCH), folder, input_names, output_names, metadata)

    threads, wanted = options.threads or default_threads(), select(options.candidates)
    with scratch_folder() as scratch:
        stored = [_store(part, scratch / name) for name, part in data._asdict().items()]
        job = Job(
            wanted[0],
            folder,
            stored[0],
            stored[1],
            swept + probed,
            sizes,
            options.measure_time,
            threads,
        )
        rows = [_try(job._replace(candidate=each), judge, options.time_limit) for each in wanted]
        portable = next((row for row in rows if row["name"] == PORTABLE), None)
        if portable is None:  # model.onnx is handed out whichever candidates were asked for
            untimed = job._replace(candidate=CANDIDATES[PORTABLE], timed_sizes=())
            portable = _try(untimed, judge, options.time_limit)
    chosen = _choose(rows)
    if options.candidates is None:
        unasked = Result("skipped", "it is slow, and runs only when named among the candidates")
        rows += [report.row(each.name, unasked) for each in CANDIDATES.values() if each.slow]
    report.add_speedups(rows)
    result = {
        "chosen": chosen,
        "candidates": rows,
        "model_onnx": {key: portable[key] for key in ("verified", "status", "reason")},
        "original_top1": judge.top1,
        "metric": task.export_metric if task else "top1",
        "calibration_samples": data.calibration.size,
        "verification_samples": samples.size,
        "verified_batch_sizes": sorted({len(batch) for batch in swept + probed}),
        "tolerance": dict(zip(names, map(float, tolerances))),
        "metric_drop": dict(zip(names, map(float, drops))),
        "machine": report.machine(threads),
    }
    report.warn_of_weak_evidence(result)
    inputs = [{"shape": array.shape[1:], "dtype": array.dtype.name} for array in samples.inputs]
    folders.finish(folder, result, inputs, layout, {"batch_size": 1} if batch_of_one else facts)
    return result


def _store(samples: Samples, stem: Path) -> list[Path]:
    files = [stem.with_suffix(f".{index}.npy") for index in range(len(samples.inputs))]
    for file, array in zip(files, samples.inputs):
        with open(file, "wb") as out:
            # Given the file itself, NumPy writes from C and loses the cause of a failure.
            np.save(SimpleNamespace(write=out.write), array)
    return files


def _try(
    job: Job, judge: Judge | DetectionJudge | StatusJudge, time_limit: float
) -> dict[str, Any]:
    candidate, missing = job.candidate, job.candidate.missing()
    if missing:
        return report.row(candidate.name, Result("unavailable", missing))
    log.info(f"Trying {candidate.name}.")
    result = run_isolated(job, time_limit)
    if result.answers is None:
        return report.row(candidate.name, result)
    verdict = judge.verdict(result.answers, candidate.reduced)
    files = folders.present(job.folder, candidate.files)
    size = sum((job.folder / name).stat().st_size for name in files)
    return report.row(candidate.name, result, verdict, job.timed_sizes, size)


def _choose(rows: Sequence[dict[str, Any]]) -> str:
    verified = [row for row in rows if row["verified"]]
    if not verified:
        reasons = "; ".join(f"{row['name']}: {row['reason']}" for row in rows)
        raise HeadraceError(
            f"No candidate reproduced the model ({reasons}). Raise the time limit if it was "
            "passed; otherwise check that the model gives the same answer every time."
        )
    return min(verified, key=lambda row: row["timings"][0]["latency_ms"])["name"]
