"""How the command line prints."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence

from headrace.errors import printable

LOADING = "headrace.datasets.loading.stream"
_INVISIBLE = re.compile(r"[\xa0\xad\u2000-\u200b\u202f\u2060\ufeff]")


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage(), lines=True)
        if record.levelno >= logging.WARNING:
            if text in self._warned:
                return
            self._warned.add(text)
            text = f"warning: {text}"
        bars = sys.modules.get("tqdm")
        (bars.tqdm.write if bars else print)(text, file=sys.stderr)


@contextlib.contextmanager
def logging_to_stderr(rank: int) -> Iterator[None]:
    """Other ranks speak only of corrupt images, which rank 0 does not see."""
    logger, handler = logging.getLogger("headrace"), _Handler()
    handler.addFilter(lambda record: rank == 0 or record.name.startswith(LOADING))
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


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
