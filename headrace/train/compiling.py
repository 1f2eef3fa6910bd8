"""`compile_only`: building each of a run's programs, to fill the cache and to see that they fit."""

from __future__ import annotations

from typing import Any

from headrace.train.evaluation import logits_of
from headrace.train.job import Job


def compile_run(job: Job) -> dict[str, Any]:
    compiled = []
    for schedule in job.schedules:
        phase, stream = schedule.phase, job.stream(schedule, schedule.first_epoch)
        job.device.start_phase(job.program(phase), phase.config, stream, None)
        job.device.finish_phase()
        compiled.append(phase.name)
    if job.data.validation is not None:
        list(logits_of(job.device, job.classifier(), job.config, job.data.validation))
        compiled.append("validation")
    return {"compiled": compiled}
