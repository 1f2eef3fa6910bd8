"""How the command line prints."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Sequence

from headrace.errors import printable

_INVISIBLE = re.compile(r"[\xa0\xad\u2000-\u200b\u202f\u2060\ufeff]")


def print_error(message: str, rank: int = 0) -> None:
    """A no-break space that was pasted into a path is spelt out, since it may be the cause."""
    text = _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], printable(message, lines=True))
    print(f"error{f' in process {rank}' if rank else ''}: {text}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> None:
    """`right` lists the columns that are aligned to the right."""
    texts = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*texts)]
    for row in texts:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths)]
        cells = (g + c if i in right else c + g for i, (c, g) in enumerate(zip(row, gaps)))
        print("  ".join(cells).rstrip())


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
