"""Reading and decoding a whole dataset, to find what is wrong with it before a run does."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.datasets.decode.pillow import decode
from headrace.datasets.parallel import in_order, progress
from headrace.datasets.sources import find_splits, open_dataset, warn_of_unread_split
from headrace.datasets.sources.base import Source
from headrace.errors import CorruptImage, DatasetError


@dataclass
class Findings:
    sources: dict[str, Source] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        of_splits = (note for source in self.sources.values() for note in source.notes)
        return list(dict.fromkeys([*self.notes, *of_splits]))

    def label_counts(self, split: str) -> list[int]:
        source = self.sources[split]
        return np.bincount(source.labels, minlength=len(source.classes)).tolist()

    def as_dict(self) -> dict[str, Any]:
        first = next(iter(self.sources.values()), None)
        splits = {
            split: {
                "samples": len(source),
                "label_counts": self.label_counts(split),
                "applied_steps": list(source.applied_steps),
            }
            for split, source in self.sources.items()
        }
        return {
            "format": first and first.format,
            "classes": first.classes if first else [],
            "splits": splits,
            "problems": self.problems,
            "warnings": self.warnings,
        }


def check_dataset(path: str, workers: int) -> Findings:
    try:
        splits = sorted(find_splits(path))
    except DatasetError as error:
        return Findings(problems=[str(error)])
    findings = Findings(notes=warn_of_unread_split(path))
    for split in splits:
        try:
            findings.sources[split] = open_dataset(path, split)
            findings.problems.extend(_corrupt_images(findings.sources[split], split, workers))
        except DatasetError as error:
            if str(error) not in findings.problems:
                findings.problems.append(str(error))
    return findings


def _corrupt_images(source: Source, split: str, workers: int) -> Iterator[str]:
    with ThreadPoolExecutor(workers) as pool:
        results = in_order(pool, functools.partial(_problem, source), range(len(source)), 256)
        yield from filter(None, progress(results, len(source), f"Checking {split}", "image"))


def _problem(source: Source, index: int) -> str | None:
    try:
        decode(source.read(np.array([index]))[0])
    except CorruptImage as error:
        return f"{source.name(index)} is corrupt: {error}. Remove or replace it."
    return None
