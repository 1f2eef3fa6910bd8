"""A run's folder. One launch at a time writes to it, and a kill at any moment leaves it usable."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch

from headrace.errors import HeadraceError, SettingsError, first_line
from headrace.files import replacing, write_text
from headrace.models.checkpoint import CorruptCheckpoint, read_checkpoint
from headrace.storage.mirror import Mirror

log = logging.getLogger(__name__)

RUNS = Path("runs")
MIRRORED = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "report.html",
    "checkpoints/last.pt",
    "checkpoints/best.pt",
)


class FolderTaken(SettingsError):
    """Another run has the folder."""


def holds_a_run(path: Path) -> bool:
    """A launch that failed before its first line or checkpoint left nothing to lose."""
    metrics = path / "metrics.jsonl"
    logged = metrics.is_file() and metrics.stat().st_size > 0
    return logged or (path / "summary.json").exists() or any(path.glob("checkpoints/*.pt"))


def newest_path(name: str) -> Path:
    """Of runs/NAME, runs/NAME-2 and so on, the last that holds a run; or else the first."""
    return _numbered(name, max(_newest_number(name), 1))


def unused_paths(name: str) -> Iterator[Path]:
    return (_numbered(name, number) for number in itertools.count(_newest_number(name) + 1))


def _numbered(name: str, number: int) -> Path:
    return RUNS / (name if number == 1 else f"{name}-{number}")


def _newest_number(name: str) -> int:
    found = (_run_number(path.name, name) for path in RUNS.glob("*") if holds_a_run(path))
    return max(found, default=0)


def _run_number(folder: str, name: str) -> int:
    suffix = folder[len(name) + 1 :] if folder.startswith(f"{name}-") else ""
    return 1 if folder == name else int(suffix) if suffix.isdecimal() else 0


class RunFolder:
    """Only rank 0 has one."""

    def __init__(self, path: Path, mirror: Mirror | None = None) -> None:
        """With a `mirror`, `path` is its copy, and each file is uploaded once it is written."""
        self.path, self._mirror = path, mirror
        self.last, self.best = path / "checkpoints" / "last.pt", path / "checkpoints" / "best.pt"
        self._metrics = path / "metrics.jsonl"

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[RunFolder]:
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self._mirror:
                for file in self._earlier():
                    file.unlink()
                self._mirror.download(MIRRORED)
            self.require_vacant(resume)
            for leftover in [*self.path.glob(".*.partial"), *self.last.parent.glob(".*.partial")]:
                leftover.unlink()
            yield self

    def require_vacant(self, resume: bool) -> None:
        if not resume and holds_a_run(self.path):
            raise FolderTaken(
                f"{self._mirror.url if self._mirror else self.path} already holds a run. Add "
                "--resume to carry it on, or choose another --run-dir."
            )
        # A run makes metrics.jsonl before these, so without it they are someone else's.
        theirs = [name for name in ("config.yaml", "report.html") if (self.path / name).exists()]
        if theirs and not self._metrics.exists() and not holds_a_run(self.path):
            raise SettingsError(
                f"The run would overwrite {self.path / theirs[0]}. Choose another --run-dir, "
                f"such as {self.path / 'run'}."
            )

    def latest_checkpoint(self) -> dict[str, Any] | None:
        files = [file for file in (self.last, *reversed(self._earlier())) if file.exists()]
        for file in files:
            with contextlib.suppress(CorruptCheckpoint):
                content = read_checkpoint(file)
                if file != self.last:
                    state = "corrupt" if self.last.exists() else "missing"
                    log.warning(f"{self.last} is {state}, so the run falls back to {file.name}.")
                return content
        if files or (self.path / "summary.json").exists():
            raise HeadraceError(
                f"{self.last} is corrupt or missing, and there is no sound checkpoint before it. "
                f"Start a new run in another --run-dir, with --weights {self.best} if that opens."
            )
        return None

    def best_score(self) -> tuple[dict[str, Any] | None, int, int]:
        """With its step and epoch. best.pt may be newer than the checkpoint being resumed."""
        try:
            content = read_checkpoint(self.best)
        except HeadraceError:
            return None, 0, 0
        return content["validation"], content["step"], content["epoch"]

    def save_last(self, content: Mapping[str, Any], previous_step: int | None, keep: int) -> None:
        """The old last.pt is kept under its step, unless that checkpoint has a file already, as
        it does after a fall-back."""
        with self._writing(), replacing(self._prepared(self.last)) as file:
            file.write(_serialised(content))
            if keep > 1 and previous_step is not None and self.last.exists():
                self._set_aside(self.last.with_name(f"step-{previous_step:09d}.pt"))
        self._publish(self._metrics, self.last)
        earlier = self._earlier()
        for file_to_drop in earlier[: max(len(earlier) - keep + 1, 0)]:
            file_to_drop.unlink()

    def save_best(self, content: Mapping[str, Any]) -> None:
        self._save(self.best, content)

    def amend(self, checkpoint: Path, **keys: Any) -> None:
        self._save(checkpoint, {**read_checkpoint(checkpoint), **keys})

    def _save(self, checkpoint: Path, content: Mapping[str, Any]) -> None:
        with self._writing(), replacing(self._prepared(checkpoint)) as file:
            file.write(_serialised(content))
        self._publish(checkpoint)

    def write(self, name: str, text: str) -> None:
        with self._writing():
            write_text(self.path / name, text)
        self._publish(self.path / name)

    def log(self, line: Mapping[str, Any]) -> None:
        with self._writing(), open(self._metrics, "a") as file:
            file.write(json.dumps(line) + "\n")

    def sync_metrics(self) -> None:
        """So that no checkpoint is ever ahead of the lines on the disk."""
        with self._writing(), open(self._metrics, "a") as file:
            os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        lines = []
        for text in self._metrics.read_bytes().splitlines() if self._metrics.exists() else []:
            with contextlib.suppress(ValueError):  # a kill can cut the last line
                lines.append(json.loads(text))
        return lines

    def begin(self, settings: str, logged_step: int) -> None:
        """Write config.yaml, and drop the lines of updates that are about to be taken again."""
        kept = (line for line in self.metrics() if line["step"] <= logged_step)
        self.write(self._metrics.name, "".join(json.dumps(line) + "\n" for line in kept))
        self.write("config.yaml", settings)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            with self._writing():
                if not _acquired(lock):
                    raise FolderTaken(
                        f"Another launch is writing to {self.path}. Stop it, or choose another "
                        "--run-dir."
                    )
        except NotImplementedError:
            log.warning(f"{self.path} cannot be locked, so launch only one run into it.")
        try:
            yield
        finally:
            lock.release()

    def _publish(self, *files: Path) -> None:
        for file in files:
            if self._mirror:
                self._mirror.upload(file)

    def _earlier(self) -> list[Path]:
        return sorted(self.last.parent.glob("step-*.pt"))

    def _prepared(self, file: Path) -> Path:
        file.parent.mkdir(exist_ok=True)
        return file

    def _set_aside(self, name: Path) -> None:
        if not name.exists():
            try:
                os.link(self.last, name)  # so that there is never a moment without a last.pt
            except OSError:
                os.replace(self.last, name)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = "Choose a writable --run-dir."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                cure = "Any earlier checkpoint is intact. Free some space, then add --resume."
            raise HeadraceError(
                f"Cannot write to {self.path}: {first_line(error)}. {cure}"
            ) from None


def _acquired(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire()
    except filelock.Timeout:
        return False
    return True


def _serialised(content: Mapping[str, Any]) -> memoryview:
    """Through memory, because torch reports a full disk as a puzzling error of its own."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()
