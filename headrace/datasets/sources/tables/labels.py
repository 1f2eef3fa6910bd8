"""The labels that a table's cells give."""

from __future__ import annotations

import ast
import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.numbers import parse_numbers, readings, target_names
from headrace.datasets.sources.tables import flags
from headrace.datasets.sources.tables.json_records import choices_by_cell
from headrace.datasets.sources.tables.rows import MARKS
from headrace.datasets.sources.tables.table import NUMBER, TRUTHS, Table
from headrace.errors import DatasetError, some_of

PRINTED_LIST = re.compile(
    r"(?s)\[(.*)\]|(?:array|tensor)\(\[(.*)\](?:,\s*\w+=.*)?\)|\((.*)\)|\{([^:]*)\}|set\(\)"
)
SCALAR_TYPE = re.compile(r"np\.\w+\((.*?)\)(?=,|$)")
"""NumPy 2 prints a list's items as in np.int64(1)."""
ARRAY_ITEM = re.compile(r"-?[\d.]+|True|False")


class Labels(NamedTuple):
    rows: Sequence[tuple[str, ...]]
    """Each row's classes, or for regression its cells."""
    multi_label: bool = False
    classes: Sequence[str] = ()
    """In the order of one-hot columns, or of the targets."""
    note: str = ""
    column: str = "one-hot"
    titles: Sequence[str] = ()
    """Of the targets' columns."""
    skipped: Collection[int] = ()
    """Rows whose images are left out."""


def read_labels(table: Table, columns: Sequence[int], spec: DataSpec) -> Labels:
    kind, separator = spec.label_kind, spec.label_separator
    if kind == "numbers":
        titles = list(map(table.title, columns))
        if len({*columns}) < len(columns):
            raise DatasetError(f"label_column names a column twice: {some_of(titles)}. Drop one.")
        cells = list(zip(*(table.columns[n] for n in columns)))
        names = titles if table.names else target_names(len(titles))
        return Labels(cells, False, names, "", some_of(titles), titles)
    if len(columns) > 1:
        return _in_columns(table, columns, spec)
    if spec.data_version > 2:
        found = _one_flag(table, columns[0], spec) or _in_json(table, columns[0], separator)
        found = found or (None if separator == "never" else _row_of_flags(table, columns[0], spec))
        if found:
            return found._replace(multi_label=found.multi_label or kind == "flags")
    if spec.data_version > 1 and separator != "never":
        printed = _printed_lists(table, columns[0], separator, kind == "flags")
        if printed:
            return printed
    # In a list that spaces separate, words that also stand alone are labels.
    values, is_spaced = {*table.columns[columns[0]]}, table.separator not in ("", *MARKS)
    are_labels = is_spaced and spec.data_version > 2 and {*" ".join(values).split()} <= values
    labels = _in_cells(table, columns[0], separator, kind == "flags", are_labels)
    is_guess = labels.multi_label and labels.note  # and not a list, or a stated separator
    return (
        _in_cells(table, columns[0], "never") if is_guess and kind in ("class", "grade") else labels
    )


def read_targets(table: Table, labels: Labels, rows: Sequence[int]) -> list[tuple[float, ...]]:
    """The numbers in these rows."""

    def read(target: int, title: str) -> list[float]:
        return parse_numbers(
            [labels.rows[row][target] for row in rows],
            lambda n: f"In {table.file}, row {table.lines[rows[n]]}, column {title}",
            "Give it a number, remove the row, or choose another column with label_column.",
            point_is_usual=table.separator != ";",  # as saved where the decimal mark is a comma
        ).tolist()

    return list(zip(*itertools.starmap(read, enumerate(labels.titles))))


def without_denied(labels: Labels, table: Table, presence: int) -> Labels:
    """A row whose confidence is 0 says that its label is absent, as in Open Images."""
    cells = table.columns[presence]
    denying = {cell for cell in set(cells) if cell and flags.is_denial(cell)}
    rows = [() if cell in denying else own for cell, own in zip(cells, labels.rows)]
    doubted = (cell for cell in set(cells) if 0 < min(readings(cell).values(), default=1) < 0.5)
    if example := min(doubted, default=""):
        title = table.title(presence)
        note = f"Every label of {table.file} counts unless its {title} is 0, even at {example}."
        return labels._replace(rows=rows, note=note)
    return labels._replace(rows=rows)


