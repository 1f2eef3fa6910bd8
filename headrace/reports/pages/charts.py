"""Charts as inline SVG. They are apart from the other elements, as matplotlib is slow to import."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from headrace.reports.pages.elements import element

MOST_POINTS = 1000
COLOURS = ("#1769aa", "#d9730d", "#2f8f5b")
RULE = "#e3e8ee"
THEME = {**dict(zip(COLOURS, ("blue", "orange", "green"))), RULE: "rule", "#000000": "text"}
"""The page's variable for each colour that a figure is drawn in."""


def chart(title: str, figure: Figure) -> Markup:
    """Any figure. Its text stays text, which the browser draws in its own fonts."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(text, format="svg", transparent=True)
    svg = re.sub(r'(?s)<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", text.getvalue())
    svg = re.sub(r"<[^<>]* style=[^<>]*>", _themed, svg)
    return element("section", element("h3", title), Markup(svg[svg.index("<svg") :]))


def _themed(tag: re.Match[str]) -> str:
    return re.sub("|".join(THEME), lambda colour: f"var(--{THEME[colour[0]]})", tag[0])


def line_chart(
    title: str,
    lines: Mapping[str, Sequence[tuple[float, float]]],
    across: str,
    percent: bool = False,
) -> Markup:
    """Up to three named lines of (x, y) points. With no points there is no chart."""
    lines = {name: points for name, points in lines.items() if len(points)}
    if not lines:
        return Markup()
    figure = Figure((4.2, 2.7))
    figure.subplots_adjust(0.19, 0.18, 0.96, 0.96)
    axes = figure.add_subplot()
    for (name, points), colour in zip(lines.items(), COLOURS):
        groups = np.array_split(np.array(points), min(len(points), MOST_POINTS))
        x, y = np.array([group.mean(axis=0) for group in groups]).T
        axes.plot(x, y, color=colour, label=name, marker="." if len(x) < 30 else "", clip_on=False)
    axes.set(xlabel=across, xlim=(0, None), ylim=(0, 1 if percent else None))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    # matplotlib's own would put a factor such as 1e-5 above the axis, out of view.
    axes.yaxis.set_major_formatter(PercentFormatter(1) if percent else "{x:g}")
    if len(lines) > 1:
        axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=RULE)
    return chart(title, figure)


def share_chart(
    title: str, names: tuple[str, str], x: np.ndarray, y: np.ndarray, counts: np.ndarray | None
) -> Markup:
    """A line; or with `counts`, points of that area beside the diagonal."""
    figure = Figure((4.2, 3.2), layout="constrained")
    axes = figure.add_subplot()
    if counts is None:
        shown = np.linspace(0, len(x) - 1, min(len(x), MOST_POINTS)).round().astype(int)
        axes.plot(x[shown], y[shown], color=COLOURS[0], clip_on=False)
    else:
        axes.plot([0, 1], [0, 1], color=COLOURS[2], linewidth=1, label="perfect calibration")
        for across, up, size in zip(x, y, np.sqrt(10 + 300 * counts / counts.sum())):
            axes.plot(across, up, "o", color=COLOURS[0], markersize=size, mew=0, clip_on=False)
        axes.plot([], [], "o", color=COLOURS[0], mew=0, label="images, by area")
        axes.legend(frameon=False, fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=2)
    axes.set(xlabel=names[0], ylabel=names[1], xlim=(0, 1), ylim=(max(axes.get_ylim()[0], 0), 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=RULE)
    return chart(title, figure)


def scatter_chart(
    title: str, labels: np.ndarray, predictions: np.ndarray, baseline: float
) -> Markup:
    """Predictions against labels, beside the lines of a perfect model and of the baseline."""
    shown = np.random.default_rng(0).permutation(len(labels))[:MOST_POINTS]
    figure = Figure((4.2, 3.9), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(
        labels[shown],
        predictions[shown],
        ".",
        color=COLOURS[0],
        alpha=0.45,
        markeredgewidth=0,
        markersize=8,
    )
    axes.axline((baseline, baseline), slope=1, color=COLOURS[2], linewidth=1, label="perfect")
    axes.axhline(baseline, color=COLOURS[1], linewidth=1, linestyle="--", label="training median")
    span = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    some = f" ({len(shown):,} of {len(labels):,} images)" if len(shown) < len(labels) else ""
    axes.set(xlabel=f"True{some}", ylabel="Predicted", xlim=span, ylim=span)
    axes.locator_params(nbins=5)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=2)
    axes.spines[["top", "right"]].set_visible(False)
    return chart(title, figure)
