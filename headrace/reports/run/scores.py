"""The scores, as a whole and in the sections that the task names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace.reports import pages
from headrace.reports.run.results import Results, Split
from headrace.tasks.base import Curve, Scatter, Section, Task, warnings_about

CHOSE_EPOCH = (
    "The validation images also chose the best epoch, so their score is a little too high. A test "
    "split gives an unbiased one."
)


def headlines(results: Results) -> str:
    if not results.splits:
        return pages.notice("This run was not validated, so how good the model is is not known.")
    return pages.join(*(_headline(results, split) for split in results.splits))


def before_and_after(task: Task, continued: Mapping[str, Any]) -> str:
    before, after = (task.describe(continued[when]) for when in ("before", "after"))
    return (
        f"On the validation images with no new class, {continued['run']} had {before} before, and "
        f"this run has {after} after."
    )


def earlier_run(results: Results) -> str:
    if not results.continued:
        return ""
    text = before_and_after(results.trained.task, results.continued)
    return pages.section("Before and after", pages.paragraph(text))


def breakdowns(results: Results) -> str:
    """A second split's are folded away."""
    first, others = results.splits[:1], results.splits[1:]
    folded = (
        pages.details(f"The {split.name} split in detail", _sections(split)) for split in others
    )
    return pages.join(*map(_sections, first), *folded)


def _headline(results: Results, split: Split) -> str:
    task, summary = results.trained.task, split.summary
    chose = results.chose_epoch and split.name == "validation"
    name = f"{task.title}, {task.counts(summary)}"
    name += f" ({summary['skipped']:,} skipped)" if summary["skipped"] else ""
    name += ", which also chose the epoch" if chose else ""
    facts = {
        name: task.format(summary[task.metric]),
        "95% confidence interval": task.interval(summary),
        **task.details(summary),
        **task.baselines(summary),
    }
    warnings = warnings_about(task, summary)
    if split.name == "validation":
        warnings[:0] = results.cautions
    if split.name == "training":
        warnings.insert(0, "The model trained on these images, so it will score less on new ones.")
    return pages.section(
        f"{split.name.capitalize()} split",
        pages.facts(facts),
        *map(pages.notice, warnings),
        pages.paragraph(CHOSE_EPOCH) if chose else "",
    )


def _sections(split: Split) -> str:
    task = split.scores.task
    return pages.columns(
        *map(_drawn, [task.breakdown(split.summary), *task.sections(split.scores)])
    )


def _drawn(section: Section) -> str:
    from headrace.reports.pages.charts import line_chart, scatter_chart

    if isinstance(section, Scatter):
        return scatter_chart(*section)
    if isinstance(section, Curve):
        points = {section.title: list(enumerate(section.shares, 1))}
        return line_chart(section.title, points, section.axis, percent=True)
    rows = [
        [*map(pages.bold, row)] if i == section.bold_row else row
        for i, row in enumerate(section.rows)
    ]
    table = pages.table(section.headings, rows, range(section.text_columns, len(section.headings)))
    return pages.section(
        section.title, table, pages.paragraph(section.note) if section.note else ""
    )
