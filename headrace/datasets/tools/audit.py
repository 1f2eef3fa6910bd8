"""What would make a run's score misleading, though every image decodes."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.datasets.sources.duplicates.scan import Scan
from headrace.datasets.sources.duplicates.sets import duplicate_sets
from headrace.errors import some_of

EXAMPLES = 24
IMBALANCE = 10
EXTREME_ASPECT = 5
COMPANION_WORDS = (
    r"masks?|seg(?:mentations?)?|labels?|gt|ground_?truth|annotations?|trimaps?|depth|alpha"
)
SUFFIX = re.compile(rf"(?i)[-_. ](?:{COMPANION_WORDS})(?:[-_ ]?\d+)?$")
FOLDER = re.compile(rf"(?i)(?:^|/)((?:{COMPANION_WORDS}|images?|imgs?))(?=/)")


@dataclass(frozen=True)
class Finding:
    kind: str
    count: int
    message: str
    sets: Sequence[Sequence[int]] = ()
    """Examples: rows of the scan that belong together, with the one at fault first."""
    classes: Sequence[str] = ()
    """The examples of a finding that is about classes."""

    def as_dict(self, scan: Scan) -> dict[str, Any]:
        examples = [*self.classes, *(scan.name(rows[0]) for rows in self.sets)]
        matches = [[scan.name(row) for row in rows[1:]] for rows in self.sets]
        return {
            "kind": self.kind,
            "count": self.count,
            "message": self.message,
            "examples": examples,
            "matches": matches,
        }


def audit(scan: Scan) -> list[Finding]:
    companions = _companions(scan)
    is_photo = scan.decoded.copy()
    is_photo[list(companions)] = False
    sets = [rows.tolist() for rows in duplicate_sets(scan, is_photo & ~scan.blank)]
    found = [
        _leaks(scan, sets),
        _duplicates(scan, sets),
        _conflicts(scan, sets),
        _about_companions(scan, companions),
        _of_images(
            "blank",
            np.flatnonzero(scan.blank & is_photo),
            "of one flat colour. Remove such images, or check pixel_range and background",
        ),
        _imbalance(scan),
        _aspects(scan, is_photo),
    ]
    return [finding for finding in found if finding and finding.count]


def _are(count: int, noun: str = "image") -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"


def _leaks(scan: Scan, sets: list[list[int]]) -> Finding:
    pairs, same_bytes = [], 0
    for rows in sets:
        trained = {scan.digests[row]: row for row in rows if scan.split_of(row) == "train"}
        for row in rows if trained else ():
            if scan.split_of(row) != "train":
                pairs.append([row, trained.get(scan.digests[row], next(iter(trained.values())))])
                same_bytes += scan.digests[row] in trained
    splits = " and ".join(dict.fromkeys(scan.split_of(row) for row, _ in sorted(pairs)))
    message = (
        f"{_are(len(pairs), f'{splits} image')} also in the training split, {same_bytes:,} with "
        "the same bytes, so scores will be too high. drop_duplicates drops the training copies."
    )
    return Finding("leak", len(pairs), message, pairs[:EXAMPLES])


def _duplicates(scan: Scan, sets: list[list[int]]) -> Finding:
    within = [
        [row for row in rows if scan.splits[row] == split]
        for rows in sets
        for split in np.unique(scan.splits[rows])
    ]
    repeated = [rows[::-1] for rows in within if len(rows) > 1]
    count = sum(len(rows) - 1 for rows in repeated)
    message = f"{_are(count)} a near copy of another in its split. drop_duplicates keeps just one."
    return Finding("duplicate", count, message, [rows[:4] for rows in repeated[:EXAMPLES]])


def _conflicts(scan: Scan, sets: list[list[int]]) -> Finding:
    by_label = [({scan.label_of(row): row for row in rows}, len(rows)) for rows in sets]
    torn = [(list(rows.values())[:4], size) for rows, size in by_label if len(rows) > 1]
    count = sum(size for _, size in torn)
    message = (
        f"{count:,} images are copies of one another under different labels. Correct those labels."
    )
    return Finding("conflict", count, message, [rows for rows, _ in torn[:EXAMPLES]])


def _companions(scan: Scan) -> dict[int, int]:
    """The photo that each mask or the like belongs to: one of the same name and size."""
    named = collections.defaultdict(list)
    for row in np.flatnonzero(scan.decoded).tolist():
        source, index = scan.sample(row)
        stem = source.name(index)[len(source.path) :].rpartition(".")[0]
        folders = [word.lower() for word in FOLDER.findall(stem)]
        is_marked = bool(SUFFIX.search(stem)) or any(not word.startswith("im") for word in folders)
        if stem and source.format in ("folder", "table"):
            named[FOLDER.sub("/*", SUFFIX.sub("", stem)), scan.sizes[row].tobytes()].append(
                (is_marked, row)
            )
    pairs: dict[int, int] = {}
    certain: set[int] = set()
    for members in (each for each in named.values() if len(each) > 1):
        is_marked, photo = min(members, key=lambda m: (m[0], -len(np.unique(scan.luma[m[1]]))))
        others = [] if is_marked else [member for member in members if member[1] != photo]
        pairs.update((row, photo) for _, row in others)
        certain.update(row for marked, row in others if marked or _is_flat(scan.luma[row]))
    # Where most namesakes are plainly masks, so are the intricate ones.
    return pairs if 2 * len(certain) > len(pairs) else {row: pairs[row] for row in sorted(certain)}


def _is_flat(luma: np.ndarray) -> bool:
    """A mask is a few regions, each of one level."""
    return bool((luma[:, 1:] == luma[:, :-1]).mean() > 0.5)


def _about_companions(scan: Scan, companions: dict[int, int]) -> Finding | None:
    if not companions:
        return None
    mask, photo = (scan.name(row) for row in next(iter(companions.items())))
    folder, _, name = photo.rpartition("/")
    stem, _, extension = name.rpartition(".")
    glob = f"*.{extension}"
    if folder != mask.rpartition("/")[0]:
        glob = f"{folder.rpartition('/')[2]}/*"
    elif mask.endswith(f".{extension}"):
        glob = f"*{'[0-9]' if stem[-1:].isdecimal() else stem[-1:]}.{extension}"
    message = (
        f"{_are(len(companions), 'file')} like a mask of the photo with the same name, and would "
        f"be trained on as a photo. Keep only the photos with include, as in --include '{glob}'."
    )
    return Finding("companion", len(companions), message, list(companions.items())[:EXAMPLES])


def _imbalance(scan: Scan) -> Finding | None:
    source = next(iter(scan.sources.values()))
    counts = source.label_counts()
    rare = [
        label
        for label in np.argsort(counts, kind="stable")
        if counts[label] * IMBALANCE <= counts.max()
    ]
    names = [source.classes[label] for label in rare]
    listed = some_of(f"{source.classes[label]} ({counts[label]:,})" for label in rare)
    message = (
        f"{source.classes[counts.argmax()]} has {counts.max():,} images, at least {IMBALANCE} "
        f"times as many as {listed}. Judge by each class's scores, and try class_balance."
    )
    return Finding("imbalance", len(names), message, classes=names[:EXAMPLES])


def _aspects(scan: Scan, eligible: np.ndarray) -> Finding:
    ratios = scan.sizes.max(axis=1) / np.maximum(scan.sizes.min(axis=1), 1) * eligible
    rows = np.argsort(-ratios, kind="stable")[: (ratios >= EXTREME_ASPECT).sum()]
    return _of_images(
        "aspect",
        rows,
        f"at least {EXTREME_ASPECT} times as long as wide, so a crop would miss most. "
        "Set resize_mode to squash or pad, or a rectangular image_size",
    )


def _of_images(kind: str, rows: np.ndarray, what: str) -> Finding:
    return Finding(kind, len(rows), f"{_are(len(rows))} {what}.", rows[:EXAMPLES, None].tolist())
