"""Taking a validation split out of a training split.

No choice here depends on a run's seed, so that runs can be compared.
"""

from __future__ import annotations

import logging

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.order import keys_for
from headrace.datasets.sources.base import Selection, Source
from headrace.datasets.sources.tasks import note_on_measurements
from headrace.errors import DatasetError, SettingsError
from headrace.hashing import derive

log = logging.getLogger(__name__)


def split_off(whole: Source, spec: DataSpec) -> tuple[Source, Source]:
    """Training and validation parts, by `folds` or else by `holdout`."""
    if spec.folds:
        parts = take_fold(whole, spec.folds, spec.fold)
        how = f"Fold {spec.fold} of the {spec.folds} of {whole.path}'s training split"
    else:
        parts = hold_out(whole, spec.holdout, spec.holdout_by)
        units = "the images" if whole.labels.ndim == 2 else "each class"
        units = units if whole.groups is None else "the groups"
        about = "about " if spec.holdout_by == "name" else ""
        how = f"{whole.path} has no validation split, so {about}{spec.holdout:.0%} of {units}"
    counts = f"{len(parts[1]):,} of {len(whole):,} images"
    log.info(f"{how} is held out: {counts}, the same ones on every run.")
    return parts


def hold_out(source: Source, share: float, by: str = "name") -> tuple[Source, Source]:
    """Training and validation parts. A class of two or more is in both, unless there are groups."""
    is_stratified = source.groups is None and source.labels.ndim == 1
    strata = source.labels if is_stratified else np.zeros(len(source), np.int64)
    if by == "position" and source.groups is None and not source.multi_label:
        return _parts(source, _by_position(strata, share))
    hashes = _hashes(source)
    if source.groups is not None:  # a few large groups can take the share far from what was asked
        least, most = np.quantile(hashes, [share / 2, min(2 * share, 1)])
        share = min(max(share, np.nextafter(least, 1)), most)
    lowest, highest = np.ones(strata.max() + 1), np.zeros(strata.max() + 1)
    np.minimum.at(lowest, strata, hashes)
    np.maximum.at(highest, strata, hashes)
    return _parts(
        source, ((hashes < share) | (hashes == lowest[strata])) & (hashes < highest[strata])
    )


def take_fold(source: Source, folds: int, fold: int) -> tuple[Source, Source]:
    """The folds are stratified by class, or else each group goes whole to the smallest."""
    if fold > folds:
        raise SettingsError(f"fold is {fold}, but there are only {folds} folds. Lower it.")
    hashes, assigned = _hashes(source), np.empty(len(source), np.int64)
    _, members, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) < folds:
        what = "images" if source.groups is None else "groups"
        raise DatasetError(f"{source.path} has {len(sizes)} {what}, too few for {folds} folds.")
    if source.groups is None:
        strata = source.labels if source.labels.ndim == 1 else np.zeros(len(source))
        if source.multi_label:  # by its rarest class
            strata = (source.labels * (1 / np.maximum(source.label_counts(), 1))).argmax(axis=1)
        assigned[np.lexsort((hashes, strata))] = np.arange(len(source)) % folds
    else:
        filled, homes = np.zeros(folds, np.int64), np.empty(len(sizes), np.int64)
        for group in np.argsort(-sizes, kind="stable").tolist():
            homes[group] = filled.argmin()
            filled[homes[group]] += sizes[group]
        assigned = homes[members]
    return _parts(source, assigned == fold % folds)


def _hashes(source: Source) -> np.ndarray:
    """For each sample, a number in [0, 1) that follows from its own name or group alone."""
    if source.groups is None:
        names = np.array([derive(ascii(source.key(i))) for i in range(len(source))], np.uint64)
    else:
        names = np.asarray(source.groups)
    return (keys_for(names, "holdout") >> np.uint64(11)) * 2.0**-53


def _by_position(labels: np.ndarray, share: float) -> np.ndarray:
    by_class = np.lexsort((keys_for(np.arange(len(labels)), "holdout"), labels))
    counts, ordered = np.bincount(labels), labels[by_class]
    quotas = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    held = np.empty(len(labels), bool)
    held[by_class] = (
        np.arange(len(labels)) - (np.cumsum(counts) - counts)[ordered] < quotas[ordered]
    )
    return held


def _parts(source: Source, held: np.ndarray) -> tuple[Source, Source]:
    if not held.any():
        what = "an image" if source.groups is None else "a group"
        owner = (
            f"No class of {source.path} has" if source.labels.ndim == 1 else f"{source.path} lacks"
        )
        raise DatasetError(
            note_on_measurements(source)
            or f"{owner} {what} to spare for validation. Add images, or set holdout to 0."
        )
    return Selection(source, np.flatnonzero(~held)), Selection(source, np.flatnonzero(held))
