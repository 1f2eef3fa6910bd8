"""Which folder a launch writes to, and keeping other launches out of it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from headrace.backends.distributed.cluster import Cluster
from headrace.storage import is_url
from headrace.storage.mirror import Mirror
from headrace.train.checkpoint.run_folder import (
    FolderTaken,
    RunFolder,
    holds_a_run,
    newest_path,
    unused_paths,
)


class RunLock(contextlib.ExitStack):
    """A folder that holds a run is locked at once. A new one is made only by `acquire`, once the
    run is known to be possible."""

    def __init__(self, run_dir: str | None, name: str, resume: bool, cluster: Cluster) -> None:
        super().__init__()
        self._cluster, self._resume = cluster, resume
        self.folder: RunFolder | None = None
        """On rank 0, once it is locked."""
        named = run_dir or (resume and newest_path(name))
        self._others = iter(()) if named else unused_paths(name)
        self._mirror = Mirror(str(named)) if is_url(named) else None
        self.path = cluster.broadcast(
            self._mirror.path if self._mirror else Path(named or next(self._others))
        )

    @property
    def name(self) -> str:
        """The folder's absolute path, or its URL."""
        return self._mirror.url if self._mirror else str(self.path.absolute())

    def latest_checkpoint(self) -> dict[str, Any] | None:
        if self._cluster.rank == 0 and (self._mirror or holds_a_run(self.path)):
            self._lock(self._resume)
        return self._cluster.broadcast(self.folder.latest_checkpoint() if self.folder else None)

    def acquire(self) -> str:
        if self._cluster.rank == 0 and not self.folder:
            self._lock(resume=False)
        self.path = self._cluster.broadcast(self.path)
        return self.name

    def _lock(self, resume: bool) -> None:
        """A launch that named no folder moves on to the next, if another has just taken this."""
        while not self.folder:
            try:
                self.folder = self.enter_context(RunFolder(self.path, self._mirror).opened(resume))
            except FolderTaken:
                following = next(self._others, None)
                if following is None:
                    raise
                self.path = following