def _in_columns(table: Table, chosen: Sequence[int], spec: DataSpec) -> Labels:
    """Flags, the words of one name, or one label each."""
    names, cells = [table.title(n) for n in chosen], list(zip(*(table.columns[n] for n in chosen)))
    values = [set(table.columns[n]) for n in chosen]
    odd = [sorted(value for value in each if not flags.is_flag(value)) for each in values]
    if not any(odd):
        is_placed = not table.names and not spec.label_column  # as in a vector
        names = list(map(str, range(len(chosen)))) if is_placed else names
        return _of_flags(cells, names, table, spec)
    if all(odd) and not table.names and table.separator not in MARKS and not spec.label_column:
        return Labels([(" ".join(row).strip(),) for row in cells], column=some_of(names))
    may_be_targets = spec.label_column and all(map(NUMBER.fullmatch, values[0] - {""}))
    if any((values[0] - {""}) & each for each in values[1:]) and not may_be_targets:
        rows = [tuple(dict.fromkeys(filter(None, row))) for row in cells]
        return Labels(rows, True, column=some_of(names))
    title, others = next((name, each) for name, each in zip(names, odd) if each)
    raise DatasetError(
        f"Several label columns are one-hot, but {title} of {table.file} holds "
        f"{some_of(others, 3)}. Give one label_column, or columns of 0 and 1. To predict numbers, "
        "give --task regression."
    )


def _of_flags(
    cells: Sequence[tuple[str, ...]], names: Sequence[str], table: Table, spec: DataSpec
) -> Labels:
    meant, note = flags.read_flags(cells, spec.uncertain, table.file)
    named = {row: tuple(itertools.compress(names, own or ())) for row, own in meant.items()}
    skipped = {number for number, row in enumerate(cells) if meant[row] is None}
    several = any(len(each) > 1 for each in named.values())
    return Labels([named[row] for row in cells], several, names, note, skipped=skipped)


def _one_flag(table: Table, number: int, spec: DataSpec) -> Labels | None:
    """One column is classes, such as -1, 0 and 1, unless it stands among flags that are uncertain
    or blank, or the user says what uncertain means."""

    def is_unsure(cells: Collection[str]) -> bool:
        return all(map(flags.is_flag, cells)) and any(map(flags.is_unsure, cells)) and "" in cells

    values = set(table.columns[number])
    if not all(map(flags.is_flag, values)):
        return None
    if not spec.uncertain and sum(is_unsure(set(cells)) for cells in table.columns) < 2:
        return None
    found = _of_flags([(cell,) for cell in table.columns[number]], ["1"], table, spec)
    rows = [own or ("0",) for own in found.rows]
    return found._replace(rows=rows, classes=(), column=table.title(number))


def _row_of_flags(table: Table, number: int, spec: DataSpec) -> Labels | None:
    """As in 1,0,1. Alone, 1,0 and 0,0 are numbers with a decimal comma."""
    values = set(table.columns[number])
    items = {value: tuple(re.split(r" *[,;|] *| +", value)) for value in values - {""}}
    widths = set(map(len, items.values()))
    known = (*TRUTHS, *flags.MINUS_ONE)
    are_flags = all(item.lower() in known for each in items.values() for item in each)
    if not are_flags or len(widths) != 1 or widths == {1} or values <= {"1,0", "0,0", ""}:
        return None
    cells = [items.get(cell, ()) for cell in table.columns[number]]
    found = _of_flags(cells, list(map(str, range(widths.pop()))), table, spec)
    return found._replace(column=table.title(number))


def _in_json(table: Table, number: int, separator: str | None) -> Labels | None:
    """Label Studio writes one choice as it is, and several as JSON. Other objects are refused."""
    values = set(table.columns[number])
    meant = choices_by_cell(values if separator != "never" else ())
    for value in sorted(value for value in meant if meant[value] is None and "{" in value):
        raise DatasetError(
            f"Column {table.title(number)} of {table.file} holds JSON that names no classes: "
            f"{value[:60]}. Choose another with label_column, or write each cell as a list."
        )
    lists = {value: tuple(dict.fromkeys(own)) for value, own in meant.items() if own is not None}
    items = (item for value, own in lists.items() for item in ([value] if "{" in value else own))
    are_flags = all(item.lower() in TRUTHS for item in items)
    if are_flags or any(value[:1] == "[" for value in values - lists.keys()):
        return None  # a vector, or as Python prints lists
    rows = [lists.get(cell, (cell,) if cell else ()) for cell in table.columns[number]]
    return Labels(rows, any(len(own) > 1 for own in lists.values()), column=table.title(number))


def _in_cells(
    table: Table, number: int, stated: str | None, is_multi: bool = False, has_words: bool = False
) -> Labels:
    values, note = set(table.columns[number]) - {""}, ""
    mark = _stated_mark(stated)
    if not mark and values and all(value[0] + value[-1] == "[]" for value in values):
        meant = {value: tuple(dict.fromkeys(_items(value[1:-1], ","))) for value in values}
    else:
        mark = mark or _separator(values, "labels" if is_multi or has_words else table.word(number))
        parts = {
            value: value.split(mark) if mark and mark != "never" else [value] for value in values
        }
        meant = {
            v: tuple(dict.fromkeys(filter(None, map(str.strip, each)))) for v, each in parts.items()
        }
        if not mark and len(values) > len({part for value in values for part in value.split()}):
            note = _one_class_note(table, max(values, key=len))
    meant[""] = ()
    several = is_multi or any(len(each) > 1 for each in meant.values())
    if several and mark and not stated and not is_multi:
        note = (
            f"The labels of {table.file} are split at '{mark}', so it is multi-label. If each "
            "cell is one class, set label_separator to never."
        )
    return Labels(
        [meant[value] for value in table.columns[number]], several, (), note, table.title(number)
    )


