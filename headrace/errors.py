"""Mistakes that a user can fix. Each message names the cause and the cure."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class HeadraceError(Exception):
    """The command line prints one of these as a sentence, with no traceback."""


class SettingsError(HeadraceError, ValueError):
    """A setting, flag or recipe is wrong. Every process of a run meets the same one."""


class DatasetError(HeadraceError):
    """A dataset is missing, corrupt or contradicts itself."""


class CorruptImage(DatasetError):
    """One image cannot be read or decoded. The rest of its dataset may be sound."""


DamagedImage = CorruptImage
"""Its released name, for programs that catch it."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known name, with a space before it; or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{prefix}{nearest[0]}'?" if nearest else ""


def some_of(names: Iterable[object], most: int = 5) -> str:
    """A list that is short enough for a sentence."""
    texts = [str(name) for name in names]
    rest = len(texts) - most
    return ", ".join(texts[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote."""
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
