"""Several models on the same images: a teacher and its student."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.sources.base import Source, with_pixels
from headrace.evaluation.inference import device_for, evaluate
from headrace.evaluation.trained import Trained
from headrace.export.latency import measure
from headrace.export.optimized import OptimizedModel
from headrace.reports import pages
from headrace.reports.run.results import Results

TIMING_SECONDS = 1.0


def models(results: Results) -> str:
    if not results.models:
        return ""
    splits, task = results.splits, results.trained.task
    rows: list[Sequence[str]] = [
        ("Model", *(each.config.model for each in results.models.values()))
    ]
    for split in splits:
        summaries = [
            split.summary if each is results.trained else _score(each, split.source)
            for each in results.models.values()
        ]
        rows += [
            (
                f"{split.name.capitalize()} {task.title}",
                *(task.format(s[task.metric]) for s in summaries),
            ),
            ("95% confidence interval", *map(task.interval, summaries)),
        ]
    seconds = [_latency(each) for each in results.models.values()]
    rows += [
        ("Size", *(f"{_bytes(each) / 1e6:,.1f} MB" for each in results.models.values())),
        ("Latency", *(f"{1000 * each:,.1f} ms" for each in seconds)),
        ("Speed", *(f"{seconds[0] / each:,.1f}×" for each in seconds)),
    ]
    titles = list(results.models)
    return pages.section(
        " and ".join(titles).capitalize(),
        pages.table(("", *titles), rows),
        pages.paragraph(
            "Latency is the median for one image on this machine's CPU, with torch's threads at "
            f"{torch.get_num_threads()}. A checkpoint is timed in eager mode, and ",
            pages.code("headrace export"),
            " may speed it up.",
        ),
    )


def _score(trained: Trained, source: Source) -> dict[str, Any]:
    view = with_pixels(source, trained.config.spec(PixelSpec))
    view = trained.task.align(view)
    with device_for(trained, alone=True, python=True) as device:
        return evaluate(device, trained, view).summary()


def _latency(trained: Trained) -> float:
    size = trained.preprocessing.size
    image = torch.full((1, 3, *size), 128, dtype=torch.uint8)
    classifier = trained.classifier.cpu().eval()
    with torch.no_grad():
        return measure(lambda: classifier(image), TIMING_SECONDS).seconds


def _bytes(trained: Trained) -> int:
    module = trained.classifier
    if isinstance(module, OptimizedModel):
        rows = module.report["candidates"]
        return next((row["bytes"] or 0 for row in rows if row["name"] == module.runtime), 0)
    return sum(each.numel() * each.element_size() for each in module.state_dict().values())
