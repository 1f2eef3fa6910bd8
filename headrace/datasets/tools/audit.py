"""What would make a run's score misleading, though every image decodes."""

from __future__ import annotations

import collections
import glob
import random
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.datasets.sources.duplicates.scan import Scan
from headrace.datasets.sources.duplicates.sets import are_copies, linked_sets, similar_pairs
from headrace.errors import counted, some_of

EXAMPLES, MATCHES = 24, 3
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
    fact: str
    advice: str
    sets: Sequence[Sequence[int]] = ()
    """All the rows of the scan that it is about. Each set has the one at fault first."""
    cure: Mapping[str, Any] = field(default_factory=dict)
    """The settings of a run that deal with it, unless the files have to change."""
    classes: Sequence[str] = ()
    """Those of a finding that is about classes."""

    @property
    def message(self) -> str:
        return f"{self.fact} {self.advice}"

    def examples(self, scan: Scan, most: int) -> list[Sequence[int]]:
        """Of `sets`, one of each label, then another of each, and so on."""
        by_label = collections.defaultdict(list)
        for number, rows in enumerate(self.sets):
            by_label[scan.label_of(rows[0])].append(number)
        draw = random.Random(0).sample
        groups = draw(list(by_label.values()), min(most, len(by_label)))
        groups = [draw(group, min(most, len(group))) for group in groups]
        turns = [group[turn] for turn in range(most) for group in groups if turn < len(group)]
        return [self.sets[number] for number in sorted(turns[:most])]

    def as_dict(self, scan: Scan) -> dict[str, Any]:
        sets = self.examples(scan, EXAMPLES)
        return {
            "kind": self.kind,
            "count": self.count,
            "message": self.message,
            "examples": [*self.classes[:EXAMPLES], *(scan.name(rows[0]) for rows in sets)],
            "matches": [[scan.name(row) for row in rows[1 : 1 + MATCHES]] for rows in sets],
        }


def audit(scan: Scan, workers: int | None) -> list[Finding]:
    companions = _companions(scan)
    is_photo = scan.decoded.copy()
    is_photo[list(companions)] = False
    pairs = similar_pairs(scan, is_photo & ~scan.blank)
    same = are_copies(scan, pairs, workers)
    sets = [rows.tolist() for rows in linked_sets(pairs[same])]
    blank = np.flatnonzero(scan.blank & is_photo)
    found = [
        _leaks(scan, sets),
        _similar(scan, sets, pairs[~same].tolist()),
        _duplicates(scan, sets),
        _conflicts(scan, sets),
        _about_companions(scan, companions),
        Finding(
            "blank",
            len(blank),
            f"{_are(len(blank))} of one flat colour.",
            "Remove such images, or check pixel_range and background.",
            blank[:, None].tolist(),
        ),
        _imbalance(scan),
        _aspects(scan, is_photo),
    ]
    return [finding for finding in found if finding and finding.count]


def _are(count: int, noun: str = "image") -> str:
    return f"{counted(count, noun)} {'is' if count == 1 else 'are'}"


def _held_out(scan: Scan, pairs: list[list[int]]) -> str:
    """How many of each split come first in a pair, as the start of a sentence."""
    counts = collections.Counter(scan.split_of(row) for row, _ in sorted(pairs))
    shares = (f"{n:,} of {len(scan.sources[split]):,} {split}" for split, n in counts.items())
    return f"{' and '.join(shares)} images {'is' if len(pairs) == 1 else 'are'}"


def _leaks(scan: Scan, sets: list[list[int]]) -> Finding:
    pairs, same_bytes = [], 0
    for rows in sets:
        trained = {scan.digests[row]: row for row in rows if scan.split_of(row) == "train"}
        for row in rows if trained else ():
            if scan.split_of(row) != "train":
                pairs.append([row, trained.get(scan.digests[row], next(iter(trained.values())))])
                same_bytes += scan.digests[row] in trained
    fact = (
        f"{_held_out(scan, pairs)} also in the training split, {same_bytes:,} with the same bytes, "
        "so scores will be too high."
    )
    advice = "drop_duplicates drops the training copies."
    return Finding("leak", len(pairs), fact, advice, pairs, {"drop_duplicates": True})


