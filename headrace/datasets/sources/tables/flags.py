"""Flags that say whether an image has a class: 1 and 0, 1 and -1, or with blank and uncertain."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.datasets.sources.numbers import readings
from headrace.datasets.sources.tables.table import TRUTHS

MINUS_ONE = ("-1", "-1.0", "-1,0", "\u22121")
UNSURE = ("?", "u", "uncertain", "unsure")
MEANINGS = {
    **TRUTHS,
    **dict.fromkeys(("y", "x", "+1", "1.00"), True),
    **dict.fromkeys(("n", "nan", "na", "n/a", "null", "0.00"), False),
}


def is_flag(cell: str) -> bool:
    return cell.lower() in MEANINGS or is_unsure(cell)


def is_unsure(cell: str) -> bool:
    return cell.lower() in (*MINUS_ONE, *UNSURE)


def is_denial(cell: str) -> bool:
    return cell.lower() in ("false", "no") or max(readings(cell).values(), default=1) <= 0


def read_flags(
    rows: Sequence[tuple[str, ...]], uncertain: str | None, file: object
) -> tuple[dict[tuple[str, ...], list[bool] | None], str]:
    """What each row means, or None if its image is to be left out; and a note on uncertain flags.

    -1 means absent where nothing else does, and otherwise uncertain.
    """
    meanings = {cell: MEANINGS.get(cell.lower()) for row in set(rows) for cell in row}
    if False not in meanings.values() and (len(rows[0]) > 1 or not uncertain):
        meanings.update({cell: False for cell in meanings if cell in MINUS_ONE})
    unsure = {cell for cell, meaning in meanings.items() if meaning is None}
    meanings.update(dict.fromkeys(unsure, uncertain == "present"))
    meant = {
        row: None if uncertain == "skip" and unsure & {*row} else [bool(meanings[c]) for c in row]
        for row in set(rows)
    }
    if not unsure:
        return meant, ""
    count = sum(not unsure.isdisjoint(row) for row in rows)
    fate = "are left out" if uncertain == "skip" else f"those count as {uncertain or 'absent'}"
    others = "" if uncertain else " To change that, set uncertain to present or skip."
    return meant, f"{count:,} rows of {file} have uncertain flags, and {fate}.{others}"
