"""A source's labels as the `task` setting asks for them."""

from __future__ import annotations

import unicodedata

import numpy as np

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.base import Source, relabelled, with_labels
from headrace.datasets.sources.filters import is_among
from headrace.datasets.sources.numbers import parse_numbers, readings, target_names
from headrace.errors import DatasetError, SettingsError, some_of, suggest

FEW_CLASSES = 10


def require_suitable_settings(source: Source, spec: DataSpec) -> None:
    task, kind = (
        (spec.task, spec.label_kind) if spec.label_kind else (source.task, source.label_kind)
    )
    if spec.class_order and kind != "grade":
        raise SettingsError(
            f"class_order is for ordered classes, and the task is {task}. Give --task ordinal, "
            "or remove class_order."
        )
    for name in ("exclude_classes", "label_separator") if kind == "numbers" else ():
        if getattr(spec, name):
            raise SettingsError(f"{name} is for classes, and {task} has none. Remove that setting.")


def for_task(source: Source, spec: DataSpec) -> Source:
    """The source itself, if the settings ask nothing of it."""
    kind = spec.label_kind or source.label_kind
    if not spec.label_kind and not spec.class_order:
        return source
    if source.label_kind == "numbers" and kind != "numbers":
        raise DatasetError(
            f"The labels of {source.path} are regression targets ({some_of(source.classes)}), "
            f"not classes. Leave out --task {spec.task}."
        )
    if source.multi_label and kind != "flags":
        source = _one_class_each(source, spec.task)
    if kind == "grade" and (spec.class_order or source.label_kind != "grade"):
        source = _in_stated_order(source, spec) if spec.class_order else _in_numeric_order(source)
    view = with_labels(source, source.labels)
    if kind == "flags" and not source.multi_label:
        view.labels = (source.labels[:, None] == np.arange(len(source.classes))).astype(np.uint8)
    elif kind == "numbers" and source.label_kind != "numbers":
        view.labels, view.classes = _class_values(source), target_names(1)
    view.task = spec.task if spec.label_kind else source.task
    return view


def _one_class_each(source: Source, task: str) -> Source:
    for index in np.flatnonzero(source.labels.sum(axis=1) != 1).tolist():
        raise DatasetError(
            f"{task} needs one label for each image, and {source.name(index)} has "
            f"{source.label_text(source.labels[index])}. Correct that, or give --task multilabel."
        )
    return with_labels(source, source.labels.argmax(axis=1).astype(np.int32))


def _class_values(source: Source) -> np.ndarray:
    present, firsts, members = np.unique(source.labels, return_index=True, return_inverse=True)
    values = parse_numbers(
        [source.classes[label] for label in present],
        lambda n: f"The label of {source.name(int(firsts[n]))}",
        "Regression needs numbers: in a table (labels), in file names (label_pattern), or as the "
        "folders' names.",
    )
    return values[members, None]


def _in_numeric_order(source: Source) -> Source:
    """1 and 1.0 are one grade."""
    listed = some_of(source.classes, 12)
    cure = f"With --class-order, list these from lowest to highest: {listed}."
    values = parse_numbers(source.classes, lambda _: f"A class of {source.path}", cure)
    _, firsts, ranks = np.unique(values, return_index=True, return_inverse=True)
    return relabelled(source, [source.classes[n] for n in firsts], ranks.tolist())


def _in_stated_order(source: Source, spec: DataSpec) -> Source:
    known = source.classes
    given = [unicodedata.normalize("NFC", each) for each in spec.class_order]
    order = [
        name.strip() for each in given for name in ([each] if each in known else each.split(","))
    ]
    order = [name for name in order if name in known or not is_among(name, spec.exclude_classes)]
    for name in order:
        if name not in known:
            hint = suggest(name, known) or f" It has {some_of(known, 12)}."
            raise DatasetError(f"class_order names '{name}', which {source.path} lacks.{hint}")
        if order.count(name) > 1:
            raise SettingsError(f"class_order names '{name}' twice. Name each class once.")
    if missing := [repr(name) for name in known if name not in order]:
        raise DatasetError(
            f"class_order lacks {some_of(missing)}, which {source.path} has. Name every class, "
            "or leave some out with exclude_classes."
        )
    return relabelled(source, order, [order.index(name) for name in known])


def note_on_measurements(source: Source) -> str:
    """Empty unless no task is given and the classes look like measurements: they have fractions,
    or they are many, often rare, and not numbered as ids are."""
    names = source.classes
    if source.stated_task or source.label_kind != "class" or not all(map(readings, names)):
        return ""
    values = np.array([min(readings(name).values(), key=abs) for name in names])
    singles = int((source.label_counts() == 1).sum())
    is_padded = any(name[0] == "0" and name[1:2].isdecimal() for name in names)
    are_ids = is_padded or (values.min() in (0, 1) and values.max() < 2 * len(names))
    is_sparse = len(names) >= FEW_CLASSES and 5 * singles > len(names) and not are_ids
    if not is_sparse and (values == values.round()).all():
        return ""
    alone = f", {singles:,} of them with one image" if singles else ""
    return (
        f"The labels of {source.path} look like measurements ({some_of(names, 3)}), and make "
        f"{len(names):,} classes{alone}. To predict the number, give --task regression; to keep "
        "them as classes, --task classification."
    )


def note_on_grades(source: Source) -> str:
    """Grades count by rank, which misleads where they are measurements or skip a number."""
    names, singles = source.classes, (source.label_counts() == 1).sum()
    if source.label_kind != "grade" or not all(map(readings, names)):
        return ""
    if len(names) >= FEW_CLASSES and 2 * singles > len(names):
        return (
            f"Most of the {len(names):,} grades of {source.path} have one image. To predict the "
            "number, give --task regression."
        )
    steps = np.diff([min(readings(name).values(), key=abs) for name in names])
    if len(steps) and steps.max() > 1.5 * steps.min() > 0:
        low, high = names[steps.argmax() :][:2]
        return f"{source.path} has no grade between {low} and {high}, so they count as neighbours."
    return ""
