"""Labels that are numbers, and the `task` setting."""

import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import encode, multi_label_set, picture, table, write, write_shards
from PIL import Image

import headrace
from headrace import HeadraceError, open_dataset
from headrace.config.sections.data import DataSpec
from headrace.datasets.factory import Dataset, require_trainable
from headrace.datasets.sources.base import relabelled, with_labels, with_pixels
from headrace.datasets.sources.map_style import as_source

REGRESSION = {"task": "regression"}
PRICES = [-1.0, 0.1 + 0.2, 1234.5, 1e-7, 250000.0, 1 / 3]


def images(*paths):
    for number, path in enumerate(paths):
        write(Path("set", path), encode(picture(number, (24, 24))))


def priced(cells, header=("image", "price"), separator=","):
    images(*(f"p{n:03d}.jpg" for n in range(len(cells))))
    rows = [(f"p{n:03d}.jpg", *np.atleast_1d(each).tolist()) for n, each in enumerate(cells)]
    return write(Path("set/t.csv"), table([header, *rows], separator))


def values(split="train", path="set", **settings):
    source = open_dataset(path, split, **{**REGRESSION, **settings})
    assert source.task == "regression" and not source.multi_label
    assert source.labels.dtype == np.float64
    assert source.labels.shape == (len(source), len(source.classes))
    return source.labels.ravel().tolist()


@pytest.mark.parametrize(
    ("name", "text", "title"),
    [
        ("t.csv", "image,city,price\n" + "p{n}.jpg,Ely,{v}\n", "price"),
        ("t.csv", "image,target,rooms\n" + "p{n},{v},{n}\n", "target"),
        ("t.txt", "\n" + "p{n}.jpg   {v}  mono\n", "target"),
        ("t.jsonl", "\n" + '{{"file_name": "p{n}.jpg", "price": {v}}}\n', "price"),
    ],
)
def test_a_numeric_column_is_found_and_read_exactly(name, text, title):
    images(*(f"p{n}.jpg" for n in range(6)))
    header, _, row = text.partition("\n")
    rows = (row.format(n=n, v=value) for n, value in enumerate(PRICES))
    write(Path("set", name), header + "\n" + "".join(rows))
    assert values() == values(path=f"set/{name}") == PRICES
    assert open_dataset("set", **REGRESSION).classes == [title]


def test_several_targets_are_given_by_name_and_the_cache_knows_the_task():
    priced([(1.5, 2), (2.5, 4), (0.5, 9)], ("image", "price", "rooms"))
    assert open_dataset("set", label_column="price").classes == ["0.5", "1.5", "2.5"]
    assert values(label_column="price") == [1.5, 2.5, 0.5]
    assert values(label_column=["rooms", "price"]) == [2, 1.5, 4, 2.5, 9, 0.5]
    with pytest.raises(HeadraceError, match=r"column price.*rooms.*label_column"):
        values()
    with pytest.raises(HeadraceError, match="--task regression"):
        open_dataset("set", label_column=["price", "rooms"])


@pytest.mark.parametrize(
    ("separator", "cells", "meant"),
    [
        (";", ["1,5", "-0,25", "2,5E-03", "1,234"], [1.5, -0.25, 0.0025, 1.234]),
        (";", ["1.234,5", "250.000", "1\u00a0000,5", "7"], [1234.5, 250000, 1000.5, 7]),
        (";", ["1 234,567", "7"], [1234.567, 7]),
        (",", ["1,234", "1,234,567", "999"], [1234, 1234567, 999]),
        (",", ["1.234", "2.500", "+3", "\u22124"], [1.234, 2.5, 3, -4]),
        (";", ["1.234", "0.125", ".5"], [1.234, 0.125, 0.5]),
    ],
)
def test_numbers_as_spreadsheets_save_them(separator, cells, meant):
    priced(cells, separator=separator)
    assert values() == meant


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("", "blank"),
        *((each, "not a number") for each in ("n/a", "nan", "-inf", "1_0", "1,2,3", "-", "$5")),
        ("1e999", "too large"),
        ("1,234", "could be 1234 or 1.234.*thousands"),
        ("1.234", "could be 1234 or 1.234"),
    ],
)
def test_a_bad_cell_is_named(cell, problem):
    file = priced(["1", "2", cell, "4"], separator=";")
    write(file, "Houses\n\n" + file.read_text())
    with pytest.raises(HeadraceError, match=rf"t\.csv, row 6, column price is .*{problem}"):
        values()


