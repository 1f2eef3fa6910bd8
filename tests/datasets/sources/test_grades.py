"""Classes in order, for `task: ordinal`."""

from pathlib import Path

import pytest
from datasets_for_tests import encode, picture, table, write

import headrace
from headrace import HeadraceError, open_dataset
from headrace.config.sections.data import DataSpec
from headrace.datasets.sources.map_style import as_source

WORDS = ["none", "mild", "severe"]


def graded(*names, splits=("train", "val")):
    for n, name in enumerate(names):
        for split in splits:
            write(Path("set", split, name, "a.jpg"), encode(picture([n, len(split)])))


def folders_by_label(source):
    assert source.task == "ordinal" and not source.multi_label
    pairs = {int(label): Path(source.name(n)).parent.name for n, label in enumerate(source.labels)}
    assert all(source.classes[label] == name for label, name in pairs.items())
    return source.classes


def test_numbers_order_themselves_in_every_split():
    graded("10", "-1.5")
    graded("2", "-3", splits=["train"])
    for split in ("train", "val"):
        source = open_dataset("set", split, task="ordinal")
        assert folders_by_label(source.subset([0])) == ["-3", "-1.5", "2", "10"]


def test_two_spellings_of_a_number_are_one_grade():
    cells = ["1", "1.0", "0,5", "-1"]
    for n in range(4):
        write(Path(f"set/p{n}.jpg"), encode(picture(n)))
    write(Path("set/t.csv"), table([("id", "grade"), *((f"p{n}", c) for n, c in enumerate(cells))]))
    assert open_dataset("set", task="ordinal").labels.tolist() == [2, 2, 1, 0]


@pytest.mark.parametrize("order", [WORDS, "none, mild,severe"])
def test_words_follow_class_order(order):
    graded(*WORDS)
    for split in ("train", "val"):
        source = open_dataset("set", split, task="ordinal", class_order=order)
        assert folders_by_label(source) == WORDS
    source = open_dataset("set", task="ordinal", class_order=order, exclude_classes="mild")
    assert folders_by_label(source) == ["none", "severe"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--class-order.*mild, none, severe"),
        ({"class_order": "none,mild"}, "lacks 'severe'"),
        ({"class_order": "none,mild,sever"}, "Did you mean 'severe'"),
        ({"class_order": "none,mild,none,severe"}, "'none' twice"),
        ({"class_order": WORDS, "task": "auto"}, "--task ordinal"),
        ({"class_order": WORDS, "task": "classification"}, "--task ordinal"),
    ],
)
def test_an_order_that_does_not_fit_is_an_error(settings, message):
    graded(*WORDS)
    with pytest.raises(HeadraceError, match=message):
        open_dataset("set", **{"task": "ordinal", **settings})


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
def test_a_pack_remembers_the_order(format):
    graded(*WORDS)
    packed = headrace.pack("set", "p", format=format, task="ordinal", class_order=WORDS)
    assert packed["metadata"]["format_version"] == 3
    for settings in ({}, {"task": "ordinal"}):
        source = open_dataset("p", "val", **settings)
        assert (source.task, source.classes) == ("ordinal", WORDS)
        assert source.labels.tolist() == [1, 0, 2]
    assert headrace.check("p")["task"] == "ordinal"
    assert open_dataset("p", task="classification").task == "classification"


def test_minus_one_is_a_grade_in_parquet():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = {"image": [encode(picture(0))] * 3, "label": [1, -1, 0]}
    parquet.write_table(arrow.table(rows), "train.parquet")
    assert open_dataset("train.parquet", task="ordinal").labels.tolist() == [2, 0, 1]


def test_generated_data_and_a_callers_dataset_have_grades():
    source = open_dataset(".", data="generated", task="ordinal", class_order=WORDS)
    assert (source.task, source.classes) == ("ordinal", WORDS)
    source = as_source([(picture(0), n) for n in (10, 2)], DataSpec(task="ordinal"))
    assert source.task == "ordinal" and source.labels.tolist() == [10, 2]
