"""A table of corrections overrides a dataset's labels, and changes nothing else."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import (
    CLASSES,
    encode,
    multi_label_set,
    picture,
    table,
    write,
    write_folder,
    write_parquet,
    write_shards,
)
from runs_for_tests import StopAt, assert_same_run, quick, read

import headrace
from headrace.errors import DatasetError, SettingsError
from headrace.spreadsheets import as_text


def fixes(*rows, header=("image", "label")):
    return write(Path("fixes.csv"), table([map(as_text, row) for row in (header, *rows)]))


def labels_of(source):
    return {source.name(n): source.label_text(source.labels[n]) for n in range(len(source))}


MAKERS = {
    "folder": lambda: write_folder(Path("set")),
    "webdataset": lambda: write_shards(Path("set"), "webdataset"),
    "tfrecord": lambda: write_shards(Path("set"), "tfrecord"),
    "parquet": lambda: write_parquet(Path("set"), train=12),
    "zip": lambda: shutil.make_archive("set", "zip", write_folder(Path("files"))),
}


@pytest.mark.parametrize("naming", ["id", "name"])
@pytest.mark.parametrize("format", MAKERS)
def test_labels_are_changed_added_and_left_out_in_any_format(format, naming, caplog):
    path = MAKERS[format]()
    plain = headrace.open_dataset(path)
    called, last = getattr(plain, naming), plain.classes[-1]
    file = fixes((called(0), last), (called(1), ""), (called(2), "=new"))
    expected = {**labels_of(plain), plain.name(0): last, plain.name(2): "=new"}
    del expected[plain.name(1)]
    found = headrace.open_dataset(path, corrections=file)
    assert labels_of(found) == expected
    assert found[1][0] == plain[2][0]
    assert "add the class '=new'" in caplog.text


@pytest.mark.parametrize("split", [{"holdout": 0.3}, {"folds": 3}])
def test_no_image_changes_sides(split):
    path = write_folder(Path("set"), train=30)
    before = [headrace.open_dataset(path, name, **split) for name in ("train", "val")]
    rows = [(each.id(n), CLASSES[n % 3]) for each in before for n in range(1, len(each))]
    file = fixes(*rows, *((each.id(0), "") for each in before))
    for name, plain in zip(("train", "val"), before):
        found = headrace.open_dataset(path, name, corrections=file, **split)
        assert labels_of(found) == {plain.name(n): CLASSES[n % 3] for n in range(1, len(plain))}


@pytest.mark.parametrize(
    "text",
    [
        "Review of 3 May\n\nImage;Label\n{name};{label}\n;\n",
        "{name}\t{label}\n",
        "label,file\n{label}, /elsewhere/set/train/{folder}/{name}\n",
        "image,label\nC:\\set\\train\\{folder}\\{name},{upper}\n{stem},{label}\n",
    ],
)
def test_a_table_as_people_type_it(text):
    path, words = write_folder(Path("set")), {"name": "train0000.jpg", "stem": "TRAIN0000"}
    text = text.format(**words, folder=CLASSES[0], label=CLASSES[1], upper=CLASSES[1].upper())
    found = headrace.open_dataset(path, corrections=write(Path("fixes.csv"), text))
    assert found.classes == list(CLASSES) and found.labels[:2].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("gone.jpg", "a")], r"lacks: 'gone.jpg' \(row 2\)"),
        ([(f"{CLASSES[1]}/train0000.jpg", "a")], "lacks"),
        ([("train0000.jpg", "a"), ("train0000", "b")], "rows 2 and 3"),
    ],
)
def test_a_wrong_row_is_an_error(rows, message):
    with pytest.raises(DatasetError, match=message):
        headrace.open_dataset(write_folder(Path("set")), corrections=fixes(*rows))


def test_one_of_the_images_that_share_a_file_name_in_a_tfrecord_pack():
    for number, name in enumerate(("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg")):
        write(Path("set", name), encode(picture(number)))
    np.savez("set.npz", images=np.zeros((4, 8, 8), "u1"), labels=list("aabb"))
    for path, image in (("set", "a/1.jpg"), ("set.npz", "0")):
        headrace.pack(path, f"{path}-packed", format="tfrecord")
        found = headrace.open_dataset(f"{path}-packed", corrections=fixes((image, "c")))
        assert list(map(found.label_text, found.labels)) == list("cabb")


def test_a_split_column_tells_numbered_images_apart():
    path = write_parquet(Path("set"), train=12, validation=6)
    with pytest.raises(DatasetError, match="add a column named split"):
        headrace.open_dataset(path, corrections=fixes(("0", "x")))
    file = fixes(("0", "x", "val"), header=("image", "label", "split"))
    found = [headrace.open_dataset(path, name, corrections=file) for name in ("train", "val")]
    assert [each.label_text(each.labels[0]) for each in found] == [CLASSES[0], "x"]


def test_a_class_that_is_merged_into_another_is_gone():
    path = write_folder(Path("set"))
    rows = [(file.name, CLASSES[2]) for file in path.glob(f"*/{CLASSES[0]}/*")]
    found = headrace.open_dataset(path, "val", corrections=fixes(*rows))
    assert found.classes == list(CLASSES[1:]) and found.label_counts().tolist() == [2, 4]


def test_multi_label_cells_even_from_inside_the_dataset():
    path = multi_label_set()
    rows = [("image", "label"), (0, "r|b"), (1, "[]"), (2, "g y"), (3, "r, g"), (4, "")]
    Path("set/t.csv").rename("set/data.csv")
    write(Path("set/mine.csv"), table(rows))
    found = labels_of(headrace.open_dataset(path, corrections="mine.csv"))
    expected = ["b, r", "no class", "g y", "g, r", None, "b, r"]
    assert [found.get(str(Path(f"set/{n}.jpg").absolute())) for n in range(6)] == expected


def test_numbers_and_grades(measured):
    def opened(file, **settings):
        found = headrace.open_dataset(measured, corrections=file, **settings)
        return found, found.labels[[found.id(n) for n in range(len(found))].index("1.png")]

    one = {"task": "regression", "label_column": "depth"}
    assert opened(fixes(("1.png", "-2.5")), **one)[1].tolist() == [-2.5]
    two = {"task": "regression", "label_column": ["price", "depth"]}
    file = fixes(("1.png", "3", "4"), header=("image", "depth", "price"))
    assert opened(file, **two)[1].tolist() == [4, 3]
    grades = {"task": "ordinal", "label_column": "grade"}
    found, label = opened(fixes(("1.png", "1.5"), ("2.png", "3.0")), **grades)
    assert (found.task, found.classes, label) == ("ordinal", ["0", "1", "1.5", "2", "3", "4"], 2)
    order = ["4", "3", "odd", "2", "1", "0"]
    found, label = opened(fixes(("1.png", "odd")), class_order=order, **grades)
    assert (found.classes, label) == (order, 2)


def test_escaped_cells_of_a_labels_table_come_back_unchanged():
    rows = {"=a.jpg": "=SUM(1)", "-b.jpg": "'=quoted", "@c.jpg": "<b>+</b>", "d.jpg": "'plain"}
    for name in rows:
        write(Path("set", name), encode(picture(0)))
    found = headrace.open_dataset("set", labels=fixes(*rows.items()))
    assert {Path(name).name: label for name, label in labels_of(found).items()} == rows


def test_a_run_equals_one_on_a_corrected_table_and_keeps_a_copy(photos, cli):
    plain = headrace.open_dataset(photos)
    truth = {file: file.parent.name for file in sorted(photos.rglob("*.jpg"))}
    changes = {Path(plain.name(0)): CLASSES[1], next(photos.glob("validation/*/*")): ""}
    rows = [(f, label, f.parts[-3]) for f, label in {**truth, **changes}.items() if label]
    whole = write(Path("whole.csv"), table([("image", "label", "split"), *rows]))
    expected = headrace.fit(**quick(photos, "table", labels=whole))
    file = fixes(*((str(name), label) for name, label in changes.items()))
    headrace.fit(**quick(photos, corrections=file), callbacks=StopAt(3))
    fixes((plain.id(0), CLASSES[2]))
    with pytest.raises(SettingsError, match="differs from the run's in its labels"):
        headrace.fit(**quick(photos), resume=True)
    headrace.fit(**quick(photos, corrections="run/applied-corrections.csv"), resume=True)
    assert_same_run("run", "table")
    scored = cli("validate", "--checkpoint", "run", "--json").json
    assert scored["samples"] == 20 and scored["top1"] == expected.summary["best"]["top1"]


def test_an_earlier_run_is_scored_on_its_corrected_holdout():
    path = write_folder(Path("set"), train=30)
    run = headrace.fit(**quick(path, holdout=0.3, epochs=1))
    parts = [headrace.open_dataset(path, name, holdout=0.3) for name in ("train", "val")]
    file = fixes(*((each.id(0), "") for each in parts))
    scored = headrace.load_model(run.path).evaluate(corrections=file)
    assert scored["samples"] == len(parts[1]) - 1


def test_a_dataset_of_the_callers_is_corrected_by_number():
    pairs = [(np.array(picture(n, (16, 16))), n % 2) for n in range(16)]
    headrace.fit(train_set=pairs, **quick(None, corrections=fixes(("3", "other")), epochs=1))
    assert read("run")["classes"] == ["0", "1", "other"]
