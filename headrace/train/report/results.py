"""The scores, as a whole and by class."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from headrace import pages
from headrace.models import metrics
from headrace.train import scores as wording
from headrace.train.report.evidence import Evidence, Split

CONFUSED_PAIRS = 12
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
CLASSES_AT_A_GLANCE = 20


def headlines(evidence: Evidence) -> str:
    if not evidence.splits:
        return pages.notice("This run was not validated, so how good the model is is not known.")
    return pages.join(*(_headline(evidence, split) for split in evidence.splits))


def by_class(evidence: Evidence) -> str:
    """A second split's classes are folded away."""
    splits = evidence.splits
    return pages.join(
        *(_classes(split, evidence.names) for split in splits[:1]),
        *(
            pages.details(f"The {split.name} split by class", _classes(split, evidence.names))
            for split in splits[1:]
        ),
    )


def _headline(evidence: Evidence, split: Split) -> str:
    summary = split.summary
    chose = evidence.chose_epoch and split.name == "validation"
    if wording.is_multi_label(summary):
        name, value = f"mAP, {summary['samples']:,} images", summary["mean_average_precision"]
        baseline = {"mAP by chance": f"{summary['chance_average_precision']:.1%}"}
    else:
        name = f"top-1, {summary['top1_correct']:,} of {summary['samples']:,}"
        value = summary["top1"]
        baseline = {"by always answering the largest class": f"{summary['largest_class_top1']:.1%}"}
    name += f" ({summary['skipped']:,} skipped)" if summary["skipped"] else ""
    facts = {
        name + ", which also chose the epoch" * chose: f"{value:.1%}",
        "95% confidence interval": wording.describe_interval(summary),
        **({"top-5": f"{summary['top5']:.1%}"} if wording.shows_top5(summary) else {}),
        **wording.other_scores(summary),
        **baseline,
    }
    warnings = wording.warnings_about(summary)
    if split.name == "validation":
        warnings[:0] = evidence.cautions
    if split.name == "training":
        warnings.insert(0, "The model trained on these images, so it will score less on new ones.")
    return pages.section(
        f"{split.name.capitalize()} split",
        pages.facts(facts),
        *map(pages.notice, warnings),
        pages.paragraph(wording.CHOSE_EPOCH) if chose else "",
    )


def _classes(split: Split, names: Sequence[str]) -> str:
    headings, *rows = wording.class_table(split.summary)
    table = pages.table(headings, rows, right=range(1, len(headings)))
    beside = _confusions(split, names) if split.scores.probabilities is None else _thresholds(split)
    return pages.join(
        pages.columns(pages.section("Each class, worst first", table), beside),
        _spread(split) if len(rows) > CLASSES_AT_A_GLANCE else "",
    )


def _spread(split: Split) -> str:
    from headrace.pages.charts import line_chart

    scores = sorted(row["f1"] for row in split.summary["per_class"] if row["samples"])
    points = list(enumerate(scores, 1))
    return line_chart("F1 across classes", {"F1": points}, "Classes, worst to best", True)


def _confusions(split: Split, names: Sequence[str]) -> str:
    rows, wrong = split.scores.rows, ~split.scores.rows["top1"]
    pairs = zip(split.scores.labels[wrong].tolist(), rows["prediction"][wrong].tolist())
    common = collections.Counter(pairs).most_common(CONFUSED_PAIRS)
    cells = [(names[label], names[said], f"{count:,}") for (label, said), count in common]
    table = pages.table(("Labelled", "Predicted", "Images"), cells, right=[2])
    return pages.section("Most confused pairs", table)


def _thresholds(split: Split) -> str:
    scores, rows = split.scores, []
    assert scores.probabilities is not None
    for threshold in sorted({*THRESHOLDS, scores.threshold}):
        found = metrics.at_threshold(scores.labels, scores.probabilities, threshold)
        cells = [f"{threshold:g}", *(f"{value:.1%}" for value in found)]
        rows.append(list(map(pages.bold, cells)) if threshold == scores.threshold else cells)
    headings = "Threshold", "Precision", "Recall", "Micro F1", "Macro F1"
    return pages.section(
        "Other thresholds",
        pages.table(headings, rows, right=range(1, 5)),
        pages.paragraph(
            "Choose one with ",
            pages.code("--threshold"),
            ". One that is chosen on these images scores a little less on others.",
        ),
    )
