"""Reading and decoding a whole dataset, to find what is wrong with it before a run does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.factory import Dataset, require_trainable
from headrace.datasets.sources.base import Source
from headrace.datasets.sources.duplicates.scan import Scan, scan_images
from headrace.datasets.tools.audit import Finding, audit
from headrace.errors import DatasetError, MissingExtra, counted

STATISTICS: dict[str, Any] = {"min": np.min, "median": np.median, "max": np.max}


@dataclass
class Checked:
    sources: dict[str, Source] = field(default_factory=dict)
    """A test split that stands in for validation is here once, as the test split."""
    test_is_validation: bool = False
    scan: Scan | None = None
    problems: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    audited: bool = False

    @property
    def notes(self) -> list[str]:
        return list(
            dict.fromkeys(note for source in self.sources.values() for note in source.notes)
        )

    def verdict(self) -> str:
        findings = counted(len(self.findings), "finding")
        if self.problems:
            more = f", and {findings} to look at" if self.findings else ""
            return f"Not ready for training: {counted(len(self.problems), 'problem')} to fix{more}."
        if any(finding.kind == "leak" for finding in self.findings):
            return f"Scores on this dataset will be too high: {findings} to look at."
        if self.findings:
            return f"Every image decodes, but there may be trouble: {findings} to look at."
        if self.audited:
            return "Every image decodes, and the audit found no leaks, duplicates or other faults."
        return "Every image decodes. The audit was skipped, so leaks were not looked for."

    def label_counts(self) -> dict[str, list[int]]:
        return {split: source.label_counts().tolist() for split, source in self.sources.items()}

    def target_statistics(self) -> dict[str, list[dict[str, Any]]]:
        """By split, for each target. Empty unless the labels are numbers."""
        return {
            split: [
                {
                    "name": name,
                    "count": len(values),
                    **{n: float(f(values)) for n, f in STATISTICS.items()},
                }
                for name, values in zip(source.classes, source.labels.T)
            ]
            for split, source in self.sources.items()
            if source.label_kind == "numbers"
        }

    def as_dict(self) -> dict[str, Any]:
        first, counts = next(iter(self.sources.values()), None), self.label_counts()
        targets = self.target_statistics()
        splits = {
            split: {
                "samples": len(source),
                **({"targets": targets[split]} if targets else {"label_counts": counts[split]}),
                "applied_steps": list(source.applied_steps),
            }
            for split, source in self.sources.items()
        }
        if self.test_is_validation and "test" in splits:
            splits["validation"] = splits["test"]
        return {
            "format": first.format if first else None,
            "task": first.task if first else None,
            "classes": first.classes if first else [],
            "multi_label": bool(first and first.multi_label),
            "splits": splits,
            "problems": self.problems,
            "warnings": [*self.notes, *(finding.message for finding in self.findings)],
            "findings": [finding.as_dict(self.scan) for finding in self.findings if self.scan],
        }


def check_dataset(
    spec: DataSpec, workers: int | None, with_audit: bool, seek_points: bool = False
) -> Checked:
    try:
        dataset = Dataset(spec)
    except (DatasetError, MissingExtra) as error:
        return Checked(problems=[str(error)])
    checked = Checked(test_is_validation=dataset.test_is_validation)
    names = [s for s in dataset.splits if not (s == "validation" and dataset.test_is_validation)]
    for split in dict.fromkeys(["train", *names]):
        try:
            checked.sources[split] = dataset.split(split)
            if split == "train":
                require_trainable(checked.sources[split])
        except (DatasetError, MissingExtra) as error:
            checked.problems = list(dict.fromkeys([*checked.problems, str(error)]))
    try:
        scan = checked.scan = scan_images(checked.sources, workers, with_audit, seek_points)
    except DatasetError as error:
        checked.problems.append(str(error))
        return checked
    corrupt = sorted(scan.corrupt.items())
    checked.problems[:0] = [
        f"{scan.name(row)} is corrupt: {cause}. Remove or replace it." for row, cause in corrupt
    ]
    if with_audit and scan.decoded.any():
        checked.findings, checked.audited = audit(scan, workers), True
    return checked