def test_numbers_with_units_are_named_and_not_another_column():
    priced([("Ely", "5 kg"), ("York", "7 kg")], ("image", "city", "weight"))
    with pytest.raises(HeadraceError, match="row 2, column weight is '5 kg'"):
        values()


def test_rows_of_one_image_must_agree():
    file = priced([1, 2, 3])
    write(file, file.read_text() + "p001.jpg,2.0\n")
    assert values() == [1, 2, 3]
    write(file, file.read_text() + "p001.jpg,5\n")
    with pytest.raises(HeadraceError, match=r"p001\.jpg has 2\.0 in row 3 .* 5\.0 in row 6"):
        values()


@pytest.mark.parametrize(
    "tables",
    [
        {"train": "id,price\na,1\nb,2\n", "test": "id,price\nc,\n"},
        {"train": "id,price\na,1\nb,2\n", "test": "id,area\nc,70\n"},
        {"train": "id,price\na,1\nb,2\n", "test": "id\nc\n"},
        {"all": "id,price,split\na,1,train\nb,2,train\nc,,test\n"},
    ],
)
def test_a_test_set_with_no_targets_is_unlabelled(tables):
    images("a.jpg", "b.jpg", "c.jpg")
    for name, text in tables.items():
        write(Path(f"set/{name}.csv"), text)
    dataset = Dataset(DataSpec(data_path="set", **REGRESSION))
    assert dataset.splits == ["train"] and values() == [1, 2]
    assert [dataset.unlabelled().id(n) for n in range(len(dataset.unlabelled()))] == ["c"]


def test_numbers_in_folders_and_names_may_be_new_in_any_split():
    images("train/10/a.jpg", "train/2/b.jpg", "train/-0.5/c.jpg", "val/7/d.jpg", "test/e.jpg")
    write(Path("set/test.csv"), "image,age\ne.jpg,3.25\n")
    assert [values(split) for split in ("train", "val", "test")] == [[-0.5, 10, 2], [7], [3.25]]
    images("named/train/31_a.jpg", "named/train/4.5_b.jpg", "named/test/60_c.jpg")
    named = {"path": "set/named", "label_pattern": "^([^_]+)_"}
    assert [values(split, **named) for split in ("train", "test")] == [[31, 4.5], [60]]


def test_a_table_outranks_folders_that_are_no_numbers():
    images("ely/a.jpg", "york/b.jpg")
    with pytest.raises(HeadraceError, match=r"ely/a\.jpg is 'ely', which is not a number"):
        values()
    write(Path("set/prices.csv"), "image,price\na.jpg,5\nb.jpg,7.5\n")
    assert values() == [5, 7.5]


@pytest.mark.parametrize(
    "settings", [{"exclude_classes": "1"}, {"label_separator": "|"}, {"class_order": "1,2"}]
)
def test_a_setting_for_classes_is_refused(settings):
    priced([1, 2])
    with pytest.raises(HeadraceError, match=f"{next(iter(settings))} is for"):
        values(**settings)


def test_shards_of_class_numbers_hold_no_targets():
    with pytest.raises(HeadraceError, match="hold no targets"):
        values(path=write_shards(Path("set"), "webdataset"))


@pytest.mark.parametrize("in_processes", [False, True])
def test_batches_hold_float32_rows(in_processes):
    priced([(value, -n) for n, value in enumerate(PRICES)], ("image", "a", "b"))
    source = open_dataset("set", label_column="a,b", **REGRESSION)
    expected = torch.tensor([(value, -n) for n, value in enumerate(PRICES)], dtype=torch.float32)
    pipeline = (lambda image: image) if in_processes else headrace.get_preprocessing_pipeline(False)
    batches = headrace.Loader(source, pipeline, 4, workers=1)
    torch.testing.assert_close(torch.cat([rows for _, rows in batches]), expected, atol=0, rtol=0)
    torch.testing.assert_close(torch.from_numpy(source[1][1]), expected[1], atol=0, rtol=0)


