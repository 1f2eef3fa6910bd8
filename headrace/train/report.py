"""The page that says how a run went. It needs no other file, and runs no script."""

from __future__ import annotations

import base64
import collections
import io
import os
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.lib.recfunctions import append_fields

from headrace.config.recipes import to_yaml
from headrace.config.settings import Config
from headrace.datasets.sources.base import Source
from headrace.models.labels import readable_names
from headrace.train.evaluation import Scores

MOST_POINTS = 1000
CONFUSED_PAIRS = 12
MISTAKES = 18
THUMBNAIL = 200
COLOURS = ("#1769aa", "#d9730d")

if TYPE_CHECKING:
    Series = Sequence[tuple[float, float]]


def render_report(
    config: Config,
    metrics: Sequence[Mapping[str, Any]],
    scores: Scores | None,
    source: Source | None,
) -> str:
    def series(key: str) -> Series:
        return [(line["step"], line[key]) for line in metrics]

    def validated(key: str) -> Series:
        scored = [
            (line["step"], line["validation"][key]) for line in metrics if "validation" in line
        ]
        return [point for point in scored if point[1] is not None]

    charts = [
        _chart("Loss", {"training": series("loss"), "validation": validated("loss")}),
        _chart(
            "Validation accuracy", {"top-1": validated("top1"), "top-5": validated("top5")}, True
        ),
        _chart("Learning rate", {"rate": series("lr")}),
        _chart("Images per second", {"speed": series("images_per_second")}),
        _chart("Time spent waiting for data", {"wait": series("data_wait")}, True),
    ]
    facts = {"updates": f"{metrics[-1]['step']:,}"} if metrics else {}
    if metrics:
        steps = np.diff([0, *(line["step"] for line in metrics)])
        speeds, waits = (np.array(series(key))[:, 1] for key in ("images_per_second", "data_wait"))
        times = steps / np.maximum(speeds, 0.01)
        facts["images per second"] = f"{np.average(speeds, weights=times):,.0f}"
        facts["of the time waiting for data"] = f"{np.average(waits, weights=times):.1%}"
    analysis = "<p>This run was not validated.</p>"
    if scores and source is not None:
        score = scores.summary()
        counts = f"top-1, {score['top1_correct']:,} of {score['samples']:,}"
        counts += f" ({score['skipped']:,} skipped)" if score["skipped"] else ""
        facts = {counts: f"{score['top1']:.1%}", "top-5": f"{score['top5']:.1%}", **facts}
        names = [escape(name) for name in readable_names(source.classes)]
        rows = append_fields(scores.rows, "label", scores.labels, usemask=False)
        tables = _per_class(rows, names) + _confusions(rows, names)
        analysis = f'<div class="halves">{tables}</div>{_mistakes(rows, names, source)}'
        if len(names) > 20:
            charts.append(_spread(rows))
    return string.Template(Path(__file__).with_name("report.html").read_text("utf-8")).substitute(
        title=escape(os.path.basename(config.run_dir or "run")),
        subtitle=escape(f"{config.model} on {config.data_path or config.data}, final weights"),
        facts="".join(f"<div><b>{v}</b><small>{k}</small></div>" for k, v in facts.items()),
        charts="".join(charts),
        analysis=analysis,
        settings=escape(to_yaml(config)),
    )


def _chart(
    title: str, lines: Mapping[str, Series], percent: bool = False, across: str = "Update"
) -> str:
    lines = {name: points for name, points in lines.items() if len(points)}
    if not lines:
        return ""
    figure = Figure((4.2, 2.7))
    figure.subplots_adjust(0.17, 0.18, 0.96, 0.96)
    axes = figure.add_subplot()
    for (name, points), colour in zip(lines.items(), COLOURS):
        groups = np.array_split(np.array(points), min(len(points), MOST_POINTS))
        x, y = np.array([group.mean(axis=0) for group in groups]).T
        axes.plot(x, y, color=colour, label=name, marker="." if len(x) < 30 else "", clip_on=False)
    axes.set(xlabel=across, xlim=(0, None), ylim=(0, 1 if percent else None))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines) > 1:
        axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e8ee")
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg")
    svg = re.sub(r'(?s)<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", text.getvalue())
    return f"<section><h3>{title}</h3>{svg[svg.index('<svg') :]}</section>"


def _class_counts(rows: np.ndarray) -> list[tuple[int, int, int]]:
    """Label, images right and images in all, for each class that has any, from the worst up."""
    totals = np.bincount(rows["label"])
    right = np.bincount(rows["label"][rows["label"] == rows["prediction"]], minlength=len(totals))
    counts = [(int(c), int(right[c]), int(totals[c])) for c in np.flatnonzero(totals)]
    return sorted(counts, key=lambda count: count[1] / count[2])


def _spread(rows: np.ndarray) -> str:
    points = [(i, right / total) for i, (_, right, total) in enumerate(_class_counts(rows), 1)]
    return _chart("Accuracy across classes", {"class": points}, True, "Classes, worst to best")


def _table(title: str, headings: Sequence[str], rows: Iterable[str]) -> str:
    head, body = "".join(headings), "".join(f"<tr>{row}</tr>" for row in rows)
    table = f"<table><tr>{head}</tr>{body}</table>" if body else "<p>None.</p>"
    return f'<section><h2>{title}</h2><div class="scroll">{table}</div></section>'


def _per_class(rows: np.ndarray, names: Sequence[str]) -> str:
    return _table(
        "Accuracy per class, worst first",
        ["<th>Class</th>", '<th class="n">Right</th>', '<th class="n">Accuracy</th>', "<th></th>"],
        (
            f'<td>{names[label]}</td><td class="n">{right} of {total}</td>'
            f'<td class="n">{right / total:.0%}</td>'
            f'<td><div class="bar"><i style="width:{right / total:.0%}"></i></div></td>'
            for label, right, total in _class_counts(rows)
        ),
    )


def _confusions(rows: np.ndarray, names: Sequence[str]) -> str:
    wrong = rows[rows["label"] != rows["prediction"]]
    pairs = collections.Counter(zip(wrong["label"].tolist(), wrong["prediction"].tolist()))
    return _table(
        "Most confused pairs",
        ["<th>Labelled</th>", "<th>Taken for</th>", '<th class="n">Images</th>'],
        (
            f'<td>{names[label]}</td><td>{names[guess]}</td><td class="n">{count}</td>'
            for (label, guess), count in pairs.most_common(CONFUSED_PAIRS)
        ),
    )


def _mistakes(rows: np.ndarray, names: Sequence[str], source: Source) -> str:
    wrong = rows[rows["label"] != rows["prediction"]]
    figures = []
    for row in wrong[np.argsort(-wrong["loss"], kind="stable")[:MISTAKES]]:
        image, jpeg = source[int(row["index"])][0], io.BytesIO()
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.info.clear()
        image.save(jpeg, "JPEG", quality=85)
        file = source.name(int(row["index"]))
        figures.append(
            f'<figure><img alt="" src="data:image/jpeg;base64,'
            f'{base64.b64encode(jpeg.getvalue()).decode()}"><figcaption><b>{names[row["label"]]}'
            f"</b>, taken for {names[row['prediction']]} ({row['confidence']:.0%})<br>"
            f'<small title="{escape(file)}">{escape(os.path.basename(file))}</small>'
            "</figcaption></figure>"
        )
    pictures = f'<div class="pictures">{"".join(figures)}</div>' if figures else "<p>None.</p>"
    return f"<h2>Worst mistakes</h2>{pictures}"
