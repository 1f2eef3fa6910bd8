"""The IPUs, and the link between instances."""

import itertools
import os
import pickle
import time
import weakref
from pathlib import Path

PATIENCE_SECONDS = 40

attached = weakref.WeakKeyDictionary()
"""How many IPUs each attached executor holds."""
_meetings = itertools.count()


class Error(Exception):
    pass


def ipus():
    return int(os.environ.get("STANDIN_IPUS", "64"))


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= ipus() and num_ipus & (num_ipus - 1) == 0


def attach(executor, count):
    if sum(attached.values()) + count > ipus():
        raise Error(f"Failed to acquire {count} IPU(s)")
    attached[executor] = count


def meet(options, program, value=None):
    """Every instance's value. Instances must run the same programs in turn, or they hang."""
    index, count = options.Distributed.processId, options.Distributed.numProcesses
    if count == 1 or not options.joins_instances:
        return [value]
    folder, number = Path(os.environ["STANDIN_MEETING_PLACE"]), next(_meetings)
    files = [folder / f"{number}-{each}" for each in range(count)]
    files[index].with_suffix(".partial").write_bytes(pickle.dumps((program, value)))
    files[index].with_suffix(".partial").rename(files[index])
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not all(file.exists() for file in files):
        assert time.monotonic() < deadline, f"instance {index} would hang in {program}"
        time.sleep(0.002)
    programs, values = zip(*(pickle.loads(file.read_bytes()) for file in files))
    assert set(programs) == {program}, f"the instances would hang in {programs}"
    return values
