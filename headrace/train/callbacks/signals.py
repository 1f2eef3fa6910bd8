"""Turning a request to stop into a flag that the loop reads between updates."""

from __future__ import annotations

import signal
import threading
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the run has saved its place."""


class Terminated(SystemExit):
    """Another signal, after the run has saved its place."""


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C. It may have come in the middle of an update, so nothing is saved."""


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            # None stands for a handler that was not installed from Python.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise Aborted
        self.signal_number = number