def _printed_lists(table: Table, number: int, stated: str | None, is_multi: bool) -> Labels | None:
    """If each cell is a list, an array, a tuple or a set, as Python, NumPy or torch prints it."""
    matches = {value: PRINTED_LIST.fullmatch(value) for value in set(table.columns[number]) - {""}}
    inner = {
        value: SCALAR_TYPE.sub(r"\1", "".join(filter(None, match.groups())))
        for value, match in matches.items()
        if match
    }
    is_list = any("[" in value or re.search("[,']", value) for value in inner)  # and not "(a)"
    if len(inner) < len(matches) or not is_list:
        return None
    mark, note = _stated_mark(stated), ""
    if any(re.search("^['\"]", text) for text in inner.values()) and not mark:
        mark = ","
    if not mark and not any("," in text for text in inner.values()):
        words = {word for text in inner.values() for word in text.split()}
        is_array = all(ARRAY_ITEM.fullmatch(word) for word in words)
        mark = " " if is_array else _separator(set(inner.values()), "labels")
        spaced = sorted(value for value, text in inner.items() if " " in text.strip())
        if spaced and not mark:
            note = _one_class_note(table, spaced[0])
    items = {
        value: [re.sub(r"^(\d+)\.$", r"\1", item) for item in _items(text, mark or ",")]
        for value, text in inner.items()
    }
    for value in (value for value in items if "..." in items[value]):
        raise DatasetError(
            f"{table.file} has the label {value[:40]}, which was cut short as it was printed. "
            "Write the table again, with each array as a list (tolist)."
        )
    widths = set(map(len, items.values()))
    are_flags = all(item.lower() in TRUTHS for each in items.values() for item in each)
    classes = list(map(str, range(max(widths)))) if are_flags and len(widths) == 1 else []
    if len(classes) > 1:  # a one-hot or multi-hot vector
        items = {v: [c for c, i in zip(classes, items[v]) if TRUTHS[i.lower()]] for v in items}
    meant = {value: tuple(dict.fromkeys(each)) for value, each in items.items()}
    several = is_multi or any(len(each) > 1 for each in meant.values())
    rows = [meant.get(value, ()) for value in table.columns[number]]
    return Labels(rows, several, classes if len(classes) > 1 else (), note, table.title(number))


def _items(text: str, mark: str) -> list[str]:
    """Items with quotes end at those, and others at `mark`."""
    gap = r"\s" if mark.isspace() else re.escape(mark)
    items = re.findall(rf"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^{gap},\s][^{gap}]*""", text)
    is_quoted = re.compile(r"""(['"]).*\1""").fullmatch
    texts = (
        ast.literal_eval(item) if "\\" in item and is_quoted(item) else item.strip("'\" ")
        for item in items
    )
    return list(filter(None, texts))


def _stated_mark(stated: str | None) -> str | None:
    return {"space": " ", "tab": "\t"}.get(stated or "", stated)


def _one_class_note(table: Table, example: str) -> str:
    return (
        f"Each label of {table.file}, such as '{example}', is read as one class. If its words are "
        "several labels, set label_separator to space."
    )


def _separator(values: Collection[str], title: str) -> str | None:
    """A mark separates labels if the parts turn up in other cells too."""
    if all(map(NUMBER.fullmatch, values)) and not title.endswith("s"):
        return None
    for mark in "|;, ":
        parts = collections.Counter(p.strip() for value in values for p in set(value.split(mark)))
        recur = sum(count > 1 for count in parts.values())
        if not any(mark in value for value in values):
            continue
        if mark in "|;" or (mark == "," and recur >= len(parts) / 4):
            return mark
        is_plural = title.endswith("s") and title not in ("class", "species", "diagnosis", "status")
        if mark == " " and (
            all(map(str.isdecimal, parts)) or (is_plural and len(values) > len(parts))
        ):
            return mark
    return None


def usual_spellings(labels: Iterable[str], notes: list[str]) -> dict[str, str]:
    """For each label that differs from a commoner one only in letter case, that one. It notes them.

    Where single letters differ so, as in an alphabet, case is what tells the classes apart.
    """
    counts = collections.Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
        usual.setdefault(label.casefold(), label)
    others = {label: usual[label.casefold()] for label in sorted({*counts} - {*usual.values()})}
    if not others or len(usual) == 1 or any(sum(map(str.isalpha, each)) == 1 for each in others):
        return {}
    pairs = some_of([f"{label!r} as {other!r}" for label, other in others.items()], 3)
    notes.append(f"Labels that differ only in letter case are one class: {pairs}.")
    return others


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
