"""The labels that look wrong: their section of the report, and their review page."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.datasets.sources.base import Source, image_at
from headrace.datasets.sources.corrections import Corrections, Row, label_cells, label_columns
from headrace.datasets.sources.matching import Sample, samples_named
from headrace.errors import CorruptImage, counted, printable
from headrace.reports import pages, review
from headrace.reports.run.results import Results

PAGE, FILE = "review.html", "corrections.csv"
SHOWN = 30

Suspect = typing.Mapping[str, Any]


def by_split(suspects: Sequence[Suspect]) -> dict[str, list[Suspect]]:
    """For summary.json, where each of `suspects` has an index into the training set."""
    found: dict[str, list[Suspect]] = {}
    for each in suspects:
        key = "validation_suspects" if each.get("split") == "validation" else "suspects"
        found.setdefault(key, []).append(each)
    return found


def in_summary(summary: Mapping[str, Any]) -> list[Suspect]:
    both = [*summary.get("suspects", ()), *summary.get("validation_suspects", ())]
    return sorted(both, key=lambda each: each.get("rank", 0))


def verdict(suspects: Sequence[Suspect]) -> str:
    """Where the list stops being worth reading."""
    listed, likely = counted(len(suspects), "suspect label"), _likely(suspects)
    if likely == len(suspects):
        return f"There {'is' if likely == 1 else 'are'} {listed}."
    if not likely:
        return f"The {listed} probably only {'mark' if suspects[1:] else 'marks'} hard images."
    return f"Of {listed}, the first {likely:,} may well be wrong; the rest are mostly hard images."


def section(results: Results) -> str:
    pictures, found = [], _with_sources(results)
    for rank, (each, source) in enumerate(found[:SHOWN], 1):
        caption = f"#{rank} ", pages.bold(each["label"]), f", {_in_words(each)}"
        with contextlib.suppress(CorruptImage):
            image = image_at(source, each["index"])
            pictures.append(pages.picture(image, *caption, file=source.name(each["index"])))
    if not pictures:
        return ""
    how = (
        "Each training and validation image was judged by a linear probe that had not seen its "
        "label, which is in bold. These disagree the most, by doubt: "
        f"{results.trained.task.doubts_order}. {verdict(results.suspects)}"
    )
    if len(found) > SHOWN:
        how += f" summary.json lists {len(found) - SHOWN:,} more."
    fix = pages.paragraph("Correct them in ", pages.link(PAGE, PAGE), ", beside this report.")
    return pages.section("Suspect labels", pages.paragraph(how), fix, pages.gallery(pictures))


def review_page(results: Results, corrections: Corrections | None) -> str:
    """Its file keeps the run's own `corrections`, and so can take their place."""
    found, sources = _with_sources(results), _sources(results)
    earlier, origins = (dict(corrections.rows), corrections.origins) if corrections else ({}, {})
    named = samples_named((printable(each["id"]) for each, _ in found), sources)
    cards = []
    for each, source in found:
        split, index = each.get("split", "train"), each["index"]
        cells, name = label_cells(source, source.labels[index]), source.name(index)
        is_unique = len(named[printable(each["id"])]) == 1
        row = Row(each["id"], cells) if is_unique else Row(name, cells, split)
        is_decided = earlier.pop(Sample(origins.get(split) or split, name), None) is not None
        note = f"This {'training' if split == 'train' else split} image {_in_words(each)}."
        cards.append(review.Card(source, index, row, each.get("proposal", ()), note, is_decided))
    train = sources["train"]
    classes = () if train.label_kind == "numbers" else train.classes
    form = review.Form(label_columns(train), classes, train.label_kind)
    then = "Train as before, with the saved file:", f"--corrections {FILE}"
    likely = _likely([each for each, _ in found])
    return review.render("Suspect labels", form, cards, earlier.values(), FILE, then, likely)


def _likely(suspects: Sequence[Suspect]) -> int:
    return sum(each.get("likely", True) for each in suspects)


def _sources(results: Results) -> dict[str, Source]:
    scored = {name: source for name, (source, _) in results.scored.items()}
    return scored if results.training_set is None else {"train": results.training_set, **scored}


def _with_sources(results: Results) -> list[tuple[Suspect, Source]]:
    """Release 0.2 listed only training images, and a resumed run may do without validation."""
    sources = _sources(results)
    splits = ((each, each.get("split", "train")) for each in results.suspects)
    return [(each, sources[split]) for each, split in splits if split in sources]


def _in_words(suspect: Suspect) -> str:
    text = f"looks like {suspect['prediction']}"
    text += f" ({suspect['probability']:.0%})" if "probability" in suspect else ""
    return text + (f"; doubt {suspect['doubt']:.2f}" if "doubt" in suspect else "")
