"""Finding the Poplar SDK's modules, and the IPUs."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

from headrace.errors import SettingsError, first_line

SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


def load(name: str = "poptorch") -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, AssertionError) as error:  # PopTorch asserts torch's version
        raise SettingsError(
            f"The IPU device needs {name}, which cannot be imported ({first_line(error)}). "
            "PopTorch comes with Graphcore's Poplar SDK, not from PyPI: source the SDK's enable "
            "script and install its poptorch wheel, as docs/ipu.md shows, or use --device cpu."
        ) from None


def is_installed(name: str = "poptorch") -> bool:
    try:
        return importlib.util.find_spec(name) is not None and bool(load(name))
    except SettingsError:
        return False


def reserved(ipus: int) -> int:
    """IPUs are handed out in powers of two."""
    return 1 << (ipus - 1).bit_length()


def has_ipus(count: int) -> bool:
    return bool(load().ipuHardwareIsAvailable(reserved(count)))


def is_simulated() -> bool:
    return any(os.environ.get(name, "0") not in ("", "0") for name in SIMULATOR_VARIABLES)
