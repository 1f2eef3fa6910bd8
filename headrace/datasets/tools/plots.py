"""Pictures of a dataset: what the model will be shown, and how large each class is."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headrace.datasets.loading.loader import Loader
from headrace.datasets.sources.base import Source
from headrace.datasets.transforms.pipeline import get_preprocessing_pipeline
from headrace.errors import HeadraceError, first_line

SAMPLE_ROWS, SAMPLE_COLUMNS = 4, 6
MOST_NAMED_CLASSES = 40


def caption(name: str, width: int = 24) -> str:
    """Shortened, and safe from matplotlib's reading of dollar signs as mathematics."""
    text = name.encode(errors="replace").decode()
    return (text if len(text) <= width else text[: width - 1] + "…").replace("$", r"\$")


def save_samples(source: Source, path: Path) -> None:
    pipeline = get_preprocessing_pipeline(True, eightbit=True, use_bbox_info=True)
    count = SAMPLE_ROWS * SAMPLE_COLUMNS
    with Loader(source, pipeline, count, shuffle=True, workers=0, on_damage="skip") as loader:
        images, labels = next(iter(loader))
    with _figure(path, 1.9 * SAMPLE_COLUMNS, 2.15 * SAMPLE_ROWS) as figure:
        for place, (image, label) in enumerate(zip(images, labels.tolist()), 1):
            axes = figure.add_subplot(SAMPLE_ROWS, SAMPLE_COLUMNS, place)
            axes.imshow(image.permute(1, 2, 0).numpy())
            axes.set_title(caption(source.label_text(label)), fontsize=10)
            axes.axis("off")


def save_label_chart(sources: Mapping[str, Source], path: Path) -> None:
    first = next(iter(sources.values()))
    if first.label_kind == "numbers":
        _save_histograms(sources, path)
    else:
        counts = {split: source.label_counts().tolist() for split, source in sources.items()}
        _save_class_counts(first.classes, counts, path)


def _save_class_counts(classes: Sequence[str], counts: Mapping[str, list[int]], path: Path) -> None:
    """Named bars for a few classes; for many, a curve from the largest to the smallest."""
    named = len(classes) <= MOST_NAMED_CLASSES
    with _figure(path, 8, max(3, 0.35 * len(classes) + 1) if named else 4) as figure:
        axes, places, height = figure.add_subplot(), np.arange(len(classes)), 0.8 / len(counts)
        for i, (split, values) in enumerate(counts.items()):
            if named:
                bars = axes.barh(places + (i + 0.5) * height - 0.4, values, height, label=split)
                axes.bar_label(bars, padding=2, fontsize=8)
            else:
                axes.plot(
                    places + 1, sorted(values, reverse=True), drawstyle="steps-mid", label=split
                )
        if named:
            axes.set_yticks(places, [caption(name) for name in classes])
            axes.set(xlabel="Images", ylim=(len(classes) - 0.5, -0.5))
        else:
            axes.set(xlabel="Classes, from largest to smallest", ylabel="Images", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _save_histograms(sources: Mapping[str, Source], path: Path) -> None:
    """One for each regression target."""
    names = next(iter(sources.values())).classes[:MOST_NAMED_CLASSES]
    with _figure(path, 8, 1 + 2 * len(names)) as figure:
        for n, name in enumerate(names):
            axes = figure.add_subplot(len(names), 1, n + 1)
            axes.hist([each.labels[:, n] for each in sources.values()], 30, label=list(sources))
            axes.set(xlabel=caption(name), ylabel="Images")
            axes.spines[["top", "right"]].set_visible(False)
        figure.axes[0].legend(frameon=False)


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Any]:
    figure = Figure((width, height), dpi=110, layout="constrained")
    yield figure
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(path)
    except (OSError, ValueError) as error:
        raise HeadraceError(
            f"Cannot save {path}: {first_line(error)}. Give a .png file in a folder that exists."
        ) from None
