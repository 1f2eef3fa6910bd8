"""Requests from a forked process, such as a loader's worker.

obstore's threads do not survive a fork, and it then waits for ever. So a forked process hands its
requests to a fresh one, which ends with it.
"""

from __future__ import annotations

import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from headrace.errors import HeadraceError
from headrace.storage.base import StorageError

Method = TypeVar("Method", bound="Callable[..., Any]")

_FIRST_PROCESS = os.getpid()


def fork_safe(method: Method) -> Method:
    @functools.wraps(method)
    def call(store: Any, *arguments: Any) -> Any:
        if os.getpid() == _FIRST_PROCESS:
            return method(store, *arguments)
        helper, lock = _helper(os.getpid())
        assert helper.stdin and helper.stdout
        try:
            with lock:
                pickle.dump((store, method.__name__, arguments), helper.stdin)
                helper.stdin.flush()
                answer = pickle.load(helper.stdout)
        except (EOFError, BrokenPipeError):
            raise StorageError(f"The process that reads {store.name} was killed.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    return call  # type: ignore[return-value]


@functools.lru_cache(maxsize=None)
def _helper(process: int) -> tuple[subprocess.Popen[bytes], threading.Lock]:
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, start_new_session=True, **pipes), threading.Lock()


def serve() -> None:
    stores: dict[str, Any] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        store, method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(stores.setdefault(store.top, store), method)(*arguments)
        except (HeadraceError, OSError) as error:
            answer = error
        if method == "get" and isinstance(answer, tuple):  # a memoryview does not pickle
            answer = bytes(answer[0]), answer[1]
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
