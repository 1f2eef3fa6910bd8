"""Standard output and error that cannot end a run, as when Ctrl-C has already killed `tee`."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast


class GuardedStream:
    """Drops what cannot be written, and remembers why."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process started with it closed
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if self._is_open:
            self._attempt("flush")

    def isatty(self) -> bool:
        return self._is_open and cast(TextIO, self._stream).isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _is_open(self) -> bool:
        return self._stream is not None and not getattr(self._stream, "closed", False)

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if not self._is_open:
                raise OSError(errno.EBADF, "It is closed")
            getattr(self._stream, method)(*arguments)
        except OSError as error:
            self.failure = self.failure or error


@contextlib.contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Inside, no print, log line or progress bar raises. Gives standard output."""
    _occupy_closed_descriptors()
    output: Any = GuardedStream(sys.stdout)
    errors: Any = GuardedStream(sys.stderr)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield output


def discard_unwritable() -> None:
    """For a process that is ending: Python would try these again, and exit with status 120."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            if not stream.closed:
                stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _occupy_closed_descriptors() -> None:
    """Or the next file to be opened would get descriptor 2, and native code's warnings with it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
