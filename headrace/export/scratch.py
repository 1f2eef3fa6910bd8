"""An export's temporary folders.

Each is locked while it is in use, and a lock ends with its process, however that ends. So the next
export can tell what a killed one left from what a running one needs.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.errors import HeadraceError, first_line
from headrace.storage.cache_folder import WRITE_FAULTS

PREFIX = "headrace-export-scratch-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A failure inside it that comes from a lack of space is reported as that."""
    with contextlib.ExitStack() as cleanup:
        try:
            _remove_abandoned()
            folder = _new_locked_folder(cleanup)
        except OSError as error:
            raise _cannot_write("a temporary folder", first_line(error)) from None
        try:
            yield folder
        except Exception as error:
            cause = error.__cause__ if isinstance(error, HeadraceError) else error
            if cause:
                require_space(folder, str(cause))
            raise


def require_space(folder: Path, failure: str) -> None:
    """Raise if a lack of space explains a failure, of which a runtime or a compiler gives only
    text. Some do not name the cause, and some leave a cut file and say nothing."""
    causes = [*map(os.strerror, WRITE_FAULTS), str(signal.strsignal(signal.SIGXFSZ))]
    cause = next((each for each in causes if each in failure), None)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    try:
        if any(file.is_file() and file.stat().st_size == limit for file in folder.rglob("*")):
            cause = os.strerror(errno.EFBIG)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(1 << 16))
    except OSError as error:
        cause = cause or (first_line(error) if error.errno in WRITE_FAULTS else None)
    if cause:
        raise _cannot_write(folder.parent, cause) from None


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Whether the lock was taken. Some network file systems have no locks for folders."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


def _new_locked_folder(cleanup: contextlib.ExitStack) -> Path:
    while True:  # until it is locked, another export may take it for an abandoned one
        folder = Path(tempfile.gettempdir(), PREFIX + secrets.token_urlsafe(8))
        cleanup.callback(_remove, folder, os.getpid())  # first, as a signal may come at any line
        os.mkdir(folder, 0o700)
        with contextlib.suppress(FileNotFoundError):
            cleanup.enter_context(locked(folder))
        if folder.exists():
            return folder


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # a forked child's exit must not take its parent's folder
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), locked(folder, wait=False) as is_abandoned:
            if is_abandoned and folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder)


def _cannot_write(place: object, cause: str) -> HeadraceError:
    return HeadraceError(
        f"Cannot write the export's working files to {place}: {cause}. Free some space there, "
        "set TMPDIR to a folder on another disk, or raise the limit on file size (ulimit -f)."
    )