def _similar(scan: Scan, sets: list[list[int]], similar: list[list[int]]) -> Finding:
    """Held-out images that are no leak, though they or their copies look like a training image."""
    leader = {row: rows[0] for rows in sets for row in rows}
    copies = {rows[0]: rows for rows in sets}
    links = {(leader.get(a, a), leader.get(b, b)) for a, b in similar}
    # The training split is scanned first, so a set with a training image begins with one.
    alike = {
        max(link): min(link)
        for link in sorted(links)
        if scan.split_of(min(link)) == "train" != scan.split_of(max(link))
    }
    pairs = sorted([row, other] for own, other in alike.items() for row in copies.get(own, [own]))
    fact = (
        f"{_held_out(scan, pairs)} very like a training image without being a copy of it, so "
        "scores may be too high."
    )
    advice = (
        "If they show the same patient, object or scene, move all of its images into one split, or "
        "give a holdout a group_column. drop_duplicates keeps them."
    )
    return Finding("similar", len(pairs), fact, advice, pairs)


def _duplicates(scan: Scan, sets: list[list[int]]) -> Finding:
    within = [
        [row for row in rows if scan.splits[row] == split]
        for rows in sets
        for split in np.unique(scan.splits[rows])
    ]
    repeated = [rows[::-1] for rows in within if len(rows) > 1]
    count = sum(len(rows) - 1 for rows in repeated)
    fact = f"{_are(count)} a copy of another in the same split."
    advice = "drop_duplicates keeps just one."
    return Finding("duplicate", count, fact, advice, repeated, {"drop_duplicates": True})


def _conflicts(scan: Scan, sets: list[list[int]]) -> Finding:
    by_label = [({scan.label_of(row): row for row in rows}, rows) for rows in sets]
    torn = [list(dict.fromkeys([*one.values(), *rows])) for one, rows in by_label if len(one) > 1]
    count = sum(map(len, torn))
    fact = f"{count:,} images are copies of one another under different labels."
    advice = "Correct those labels: drop_duplicates cannot tell which is right."
    return Finding("conflict", count, fact, advice, torn)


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
    pattern = f"*.{extension}"
    if folder != mask.rpartition("/")[0]:
        pattern = f"{glob.escape(folder.rpartition('/')[2])}/*"
    elif mask.endswith(f".{extension}"):
        pattern = f"*{'[0-9]' if stem[-1:].isdecimal() else glob.escape(stem[-1:])}.{extension}"
    fact = (
        f"{_are(len(companions), 'file')} like a mask of the photo with the same name, and would "
        "be trained on as a photo."
    )
    advice = f"Keep only the photos with include, as in --include {shlex.quote(pattern)}."
    pairs = list(companions.items())
    return Finding("companion", len(pairs), fact, advice, pairs, {"include": (pattern,)})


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
    fact = (
        f"{source.classes[counts.argmax()]} has {counts.max():,} images, at least {IMBALANCE} "
        f"times as many as {listed}."
    )
    advice = "Judge by each class's scores, and try class_balance."
    return Finding("imbalance", len(names), fact, advice, (), {"class_balance": "loss"}, names)


def _aspects(scan: Scan, eligible: np.ndarray) -> Finding:
    ratios = scan.sizes.max(axis=1) / np.maximum(scan.sizes.min(axis=1), 1) * eligible
    rows = np.argsort(-ratios, kind="stable")[: (ratios >= EXTREME_ASPECT).sum()]
    fact = (
        f"{_are(len(rows))} at least {EXTREME_ASPECT} times as long as wide, so a crop would miss "
        "most."
    )
    advice = "Set resize_mode to squash or pad, or a rectangular image_size."
    cure = {"resize_mode": "pad"}
    return Finding("aspect", len(rows), fact, advice, rows[:, None].tolist(), cure)
