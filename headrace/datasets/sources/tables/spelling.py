"""Labels that a table spells in more than one way."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Collection, Iterable

from headrace.errors import some_of


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """For each label that differs from a commoner one only in letter case, that one.

    Where single letters differ so, as in an alphabet, case is what tells the classes apart.
    """
    counts = collections.Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
        usual.setdefault(label.casefold(), label)
    others = {label: usual[label.casefold()] for label in sorted({*counts} - {*usual.values()})}
    case_matters = len(usual) == 1 or any(sum(map(str.isalpha, each)) == 1 for each in others)
    return {} if case_matters else others


def note_on_respelling(usual: dict[str, str]) -> list[str]:
    pairs = some_of([f"{label!r} as {other!r}" for label, other in usual.items()], 3)
    return [f"Labels that differ only in letter case are one class: {pairs}."] * bool(usual)


def note_on_look_alikes(labels: Collection[str]) -> list[str]:
    spellings = collections.defaultdict(list)
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spellings[" ".join(plain.split())].append(repr(label))
    alike = [" and ".join(each) for each in spellings.values() if len(each) > 1]
    note = (
        f"These labels are spelt almost alike, and are separate classes: {some_of(alike, 3)}. "
        "If they are one, spell them the same."
    )
    return [note] if alike else []
