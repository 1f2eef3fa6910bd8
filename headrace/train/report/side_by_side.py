"""Several models on the same images: a teacher and its student."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from headrace import pages
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.sources.base import Source, with_pixels
from headrace.export.latency import measure
from headrace.export.optimized import OptimizedModel
from headrace.models.checkpoint import Trained
from headrace.train import scores as wording
from headrace.train.evaluation import evaluate, under_classes
from headrace.train.inference import device_for
from headrace.train.report.evidence import Evidence

TIMING_SECONDS = 1.0


def models(evidence: Evidence) -> str:
    if not evidence.models:
        return ""
    splits = evidence.splits
    metric = "mAP" if evidence.trained.multi_label else "top-1"
    rows: list[Sequence[str]] = [
        ("Model", *(each.config.model for each in evidence.models.values()))
    ]
    for split in splits:
        summaries = [
            split.summary if each is evidence.trained else _score(each, split.source)
            for each in evidence.models.values()
        ]
        rows += [
            (
                f"{split.name.capitalize()} {metric}",
                *(f"{wording.headline(s):.1%}" for s in summaries),
            ),
            ("95% confidence interval", *map(wording.describe_interval, summaries)),
        ]
    seconds = [_latency(each) for each in evidence.models.values()]
    rows += [
        ("Size", *(f"{_bytes(each) / 1e6:,.1f} MB" for each in evidence.models.values())),
        ("Latency", *(f"{1000 * each:,.1f} ms" for each in seconds)),
        ("Speed", *(f"{seconds[0] / each:,.1f}×" for each in seconds)),
    ]
    titles = list(evidence.models)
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


def _score(trained: Trained, source: Source) -> dict[str, object]:
    view = with_pixels(source, trained.config.spec(PixelSpec))
    view = under_classes(view, trained.classes, trained.multi_label)
    with device_for(trained, alone=True, ipu=False) as device:
        return evaluate(device, trained.classifier, trained.config, view).summary()


def _latency(trained: Trained) -> float:
    size = trained.config.spec(PreprocessingSpec).size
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
