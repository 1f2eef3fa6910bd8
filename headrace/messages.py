"""Showing Headrace's log on standard error, around any progress bar."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from headrace.errors import printable

LOADER_LOGGER = "headrace.datasets.loading.stream"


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
    """Other ranks log only corrupt images, which rank 0 does not see."""
    logger, handler = logging.getLogger("headrace"), _Handler()
    handler.addFilter(lambda record: rank == 0 or record.name.startswith(LOADER_LOGGER))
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
