"""Mistakes that a user can fix. Each message names the cause and the fix."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

# C0 and C1 codes, marks that reverse the direction of text, and undecodable bytes of file names.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class HeadraceError(Exception):
    """The command line prints one of these as a sentence, with no traceback."""


class SettingsError(HeadraceError, ValueError):
    """A setting, flag or recipe is wrong. Every process of a run meets the same one."""


class MissingExtra(HeadraceError, ImportError):
    """A feature needs a package that one of Headrace's extras installs."""


class DatasetError(HeadraceError):
    """A dataset is missing, corrupt or contradicts itself."""


class OverLimit(DatasetError):
    """A file would take more memory or disk than any sound one of its kind."""


class CorruptImage(DatasetError):
    """One image cannot be read or decoded. The rest of its dataset may be sound."""


DamagedImage = CorruptImage
"""Its released name, for programs that catch it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a space before it; or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def printable(text: object, lines: bool = False) -> str:
    """With control codes spelt out, so that a terminal shows them and does not obey them.

    With `lines`, line breaks are kept.
    """
    if lines:
        return "\n".join(map(printable, str(text).split("\n")))
    return _CONTROL_CODES.sub(lambda found: ascii(found[0])[1:-1], str(text))


def some_of(names: Iterable[object], most: int = 5) -> str:
    """A list that is short enough for a sentence."""
    texts = [str(name) for name in names]
    rest = len(texts) - most
    return ", ".join(texts[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    """For a noun whose plural takes an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote."""
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
