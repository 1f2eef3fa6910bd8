"""Which images of a folder to label next, and the page on which to label them."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.api.fit import leaving_the_process_as_it_was, showing_messages
from headrace.api.model import load_model
from headrace.api.outputs import require_room, write_page
from headrace.api.request import request_for
from headrace.api.splits import as_trained
from headrace.backends import open_device
from headrace.config.model_names import ZERO_SHOT_MODEL
from headrace.config.sections.data import DataSpec
from headrace.config.sections.execution import ExecutionSpec
from headrace.config.values import parse_settings
from headrace.datasets.sources.base import Source, nothing_readable
from headrace.datasets.sources.corrections import Corrections, Part, Row
from headrace.datasets.sources.files import FileList
from headrace.errors import DatasetError, HeadraceError, SettingsError
from headrace.evaluation.features import Features
from headrace.evaluation.frozen import FrozenModel
from headrace.evaluation.selection import choose, probe_of
from headrace.reports import review
from headrace.storage import locate
from headrace.train.setup.request import Overrides, Request
from headrace.train.setup.training_setup import set_up

log = logging.getLogger(__name__)

FILE = "labels.csv"


def suggest(
    folder: str | os.PathLike[str],
    count: int = 30,
    labels: str | os.PathLike[str] | None = None,
    classes: Iterable[str] | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    zero_shot_model: str | None = ZERO_SHOT_MODEL,
    **settings: Any,
) -> list[str]:
    """The paths of the images to label next, the best first.

    `labels` is a table of those that are done, and `settings` go on top of the `probe` recipe.
    With `output`, the review page is written there. Its proposals are from a probe of the labels;
    or until they hold two classes, from `zero_shot_model`, among the `classes`.
    """
    if not isinstance(count, (int, np.integer)) or count < 1:
        raise SettingsError(f"count must be a whole number of at least 1, not {count!r}.")
    named = list(parse_settings({"classes": classes})["classes"] or ())
    if output is not None:
        require_room(output)
    with showing_messages(), leaving_the_process_as_it_was():
        unscored = {**settings, "validation_mode": "none", "holdout": 0}
        request = request_for("probe", None, unscored, resume=False, has_data=True)
        pool: Source = FileList([os.path.expanduser(folder)])
        pool.classes = named
        done, earlier = _read_labels(os.path.expanduser(labels), pool) if labels else ({}, [])
        pool, (valid, found) = _features(request, pool)
        features, seed = torch.from_numpy(found), request.config.seed
        known = {index: name for index, name in done.items() if name and valid[index]}
        names, logits = probe_of(features, known, seed)
        chosen = choose(features, valid, list(done), logits, int(count), seed)
        if not chosen:
            raise DatasetError(f"{labels} has a row for every image of {pool.path}. Train on it.")
        if output is not None:
            if logits is None:
                proposals = _zero_shot(zero_shot_model, named, pool.subset(chosen))
            else:
                proposals = _proposals(logits[chosen].softmax(dim=1), names, "The probe")
            form = review.Form(classes=list(dict.fromkeys([*named, *names])))
            write_page(output, _page(pool, chosen, proposals, form, earlier))
    return [pool.name(index) for index in chosen]


def _read_labels(table: str, pool: Source) -> tuple[dict[int, str], list[Row]]:
    """By index, the classes of the images that it names, which are empty for those left out."""
    if not locate(table).is_file():
        raise DatasetError(f"labels is {locate(table)}, and there is no such file. Check the path.")
    reader = Corrections(DataSpec(corrections=table))
    reader.read({"train": Part(pool, "train")}, {"train": pool})
    rows = {sample.name: row for sample, row in reader.rows.items()}
    named = ((index, rows.get(pool.name(index))) for index in range(len(pool)))
    return {index: row.cells[0] for index, row in named if row}, list(rows.values())


def _features(request: Request, pool: Source) -> tuple[Source, Features]:
    """Those that a probe of these images would compute, and the images as it would decode them.
    Setting a run up takes two classes, so the labels are made up."""
    labelled = pool.subset(np.arange(max(len(pool), 2)) % len(pool))
    labelled.classes, labelled.labels = ["even", "odd"], np.arange(len(labelled)) % 2
    with open_device(request.config.spec(ExecutionSpec), alone=True, python=True) as device:
        trained = set_up(request, Overrides(train_set=labelled), device, None).trained
        pool = as_trained(pool, trained)
        features = FrozenModel(device, trained, pool).features(pool)
    if not features.valid.any():
        raise nothing_readable(pool)
    return pool, features


def _zero_shot(
    model: str | None, classes: Sequence[str], images: Source
) -> dict[int, tuple[str, str]]:
    if not (model and classes):
        return {}
    log.info(f"Proposing labels with {model}.")
    try:
        probabilities = load_model(model, classes=classes).predict(images)
    except HeadraceError as error:  # the page is of use without them
        log.warning(f"No labels are proposed. {error}")
        return {}
    return _proposals(torch.from_numpy(probabilities), classes, "The zero-shot model")


def _proposals(
    probabilities: Tensor, classes: Sequence[str], by: str
) -> dict[int, tuple[str, str]]:
    """By place on the page, a class and a note on it."""
    top = zip(*(each.tolist() for each in probabilities.topk(2)))
    return {
        place: (classes[a], f"{by} says {classes[a]} ({p:.0%}), or else {classes[b]} ({q:.0%}).")
        for place, ((p, q), (a, b)) in enumerate(top)
    }


def _page(
    pool: Source,
    chosen: Sequence[int],
    proposals: Mapping[int, tuple[str, str]],
    form: review.Form,
    earlier: Sequence[Row],
) -> str:
    cards = []
    for place, index in enumerate(chosen):
        name, note = proposals.get(place, ("", ""))
        row = Row(pool.name(index)[len(pool.path) :].lstrip("/") or pool.name(index), ())
        cards.append(review.Card(pool, index, row, [name] if name else [], note))
    folder = shlex.quote(pool.path)
    commands = (
        f"headrace suggest {folder} --labels {FILE}\n"
        f"headrace train --config probe --data-path {folder} --labels {FILE}"
    )
    then = "The saved file has the earlier labels too. Ask for more images, or train:", commands
    return review.render("Images to label", form, cards, earlier, FILE, then)
