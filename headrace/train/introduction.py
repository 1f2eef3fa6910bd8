"""What a run says of itself before it starts."""

from __future__ import annotations

import logging

from headrace.datasets.decode import native
from headrace.datasets.factory import make_stream
from headrace.train.job import Job

log = logging.getLogger(__name__)


def introduce(job: Job, resumed_step: int | None) -> None:
    config, data, first = job.stored_config, job.data, job.schedules[0]
    size = sum(parameter.numel() for parameter in job.model.parameters())
    held = {"validation": data.validation, "the test": data.test}
    counts = "".join(f"; {len(s):,} for {name}" for name, s in held.items() if s is not None)
    stream = job.stream(first, first.first_epoch + first.epochs)
    plan = (stream if first.steps else make_stream(job.config, data.train, train=False)).plan
    lengths = [
        f"{each.steps:,} updates of {each.phase.config.global_batch_size:,} images"
        for each in job.schedules
        if each.steps
    ]
    resuming = "" if resumed_step is None else f", resuming at step {resumed_step:,}"
    rows = {
        "Data": f"{data.train}{counts}",
        "Input": " ".join(f"{plan.transform}".split()) + f" ({native.describe()})",
        "Model": f"{config.model}, {size:,} parameters",
        **(
            {"Teacher": f"{job.parts.teacher.config.model}, {config.teacher}"}
            if job.parts.teacher
            else {}
        ),
        "Device": f"{job.device.name}, {job.device.cluster.name}",
        "Length": ", then ".join(["a linear probe"] * config.linear_probe + lengths),
        "Folder": f"{config.run_dir}{resuming}",
    }
    log.info("\n".join(f"{title:<8}{text}" for title, text in rows.items()))
