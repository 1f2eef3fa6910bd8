"""How the training went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.reports import pages
from headrace.tasks.base import Task


def training(task: Task, metrics: Sequence[Mapping[str, Any]]) -> str:
    if not metrics or not metrics[-1]["step"]:
        return ""
    from headrace.reports.pages.charts import line_chart

    def series(key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in metrics if line.get(key) is not None]

    def validated(key: str) -> list[tuple[float, float]]:
        return [(step, score[key]) for step, score in scored if score.get(key) is not None]

    scored = [(line["step"], line["validation"]) for line in metrics if line.get("validation")]
    keys = task.curves(scored[-1][1]) if scored else {}
    charts = (
        ("Loss", {"training": series("loss"), "validation": validated("loss")}, False),
        ("Validation", {name: validated(key) for name, key in keys.items()}, task.has_shares),
        ("Learning rate", {"learning rate": series("lr")}, False),
        ("Images per second", {"speed": series("images_per_second")}, False),
        ("Time spent waiting for data", {"wait": series("data_wait")}, True),
    )
    return pages.section(
        "Training",
        pages.facts({"updates": f"{metrics[-1]['step']:,}", **_speed(metrics)}),
        pages.columns(*(line_chart(title, lines, "Update", unit) for title, lines, unit in charts)),
    )


def _speed(metrics: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    steps = np.diff([0, *(line["step"] for line in metrics)])
    timed = [
        (count / line["images_per_second"], line["images_per_second"], line.get("data_wait", 0))
        for count, line in zip(steps, metrics)
        if count and line.get("images_per_second")
    ]
    if not timed:
        return {}
    times, speeds, waits = np.array(timed).T
    return {
        "images per second": f"{np.average(speeds, weights=times):,.0f}",
        "of the time waiting for data": f"{np.average(waits, weights=times):.1%}",
    }
