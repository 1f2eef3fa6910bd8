"""The median time of a call, with a 99% confidence interval that assumes no distribution."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

Z_99 = 2.576
TIGHT = 0.02
"""An interval is tight when both its ends are within this share of the median."""
WARM_UP_CALLS = 3
WARM_UP_SHARE = LEAST_SHARE = 0.15
"""Of the time allowed. A burst of calls much shorter than that can be steady and yet untypical."""


class Latency(NamedTuple):
    seconds: float
    interval: tuple[float, float] | None
    """None if there are too few calls for one."""
    calls: int

    @property
    def is_tight(self) -> bool:
        ends = self.interval or (math.inf,)
        return all(abs(end - self.seconds) <= TIGHT * self.seconds for end in ends)


def summarise(times: Sequence[float]) -> Latency:
    """The number of times below the true median is binomial, which gives the ends' ranks."""
    ordered, count = sorted(times), len(times)
    rank = math.floor((count - Z_99 * math.sqrt(count)) / 2)
    interval = (ordered[rank - 1], ordered[-rank]) if rank >= 1 else None
    return Latency(statistics.median(ordered), interval, count)


def measure(
    call: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Latency:
    def timed() -> float:
        began = clock()
        call()
        return clock() - began

    warming = [timed()]
    spent = warming[0]
    while spent < (seconds if len(warming) < WARM_UP_CALLS else WARM_UP_SHARE * seconds):
        warming.append(timed())
        spent += warming[-1]

    times: list[float] = []
    spent, next_look = 0.0, LEAST_SHARE * seconds
    while spent < seconds:
        times.append(timed())
        spent += times[-1]
        if spent >= next_look:
            if summarise(times).is_tight:
                break
            next_look = 1.3 * spent  # each look is another chance to stop on a fluke
    return summarise(times)
