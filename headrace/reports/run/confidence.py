"""How far the model's confidence can be trusted, and what `min_precision` would answer."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.evaluation.abstention import USUAL_PRECISIONS, Level, PrecisionNotShown, level_for
from headrace.reports import pages
from headrace.reports.run.results import Results


def section(results: Results) -> str:
    from headrace.reports.pages.charts import share_chart

    task, calibration = results.trained.task, results.calibration
    plots = task.confidence_plots(results.splits[0].scores) if results.splits else []
    if not plots and not calibration.levels:
        return ""
    return pages.section(
        "Confidence",
        pages.columns(*(share_chart(*plot) for plot in plots)),
        _cuts(calibration.levels, calibration.temperature) if calibration.levels else "",
    )


def _cuts(levels: Sequence[Level], temperature: float) -> str:
    rows, total, limit = [], levels[-1]["answered"], ""
    for precision in USUAL_PRECISIONS:
        try:
            level = level_for(levels, precision)
        except PrecisionNotShown as error:
            limit = str(error)
            break
        shares = (
            level["confidence"],
            level["answered"] / total,
            level["correct"] / level["answered"],
        )
        rows.append([f"{precision:g}", *(f"{share:.1%}" for share in shares)])
    headings = "--min-precision", "Confidence needed", "Answered", "Right"
    return pages.join(
        pages.paragraph(
            f"The temperature, {temperature:.2f}, and the cuts were fitted on {total:,} held-out "
            "images. A cut keeps a margin for so few."
        ),
        pages.table(headings, rows, range(1, 4)) if rows else "",
        pages.paragraph(limit) if limit else "",
    )
