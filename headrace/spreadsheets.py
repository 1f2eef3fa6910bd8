"""Cells of the CSV files that users open in a spreadsheet."""

from __future__ import annotations

from headrace.errors import printable

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def as_text(cell: str | float) -> str | float:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if not isinstance(cell, str):
        return cell
    is_risky = cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r", "\n"))
    return ("'" if is_risky else "") + printable(cell, lines=True)
