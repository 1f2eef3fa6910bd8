"""Asking a server again: after the wait that it names, or over a new connection.

obstore retries by itself for about two seconds. It ignores Retry-After, and shows no header of a
failed request, so `answer_to` asks for the same place to read them.
"""

from __future__ import annotations

import contextlib
import datetime
import email.message
import email.utils
import functools
import http.client
import itertools
import logging
import math
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

from headrace.storage.base import StorageError
from headrace.storage.relay import Method

log = logging.getLogger(__name__)

BUSY_STATUSES = (429, 503)
LONGEST_WAIT = 300
"""In seconds, over all the attempts at one request."""
GUESSED_WAITS = (1, 4, 16, 64)
"""For a server that is busy and does not say for how long."""


class ServerDown(StorageError):
    """Every retry has failed."""


class Busy(Exception):
    def __init__(self, status: int, headers: Any) -> None:
        self.status, self.seconds = status, asked_wait(headers)


class Reconnect(StorageError):
    """The client's region or credentials are out of date."""


def retried(method: Method) -> Method:
    """For a request of a `Store`."""

    @functools.wraps(method)
    def call(store: Any, *arguments: Any) -> Any:
        waited, guesses, has_reconnected = 0, iter(GUESSED_WAITS), False
        for attempt in itertools.count(1):
            try:
                return method(store, *arguments)
            except Reconnect:
                if has_reconnected:
                    raise
                has_reconnected = True
                store.disconnect()
            except Busy as busy:
                state = f"The server of {store.name} is busy (HTTP {busy.status})"
                if busy.seconds is None:
                    seconds = next(guesses, 0)
                else:
                    seconds = max(busy.seconds, attempt)  # or "0" would be asked again for ever
                    state += f" and asks for a wait of {busy.seconds:,} s"
                if not seconds or waited + seconds > LONGEST_WAIT:
                    raise ServerDown(
                        f"{state}. Headrace has waited {waited} s, and waits {LONGEST_WAIT} s at "
                        "most. Try again later."
                    ) from None
                if time.monotonic() >= store.busy_until:  # one line for all threads
                    store.busy_until = time.monotonic() + seconds
                    log.warning(f"{state}. Waiting {seconds} s.")
                _wait(seconds)
                waited += seconds

    return call  # type: ignore[return-value]


def _wait(seconds: int) -> None:
    for _ in range(seconds):
        if not threading.main_thread().is_alive():  # a fetching thread must not hold up the exit
            raise ServerDown("The program has ended.")
        time.sleep(1)


def asked_wait(headers: Any) -> int | None:
    """Seconds, from Retry-After or from the RateLimit header that the Hugging Face Hub sends."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return int(value)
    if until := _timestamp(value):  # by the server's clock, which ours may differ from
        return max(math.ceil(until - (_timestamp(headers.get("Date", "")) or time.time())), 0)
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(reset[1]) if reset else None


def _timestamp(http_date: str) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(http_date)
        return date.replace(tzinfo=date.tzinfo or datetime.timezone.utc).timestamp()
    return None


def answer_to(method: str, url: str, headers: Mapping[str, str]) -> tuple[int, Any]:
    """The status and the headers; or 0 and none.

    A write is asked for as a read, since without its body it could empty the object.
    """
    if method not in ("GET", "HEAD"):
        method, url = "GET", url.partition("?")[0]
    first_byte = {"Range": "bytes=0-0"} if method == "GET" else {}
    request = urllib.request.Request(url, headers=first_byte, method=method)
    for name, value in headers.items():
        request.add_unredirected_header(name, value)  # a token is for this host only
    try:
        answer = urllib.request.urlopen(request, timeout=10)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    except (OSError, http.client.HTTPException):
        return 0, email.message.Message()
    with answer:
        return answer.status, answer.headers