def test_views_keep_the_task_and_fingerprints_cover_the_values():
    priced([(1.25, 2), (3, 4)], ("image", "a", "b"))
    source = open_dataset("set", label_column="a,b", **REGRESSION)
    swapped, nudged = (
        relabelled(source, ["b", "a"], [1, 0]),
        with_labels(source, source.labels + 1e-9),
    )
    views = [source.subset([1]), with_pixels(source, source.pixels), swapped, nudged]
    assert {view.task for view in views} == {"regression"}
    assert swapped.labels.tolist() == [[2, 1.25], [4, 3]]
    assert nudged.fingerprint()["labels"] != source.fingerprint()["labels"]


def test_holdouts_folds_and_groups_do_not_take_values_for_classes():
    priced([(n + 0.5, n // 4) for n in range(100)], ("image", "price", "street"))
    everything = [n + 0.5 for n in range(100)]

    def held(**settings):
        sides = [values(split, label_column="price", **settings) for split in ("train", "val")]
        assert sorted(sides[0] + sides[1]) == everything
        return sides[1]

    assert len(held(holdout=0.2, holdout_by="position")) == 20
    assert 10 <= len(held(holdout=0.2)) <= 30
    folds = [held(folds=4, fold=fold) for fold in range(4)]
    assert list(map(len, folds)) == [25] * 4 and sorted(np.concatenate(folds)) == everything
    for settings in ({"holdout": 0.2}, {"folds": 3}):
        streets = [value // 4 for value in held(group_column="street", **settings)]
        assert len(streets) == 4 * len(set(streets))


def test_check_gives_each_targets_range_and_copies_that_disagree(cli):
    priced([4, 1.5, 10, 7])
    write(Path("set/p003.jpg"), Path("set/p000.jpg").read_bytes())
    report = headrace.check("set", report="audit.html", **REGRESSION)
    assert (report["task"], report["multi_label"]) == ("regression", False)
    assert report["splits"]["train"]["targets"] == [
        {"name": "price", "count": 4, "min": 1.5, "median": 5.5, "max": 10}
    ]
    assert [finding["kind"] for finding in report["findings"]] == ["duplicate", "conflict"]
    assert values(drop_duplicates=True) == [4, 1.5, 10]
    out = cli("check", "set", "--task", "regression", "--chart", "c.png", "--samples", "s.png").out
    assert "price, median 5.5" in " ".join(out.split())
    assert all(np.asarray(Image.open(name)).std() > 10 for name in ("s.png", "c.png"))


def test_equal_values_leave_nothing_to_learn():
    priced([2, 2.0, 2])
    assert "nothing to learn" in headrace.check("set", **REGRESSION)["problems"][0]


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
def test_a_pack_remembers_the_task_and_every_bit(format):
    rows = [[value, -n] for n, value in enumerate(PRICES)]
    priced(rows, ("image", "a", "b"))
    packed = headrace.pack(
        "set", "p", format=format, shard_size=4, label_column="a,b", **REGRESSION
    )
    assert packed["metadata"]["format_version"] == 3
    source = open_dataset("p")
    assert (source.task, source.classes, source.labels.tolist()) == ("regression", ["a", "b"], rows)
    if format == "webdataset":
        with tarfile.open("p/train-000000.tar") as shard:
            assert json.load(shard.extractfile("000000001.json"))["targets"] == rows[1]
    else:
        assert struct.pack("<2d", *rows[1]) in Path("p/train-00000-of-00002").read_bytes()
    with pytest.raises(HeadraceError, match="regression targets"):
        open_dataset("p", task="classification")
    write(Path("p/metadata.json"), json.dumps({**packed["metadata"], "classes": ["a"]}))
    with pytest.raises(HeadraceError, match="a finite number for each of a"):
        open_dataset("p")


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        ([n % 4 / 3 for n in range(24)], "warnings"),
        ([1000 * (100 + 7 * min(n, 20)) for n in range(24)], "problems"),
        ([n % 12 for n in range(24)], None),
        ([n % 12 * 83 for n in range(24)], None),
        ([min(n, 20) for n in range(24)], None),
    ],
)
def test_classes_that_look_like_measurements_are_pointed_out(cells, verdict):
    priced(cells)
    report = headrace.check("set", audit=False)
    named = [key for key in ("warnings", "problems") if "--task regression" in str(report[key])]
    assert named == ([verdict] if verdict else []) and report["task"] == "classification"
    stated = headrace.check("set", audit=False, task="classification")
    assert stated["classes"] == report["classes"] and not stated["warnings"] + stated["problems"]
    require_trainable(open_dataset("set"), resuming=True)


@pytest.mark.parametrize("header", [("image", "price"), ("image", "target")])
@pytest.mark.parametrize("path", ["set", "set/t.csv"])
def test_values_that_never_repeat_point_to_regression_too(path, header):
    priced([n * 1.5 for n in range(24)], header)
    assert "--task regression" in headrace.check(path, holdout=0.2)["problems"][0]


def test_classification_and_multilabel_force_their_reading():
    priced(["a|b", "b", "a", ""], ("image", "label"))
    assert open_dataset("set", task="classification").classes == ["a", "a|b", "b"]
    priced(["['a', 'b']", "['b']", "['a']", "[]"], ("image", "label"))
    with pytest.raises(HeadraceError, match=r"one label for each image.*p000\.jpg has a, b"):
        open_dataset("set", task="classification")
    priced(["a", "b", "a", ""], ("image", "label"))
    source = open_dataset("set", task="multilabel")
    assert source.multi_label and source.labels.tolist() == [[1, 0], [0, 1], [1, 0], [0, 0]]


def test_stating_the_task_that_was_detected_changes_nothing(photos):
    for path in (photos, multi_label_set()):
        found = open_dataset(path)
        assert open_dataset(path, task=found.task).fingerprint() == found.fingerprint()
    assert np.array_equal(
        open_dataset(photos, task="multilabel").labels, np.eye(3)[open_dataset(photos).labels]
    )


@pytest.mark.parametrize(("task", "columns"), [("regression", 1), ("multilabel", 20)])
def test_generated_labels_suit_the_task(task, columns):
    config = headrace.load_config("finetune", data="generated", task=task, weights=None)
    _, labels = next(iter(headrace.get_data(config)))
    assert labels.dtype == torch.float32 and labels.shape[1:] == (columns,) and labels.std() > 0.1


class Measured(headrace.Source):
    def __init__(self):
        self.classes, self.labels = ["depth"], [0.5, -2]

    def read(self, indices):
        return [encode(picture(n)) for n in indices]


def test_a_callers_dataset_gives_its_numbers():
    spec = DataSpec(**REGRESSION)
    for labels in ([0.5, -2], [[0, 1], [1, 0]], torch.tensor([[0.25], [3]])):
        source = as_source([(picture(0), label) for label in labels], spec)
        assert source.labels.tolist() == np.reshape(np.asarray(labels), (2, -1)).tolist()
        assert source[1][1].dtype == np.float32 and as_source(source).task == "regression"
    source = as_source(as_source(Measured(), spec))
    assert (source.classes, source.labels.tolist()) == (["depth"], [[0.5], [-2]])
    with pytest.raises(HeadraceError, match=r"Sample 1 .* nan"):
        as_source([(picture(0), 1.0), (picture(1), float("nan"))], spec)
    with pytest.raises(HeadraceError, match="task='regression'"):
        as_source(Measured())


def test_an_image_folder_gives_its_folders_values_and_not_their_numbers():
    from torchvision.datasets import ImageFolder

    images("10/a.jpg", "2/b.jpg")
    assert as_source(ImageFolder("set"), DataSpec(**REGRESSION)).labels.tolist() == [[10], [2]]
