"""Packages that only some features need."""

from __future__ import annotations

import importlib
from typing import Any

from headrace.errors import MissingExtra, first_line


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`module`, or an error that names its extra. `purpose` opens the sentence: "Reading HEIC"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        state = "is not installed" if absent else f"does not import ({first_line(error)})"
        raise MissingExtra(
            f"{purpose} needs {package}, which {state}. Run `{install_command(extra)}`.",
            name=package,
        ) from error


def install_command(extra: str) -> str:
    return f"pip install 'headrace[{extra}]'"
