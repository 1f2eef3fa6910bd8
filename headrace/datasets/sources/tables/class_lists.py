"""Lists that give each class number a name, such as labels.txt."""

from __future__ import annotations

import re
from collections.abc import Collection

from headrace.datasets.sources.tables.table import LABEL_WORDS, Table, word

NAMES_NAME = re.compile(r"(?i)class|categor|label|names|name\.json|synset")
TITLE = re.compile(r"(?i)^#|:$|(?<![a-z])(class(es)?|categor(y|ies)|labels?|names)(?![a-z])")
NUMBERED_NAMES = (
    re.compile(r"(?P<number>\d+)[\s,;:|]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)[\s,;:|]+(?P<number>\d+)"),
)


def in_lines(text: str, labels: Collection[str]) -> list[tuple[str, str]]:
    """(number, name) pairs. A line is read whole, since a name may hold spaces and commas."""
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    lines = lines[1:] if lines and word(lines[0]) in LABEL_WORDS else lines
    for form in NUMBERED_NAMES:
        found = list(filter(None, map(form.fullmatch, lines)))
        numbers = {match["number"] for match in found}
        if len(numbers) >= max(len(lines) - 1, 2) and numbers & {"0", "1"}:
            return [(match["number"], match["name"]) for match in found]
    while lines and TITLE.search(lines[0]) and str(len(lines) - 1) not in labels:
        del lines[0]  # a title, since the labels need no more names than follow it
    return [(str(n), line) for n, line in enumerate(lines) if "0" in labels]


def in_table(table: Table, counts_from_0: bool) -> list[tuple[str, str]]:
    keys = [column for column in table.columns if all(map(str.isdecimal, column))]
    texts = [column for column in table.columns if not all(map(str.isdecimal, column))]
    if not keys and counts_from_0 and not table.names:
        texts = [[" ".join(cells).strip() for cells in zip(*table.columns)]]
        keys = [list(map(str, range(len(table))))]
    return list(zip(*keys, *texts)) if len(keys) == len(texts) == 1 else []
