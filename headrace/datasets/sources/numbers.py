"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from headrace.errors import DatasetError

LARGEST = float(np.finfo(np.float32).max)
"""Batches hold float32."""
GROUPING = " '\u2019\u00a0\u202f"
FORMS = {
    point: re.compile(
        rf"[-+\u2212]?(?=[{point}]?\d)"
        rf"(\d*|[1-9]\d{{0,2}}(?P<mark>[{other}{GROUPING}])\d{{3}}((?P=mark)\d{{3}})*)"
        rf"([{point}]\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, other in (".,", ",.")
}
"""By decimal mark. The other mark may separate thousands."""


def readings(text: str) -> dict[str, float]:
    """What the text means under each decimal mark that it allows."""
    return {
        point: float(
            re.sub(rf"[^-+\deE{point}]", "", text.replace("\u2212", "-")).replace(",", ".")
        )
        for point, form in FORMS.items()
        if form.fullmatch(text)
    }


def parse_numbers(
    texts: Sequence[str], place: Callable[[int], str], cure: str, point_is_usual: bool = True
) -> np.ndarray:
    """float64. `place` says where a text is, and `cure` what to do about one that is no number.

    1,234 and 1.234 are read with the decimal mark that the other texts show. If they show none,
    1.234 has a decimal point where that is usual, and otherwise either is an error.
    """
    meanings = {text: readings(text) for text in dict.fromkeys(texts)}
    shown = {point for each in meanings.values() if len(each) == 1 for point in each}
    values = {}
    for text, each in meanings.items():
        options = sorted(set(each.values()))
        if len(options) == 2 and len(shown) == 1:
            options = [each[min(shown)]]
        elif len(options) == 2 and not shown and point_is_usual and "." in text:
            options = [each["."]]
        if len(options) == 2:
            small, large = sorted(options, key=abs)
            raise DatasetError(
                f"{place(texts.index(text))} is '{text}', which could be {large:.0f} or {small}. "
                f"Write the numbers without thousands separators, or with four decimals ({text}0)."
            )
        if not options or abs(options[0]) > LARGEST:
            problem = f"'{text[:40]}', which is {'too large' if options else 'not a number'}"
            problem = problem if text else "blank"
            raise DatasetError(f"{place(texts.index(text))} is {problem}. {cure}")
        values[text] = options[0]
    return np.array([values[text] for text in texts], np.float64)


def target_names(count: int) -> list[str]:
    """For targets that have no titles."""
    return ["target"] if count == 1 else [f"target_{n + 1}" for n in range(count)]
