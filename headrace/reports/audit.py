"""The page that `check --report` writes: the findings with their pictures."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from PIL import Image

from headrace.datasets.loading.loader import Loader
from headrace.datasets.sources.base import Source, image_at
from headrace.datasets.sources.duplicates.scan import Scan
from headrace.datasets.tools.audit import Finding
from headrace.datasets.tools.checking import STATISTICS, Checked
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.reports import pages

PREVIEWED, VARIANTS = 6, 3
MOST_SETS, MOST_PROBLEMS = 12, 30
TITLES = {
    "leak": "Leaks between splits",
    "duplicate": "Duplicates",
    "conflict": "Conflicting labels",
    "companion": "Masks and other companions",
    "blank": "Blank images",
    "imbalance": "Imbalance",
    "aspect": "Extreme aspect ratios",
}


def render(checked: Checked, path: str, augmentation: Pipeline) -> str:
    first, scan = next(iter(checked.sources.values()), None), checked.scan
    title = os.path.basename(path.rstrip("/")) or path
    problems = list(map(pages.notice, checked.problems[:MOST_PROBLEMS]))
    if first is None or scan is None:
        return pages.page(title, path, *problems)
    facts = {f"{split} images": f"{len(source):,}" for split, source in checked.sources.items()}
    targets = checked.target_statistics()
    facts["targets" if targets else "classes"] = f"{len(first.classes):,}"
    facts.update(
        findings=f"{len(checked.findings)}",
        problems=f"{len(checked.problems):,}",
    )
    return pages.page(
        title,
        f"{first.path}: {first.format}, {first.task}",
        pages.facts(facts),
        *problems,
        *map(pages.paragraph, checked.notes),
        *(_finding(finding, scan) for finding in checked.findings),
        _targets(targets) if targets else _classes(first, checked.label_counts()),
        _preview(scan, augmentation),
    )


def _finding(finding: Finding, scan: Scan) -> str:
    sets = [[_picture(scan, row) for row in rows] for rows in finding.sets[:MOST_SETS]]
    is_single = all(len(each) == 1 for each in sets)
    shown = pages.gallery(each[0] for each in sets) if is_single else pages.picture_sets(sets)
    return pages.section(TITLES[finding.kind], pages.notice(finding.message), shown if sets else "")


def _picture(scan: Scan, row: int) -> Any:
    source, index = scan.sample(row)
    image = image_at(source, index)
    label = pages.bold(source.label_text(source.labels[index]))
    return pages.picture(image, label, f", {scan.split_of(row)}", file=source.name(index))


def _classes(source: Source, counts: dict[str, list[int]]) -> str:
    rows = sorted(zip(source.classes, *counts.values()), key=lambda row: -row[1])
    most = max(rows[0][1], 1)
    cells = [
        [name, *(f"{n:,}" for n in sizes), pages.bar(sizes[0] / most)] for name, *sizes in rows
    ]
    table = pages.table(
        ["Class", *map(str.capitalize, counts), ""], cells, right=range(1, len(counts) + 1)
    )
    return pages.section("Classes, largest first", table)


def _targets(by_split: dict[str, list[dict[str, Any]]]) -> str:
    rows = [
        [each["name"], split, *(f"{each[key]:,.7g}" for key in STATISTICS)]
        for split, targets in by_split.items()
        for each in targets
    ]
    headings = ["Target", "Split", *map(str.capitalize, STATISTICS)]
    return pages.section("Targets", pages.table(headings, rows, right=range(2, len(headings))))


def _preview(scan: Scan, augmentation: Pipeline) -> str:
    rows = np.flatnonzero(scan.decoded & (scan.splits == 0))
    sets = []
    for row in np.unique(rows[np.arange(PREVIEWED) * len(rows) // PREVIEWED]) if len(rows) else ():
        source, index = scan.sample(row)
        images, _ = next(
            iter(Loader(source.subset([index] * VARIANTS), augmentation, seed=int(row), workers=0))
        )
        variants = (Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images)
        sets.append([_picture(scan, row), *(pages.picture(each, "augmented") for each in variants)])
    steps = pages.code(", ".join(map(repr, augmentation.transforms[:-1])))
    return pages.section("What training sees", pages.paragraph(steps), pages.picture_sets(sets))
