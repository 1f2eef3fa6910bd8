"""Cells of the CSV files that users open in a spreadsheet."""

from __future__ import annotations

from headrace.errors import printable

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def as_text(cell: str | float) -> str | float:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if not isinstance(cell, str):
        return cell
    return ("'" if _is_risky(cell) else "") + printable(cell, lines=True)


def from_text(cell: str) -> str:
    """Without the apostrophe that `as_text` gave it."""
    return cell[1:] if cell.startswith("'") and _is_risky(cell) else cell


def _is_risky(cell: str) -> bool:
    """Even behind apostrophes of its own, so that `from_text` can tell those from ours."""
    text = cell.lstrip("'")
    return text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
