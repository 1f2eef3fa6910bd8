"""The page that `check --report` writes: the findings with their pictures."""

from __future__ import annotations

import csv
import io
import os
import shlex
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.settings import flag
from headrace.datasets.loading.loader import Loader
from headrace.datasets.sources.base import Source, image_at
from headrace.datasets.sources.duplicates.scan import Scan
from headrace.datasets.tools.audit import MATCHES, Finding
from headrace.datasets.tools.checking import STATISTICS, Checked
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.errors import counted
from headrace.reports import pages
from headrace.spreadsheets import as_text

PREVIEWED, VARIANTS = 6, 3
MOST_SETS, MOST_PROBLEMS = 12, 30
TITLES = {
    "leak": "Leaks between splits",
    "similar": "Similar images across splits",
    "duplicate": "Duplicates",
    "conflict": "Conflicting labels",
    "companion": "Masks and other companions",
    "blank": "Blank images",
    "imbalance": "Imbalance",
    "aspect": "Extreme aspect ratios",
}
EFFECTS = {
    "drop_duplicates": "leaves out the training copies of held-out images, and all but the largest "
    "copy within each split, so a test split may shrink too",
    "include": "reads only the files that match the pattern",
    "class_balance": "gives each class the same say in the loss",
    "resize_mode": "pads each image to the model's shape, so that nothing is cut off",
}
"""What a run does under each setting that is a cure."""


def render(
    checked: Checked,
    path: str,
    stated: Mapping[str, Any],
    recipe: str,
    augmentation: Pipeline,
    listing: str,
) -> str:
    """`stated` are the data settings of the check. `listing` names the CSV beside the page."""
    first, scan = next(iter(checked.sources.values()), None), checked.scan
    title = os.path.basename(path.rstrip("/")) or path
    verdict = pages.verdict(checked.verdict(), not (checked.problems or checked.findings))
    if first is None or scan is None:
        return pages.page(title, path, verdict, _problems(checked.problems, listing))
    facts = {f"{split} images": f"{len(source):,}" for split, source in checked.sources.items()}
    targets = checked.target_statistics()
    facts["targets" if targets else "classes"] = f"{len(first.classes):,}"
    cures = [_cure(finding, path, stated, recipe) for finding in checked.findings]
    if checked.problems:
        cures.insert(0, pages.link(counted(len(checked.problems), "problem"), "#problems"))
    return pages.page(
        title,
        f"Audit of {first.path} ({first.format}, {first.task})",
        verdict,
        pages.numbered(cures) if cures else "",
        pages.facts(facts),
        *map(pages.notice, checked.notes),
        _problems(checked.problems, listing),
        *(_finding(finding, scan, listing) for finding in checked.findings if finding.sets),
        _targets(targets) if targets else _classes(first, checked.label_counts()),
        _preview(scan, augmentation, recipe),
    )


def findings_csv(checked: Checked) -> str:
    """Every problem, and every image or class of every finding."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["finding", "set", "split", "label", "file", "problem"])
    writer.writerows(map(as_text, row) for row in _listed(checked))
    return text.getvalue()


def _listed(checked: Checked) -> Iterator[list[Any]]:
    yield from (["problem", "", "", "", "", problem] for problem in checked.problems)
    for finding in checked.findings:
        scan, kind = checked.scan, finding.kind
        assert scan
        yield from ([kind, "", "train", name, "", ""] for name in finding.classes)
        for number, rows in enumerate(finding.sets, 1):
            for row in rows:
                label = ", ".join(map(str, scan.label_of(row)))
                yield [kind, number, scan.split_of(row), label, scan.name(row), ""]


def _cure(finding: Finding, path: str, stated: Mapping[str, Any], recipe: str) -> str:
    address = f"#{finding.kind if finding.sets else 'classes'}"
    heading = pages.join(pages.link(TITLES[finding.kind], address), ": ", finding.fact)
    if not finding.cure:
        advice = f"{finding.advice} No command changes the files for you. Afterwards, check again:"
        command = _command(["check", path], stated)
    else:
        effects = ", and ".join(EFFECTS[name] for name in finding.cure)
        advice = f"To cure it, train like this. It {effects}. No file is changed or deleted."
        command = _command(
            ["train", "--config", recipe, "--data-path", path], {**stated, **finding.cure}
        )
    return pages.join(heading, pages.paragraph(advice), pages.preformatted(command))


def _command(start: Sequence[str], settings: Mapping[str, Any]) -> str:
    words = ["headrace", *start]
    for name, value in settings.items():
        values = [str(each) for each in (value if isinstance(value, tuple) else [value])]
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif len(values) == 1 and values[0].startswith("-"):  # or else it is taken for a flag
            words.append(f"{flag(name)}={values[0]}")
        elif value is not None:
            words += [flag(name), *values]
    return shlex.join(words)


def _all_in(listing: str) -> str:
    address = urllib.parse.quote(os.fsencode(listing))
    return pages.join(" ", pages.link(listing, address), " lists them all.") if listing else ""


def _problems(problems: Sequence[str], listing: str) -> str:
    if not problems:
        return ""
    cut = pages.paragraph(f"The first {MOST_PROBLEMS} of {len(problems):,}.", _all_in(listing))
    notices = map(pages.notice, problems[:MOST_PROBLEMS])
    return pages.section(
        "Problems", cut if len(problems) > MOST_PROBLEMS else "", *notices, anchor="problems"
    )


def _finding(finding: Finding, scan: Scan, listing: str) -> str:
    examples, total = finding.examples(scan, MOST_SETS), len(finding.sets)
    sets = [
        [_picture(scan, row) for row in rows[: 1 + MATCHES]]
        + [pages.paragraph(f"and {len(rows) - 1 - MATCHES:,} more")] * (len(rows) > 1 + MATCHES)
        for rows in examples
    ]
    largest = max(map(len, finding.sets))
    shown = pages.gallery(each[0] for each in sets) if largest == 1 else pages.picture_sets(sets)
    whole = counted(total, {1: "image", 2: "pair"}.get(largest, "set"))
    sample = f"Showing {len(sets)} of {whole}" + (", spread over the labels" * (len(sets) < total))
    return pages.section(
        TITLES[finding.kind],
        pages.notice(finding.fact),
        pages.paragraph(f"{sample}.", _all_in(listing)),
        shown,
        anchor=finding.kind,
    )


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
    return pages.section("Classes, largest first", table, anchor="classes")


def _targets(by_split: dict[str, list[dict[str, Any]]]) -> str:
    rows = [
        [each["name"], split, *(f"{each[key]:,.7g}" for key in STATISTICS)]
        for split, targets in by_split.items()
        for each in targets
    ]
    headings = ["Target", "Split", *map(str.capitalize, STATISTICS)]
    return pages.section("Targets", pages.table(headings, rows, right=range(2, len(headings))))


def _preview(scan: Scan, augmentation: Pipeline, recipe: str) -> str:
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
    how = f"Some training images, as the recipe {recipe} augments them: "
    return pages.section(
        "What training sees", pages.paragraph(how, steps), pages.picture_sets(sets)
    )
