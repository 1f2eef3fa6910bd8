"""Labels in tables and lists, as datasets come with them."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import images, multi_label_set, read, table, write
from runs_for_tests import quick, tiny
from sklearn import metrics

import headrace
from headrace import HeadraceError, open_dataset

NAMES = ("007", "7", "pizza slice", "café")
LABELS = {f"p{i:02d}": NAMES[i % 4] for i in range(12)}


ROWS = [("id", "label"), *LABELS.items()]
SAVED = {
    "plain": table(ROWS),
    "semicolons": table(ROWS, ";"),
    "tabs in UTF-16": table(ROWS, "\t").encode("utf-16"),
    "byte-order mark": table(ROWS).encode("utf-8-sig"),
    "Windows": table(ROWS).encode("cp1252"),
    "quoted": table(ROWS, quoting=csv.QUOTE_ALL),
    "title and empty rows": table(
        [("Labels, by id", ""), ("", ""), *ROWS[:5], (), ("", ""), *ROWS[5:]]
    ),
    "separator line": "sep=;\n" + table(ROWS, ";"),
    "empty columns": table([("", *row, "") for row in ROWS]),
    "capitals": table([("ID", "Label"), *((k.upper(), v) for k, v in LABELS.items())]),
    "no header": table(ROWS[1:]),
    "title and no header": "My labels\n" + table(ROWS[1:]),
    "unusual header": table([("foto", "art"), *ROWS[1:]]),
    "index column": table([("", *ROWS[0]), *((n, *row) for n, row in enumerate(ROWS[1:]))]),
    "aligned": "".join(f"{k}.jpg    {v}\n" for k, v in LABELS.items()),
    "spaces": "".join(f"{k}.jpg {v}\n" for k, v in LABELS.items()),
    "other machine's paths": table(
        [("path", "class"), *((f"C:\\x\\images\\{k}.jpg", v) for k, v in LABELS.items())]
    ),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_gives_the_same_dataset_however_it_was_saved(saved):
    images(*(f"images/{name}.jpg" for name in LABELS))
    write(Path("set/labels.csv"), SAVED[saved])
    assert read() == read(path="set/labels.csv") == LABELS
    assert not open_dataset("set").notes


def test_kaggle_with_ids_that_both_splits_use_and_predictions_that_join(cli):
    images(
        *(f"train_images/{n}.jpg" for n in range(1, 17)),
        *(f"test_images/{n}.jpg" for n in range(3)),
    )
    write(Path("set/train.csv"), table([("id", "target"), *((n, n % 2) for n in range(16))]))
    write(Path("set/sample_submission.csv"), table([("id", "target"), (2, 0), (0, 0), (1, 0)]))
    source = open_dataset("set")
    assert read() == {str(n): str(n % 2) for n in range(1, 16)}
    assert [note.split(",")[0] for note in source.notes] == [
        "1 row of train.csv has no file",
        "1 file has no row",
    ]
    cli("train", *tiny("set"))
    rows = list(
        csv.DictReader(
            cli("predict", "--checkpoint", "run", "--split", "test", "--csv").out.splitlines()
        )
    )
    assert [(row["id"], row["file"][-17:]) for row in rows] == [
        (n, f"test_images/{n}.jpg") for n in "201"
    ]


def test_hugging_face_and_roboflow_keep_a_table_in_each_split():
    images("train/a.jpg", "train/b.jpg", "valid/a.jpg", "test/c.jpg")
    records = {"train": {"a": "x", "b": "y"}, "valid": {"a": "y"}, "test": {"c": "x"}}
    for split, labels in records.items():
        write(
            Path(f"set/{split}/metadata.jsonl"),
            "\n".join(json.dumps({"file_name": f"{k}.jpg", "label": v}) for k, v in labels.items()),
        )
    assert {split: read(split) for split in records} == records
    for split, labels in records.items():
        Path(f"set/{split}/metadata.jsonl").unlink()
        rows = "".join(f"{k}.jpg, {int(v == 'x')}, {int(v == 'y')}\n" for k, v in labels.items())
        write(Path(f"set/{split}/_classes.csv"), f"filename, x, y\n{rows}")
    assert {split: read(split) for split in records} == records


def test_the_lists_of_cub_food_101_and_places():
    paths = [f"{kind}/{kind}{n}" for kind in ("auk", "jay") for n in range(3)]
    images(*(f"images/{path}.jpg" for path in paths))
    expected = [
        {p[4:]: p[:3] for p in paths if (p[-1] == "0") == is_test} for is_test in (False, True)
    ]
    lists = {
        "images.txt": [f"{n} {path}.jpg" for n, path in enumerate(paths, 1)],
        "image_class_labels.txt": [f"{n} {1 + (n > 3)}" for n in range(1, 7)],
        "train_test_split.txt": [f"{n} {int(n % 3 != 1)}" for n in range(1, 7)],
        "classes.txt": ["1 auk", "2 jay"],
    }
    food = {
        "meta/train.txt": [p for p in paths if p[-1] != "0"],
        "meta/test.txt": paths[::3],
        "meta/classes.txt": ["auk", "jay"],
    }
    places = {
        "places365_train_standard.txt": [
            f"/{p}.jpg {int('jay' in p)}" for p in paths if p[-1] != "0"
        ],
        "places365_val.txt": ["auk0.jpg 0", "jay0.jpg 1"],
        "categories_places365.txt": ["/auk 0", "/jay 1"],
    }
    for files in (lists, food, places):
        written = [write(Path("set", name), "\n".join(lines)) for name, lines in files.items()]
        assert [read(), read("validation")] == expected, files
        for file in written:
            file.unlink()


def test_two_readings_are_named_with_the_setting_that_decides():
    images(*(f"images/{n}.png" for n in range(6)))
    write(
        Path("set/labels.csv"),
        "".join(f"images/{n}.png  {n % 3 / 2}  {'ab'[n % 2]}\n" for n in range(6)),
    )
    with pytest.raises(HeadraceError, match=r"column 2 \(3 values.*3 \(2 values.*label_column"):
        read()
    assert read(label_column=2) == {str(n): str(n % 3 / 2) for n in range(6)}
    with pytest.raises(HeadraceError, match="number from 1 to 3"):
        read(label_column="kind")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("cat Cat CAT Dog Dog dog", "cat cat cat Dog Dog Dog"),
        ("Yes yes No no no no", "yes yes no no no no"),
        ("a A b b Delta delta", "a A b b Delta delta"),
        ("AA Aa aa AA Aa aa", "AA Aa aa AA Aa aa"),
    ],
)
def test_letter_case_parts_classes_only_where_it_must_mean_something(typed, meant):
    images(*(f"{n}.jpg" for n in range(6)))
    write(Path("set/t.csv"), table([("id", "label"), *enumerate(typed.split())]))
    assert list(read().values()) == meant.split()
    assert ("are separate" if typed == meant else "are one class") in open_dataset("set").notes[0]


def test_rows_that_differ_in_letter_case_agree_across_tables():
    images(*(f"{n}.jpg" for n in range(5)))
    write(Path("set/train.csv"), "id,label\n0,cat\n0,Cat\n1,dog\n2,cat\n")
    write(Path("set/val.csv"), "id,label\n3,CAT\n4,DOG\n")
    assert read() == {"0": "cat", "1": "dog", "2": "cat"}
    assert read("validation") == {"3": "cat", "4": "dog"}


def test_a_column_of_ids_is_not_the_one_suggested():
    images("1.jpg", "2.jpg", "3.jpg")
    write(Path("set/t.csv"), "user.id,image,mood\n7,1.jpg,sad\n7,2.jpg,glad\n8,3.jpg,sad\n")
    with pytest.raises(HeadraceError, match="as in --label-column 'mood'"):
        read()


def test_labels_that_look_alike_or_are_missing_are_not_passed_over():
    images("1.jpg", "2.jpg", "3.jpg")
    write(Path("set/t.csv"), "id,owner,label\n1,a,cat\n2,b,cat.\n3,b,dog\n")
    assert "'cat' and 'cat.'" in open_dataset("set").notes[0]
    write(Path("set/t.csv"), "id,owner,label\n1,a,\n2,b,\n3,b,\n")
    with pytest.raises(HeadraceError, match="have no labels"):
        open_dataset("set/t.csv")


def test_class_folders_outrank_a_table_which_is_pointed_out():
    images("ann/1.jpg", "ann/2.jpg", "bob/3.jpg", "bob/4.jpg")
    write(Path("set/labels.csv"), "file,label\n1.jpg,ill\n2.jpg,well\n3.jpg,ill\n4.jpg,well\n")
    assert (
        open_dataset("set").classes == ["ann", "bob"] and "--labels" in open_dataset("set").notes[0]
    )
    assert read(labels="labels.csv") == {"1": "ill", "2": "well", "3": "ill", "4": "well"}


TAGS = {"a": ["x", "y"], "b": ["y"], "c": ["x", "z"], "d": ["y", "z"], "e": ["x"], "f": ["z"]}


@pytest.mark.parametrize(
    "rows",
    [
        *(
            [("id", "tags"), *((k, mark.join(v)) for k, v in TAGS.items())]
            for mark in ("|", ";", ", ", " ")
        ),
        [("id", "genre"), *((k, repr(v)) for k, v in TAGS.items())],
        [("id", "x", "y", "z"), *((k, *(int(t in v) for t in "xyz")) for k, v in TAGS.items())],
        [("id", "label"), *((k, tag) for k, v in TAGS.items() for tag in v)],
    ],
    ids=lambda rows: str(rows[1]),
)
def test_several_labels_in_any_usual_form(rows):
    images(*(f"{name}.jpg" for name in TAGS))
    write(Path("set/train.csv"), table(rows))
    assert read() == TAGS


def test_groups_and_folds_keep_a_patient_on_one_side():
    images(*(f"{n}.jpg" for n in range(60)))
    write(
        Path("set/t.csv"),
        table(
            [("file", "patient", "label"), *((f"{n}.jpg", f"p{n // 3}", n % 2) for n in range(60))]
        ),
    )
    seen = []
    for settings in ({"holdout": 0.3}, *({"folds": 4, "fold": fold} for fold in range(4))):
        sides = [
            read(split, group_column="patient", **settings) for split in ("train", "validation")
        ]
        patients = [{int(name) // 3 for name in side} for side in sides]
        assert not patients[0] & patients[1] and sum(map(len, sides)) == 60 and sides[1]
        seen += list(sides[1]) * ("folds" in settings)
    assert sorted(map(int, seen)) == list(range(60))


def test_a_split_column_and_a_zip():
    images(*(f"{n}.jpg" for n in range(6)))
    splits = ["Train", "train", "TRAIN", "val", "val", "test"]
    write(
        Path("set/t.csv"),
        table([("file", "set", "label"), *((n, s, "ab"[n % 2]) for n, s in enumerate(splits))]),
    )
    with zipfile.ZipFile("set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in Path("set").iterdir():
            archive.write(file)
    assert [list(read(split, "set.zip")) for split in ("train", "val", "test")] == [
        ["0", "1", "2"],
        ["3", "4"],
        ["5"],
    ]


def test_multi_label_from_the_table_to_the_report(cli):
    run = headrace.fit(
        **quick(multi_label_set(), lr=0.03, optimizer="adam", epochs=6, mixup_alpha=0.2)
    )
    source, score = open_dataset("set", "validation"), run.summary["best"]
    found = headrace.load_model("run").predict(source)
    assert score["mean_average_precision"] == pytest.approx(
        metrics.average_precision_score(source.labels, found)
    )
    assert score["macro_f1"] == pytest.approx(
        metrics.f1_score(source.labels, found >= 0.5, average="macro")
    )
    assert (
        score["mean_average_precision"] > 0.95
        and "Other thresholds" in Path("run/report.html").read_text()
    )
    assert cli("predict", "--checkpoint", "run", "set/51.jpg", "--json").json["predictions"][0][
        "labels"
    ] in (["r", "g"], ["g", "r"])
    for format in ("webdataset", "tfrecord"):
        headrace.pack("set", format, format=format)
        assert np.array_equal(open_dataset(format, "validation").labels, source.labels)
        assert headrace.check(format)["multi_label"]


@pytest.mark.parametrize(
    ("folder", "words"),
    [("images/", "No row names the images in the top folder"), ("", "1 file has no row")],
)
def test_a_stray_image_in_the_top_folder_is_mentioned_once(folder, words):
    images("logo.jpg", *(f"{folder}{name}.jpg" for name in LABELS))
    write(Path("set/labels.csv"), table(ROWS))
    (note,) = open_dataset("set").notes
    assert note.startswith(words)


@pytest.mark.parametrize(
    ("title", "settings"),
    [("label", {}), ("label", {"label_column": "label"}), ("grade", {"label_column": "grade"})],
)
def test_a_title_or_a_setting_beats_a_column_whose_values_look_like_the_classes(title, settings):
    images(*(f"train/{n % 3}/t{n}.jpg" for n in range(9)), *(f"val/v{n}.jpg" for n in range(9)))
    rows = [(f"v{n}.jpg", n // 3, n % 3) for n in range(9)]
    write(Path("set/val.csv"), table([("image", "fold", title), *rows]))
    assert read(**settings) == {f"t{n}": str(n % 3) for n in range(9)}
    assert read("validation", **settings) == {f"v{n}": str(n % 3) for n in range(9)}
    assert read("validation", label_column="fold") == {f"v{n}": str(n // 3) for n in range(9)}
    write(Path("set/val.csv"), table([("image", "fold", "grade"), *rows]))
    with pytest.raises(HeadraceError, match=r"could be in column fold.*grade.*label_column"):
        read("validation")
    assert read("validation", data_version=1) == {f"v{n}": str(n // 3) for n in range(9)}


def test_a_title_beats_columns_that_look_one_hot():
    images(*(f"{n}.jpg" for n in range(8)))
    rows = [(f"{n}.jpg", n // 4, n % 2) for n in range(8)]
    write(Path("set/t.csv"), table([("image", "fold", "label"), *rows]))
    assert read() == {str(n): str(n % 2) for n in range(8)}
    assert open_dataset("set", data_version=1).classes == ["fold", "label"]


def test_a_flat_split_may_give_a_classs_number_and_its_folders_name():
    images("train/cat/1.jpg", "train/dog/2.jpg", "val/3.jpg", "val/4.jpg")
    write(Path("set/val.csv"), "image,label,animal\n3.jpg,1,dog\n4.jpg,0,cat\n")
    assert read("validation") == {"3": "dog", "4": "cat"}


def labels_file(labels, encoding="utf-8", title="label"):
    images(*(f"{n}.jpg" for n in range(len(labels))))
    return write(Path("set/t.csv"), table([("id", title), *enumerate(labels)]).encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_short_table_keeps_its_accents(encoding):
    for labels in (["maçã", "€5"], ["niño", "m²"], ["Größe", "dog"]):
        labels_file(labels, encoding)
        assert list(read().values()) == labels


def test_shift_jis_classes_are_not_merged():
    labels = ["赤", "黒", "春", "秋", "女", "男"]
    labels_file(labels, "cp932")
    with pytest.raises(HeadraceError, match=r"t\.csv is not UTF-8.*--encoding cp932"):
        read()
    assert list(read(encoding="Shift-JIS").values()) == labels
    with pytest.raises(HeadraceError, match="encoding 'hex' is unknown"):
        read(encoding="hex")


def test_a_stored_run_keeps_the_names_that_it_was_trained_on():
    labels_file(["赤", "青"], "cp932")
    assert list(read(data_version=1).values()) == ["\ufffdÔ", "\ufffdÂ"]


def test_a_bad_byte_in_utf_8_is_pointed_out(cli):
    file = labels_file(["café", "thé", "x"])
    file.write_bytes(file.read_bytes().replace(b"x", b"\xff"))
    for _ in ("indexed", "cached"):
        assert "labels such as 'cafÃ©'" in cli("check", "set").err
    with pytest.raises(HeadraceError, match=r"t\.csv, line 4, has the byte 0xff"):
        read(encoding="utf-8")


NUMBERED = [["1", "2"], ["2"], ["1", "10"]]
WORDS = [["a", "b"], ["b"], ["a"]]


@pytest.mark.parametrize(
    ("cells", "meant", "settings"),
    [
        (["[1 2]", "[2]", "[ 1 10]"], NUMBERED, {}),
        (["[1 2]", "[2]", "[ 1\n 10]"], NUMBERED, {"label_separator": "space"}),
        (["[1. 2.]", "[2.]", "[ 1. 10.]"], NUMBERED, {}),
        (["array([1, 2])", "array([2], dtype=int32)", "tensor([ 1, 10])"], NUMBERED, {}),
        (["(1, 2)", "(2,)", "{1, 10}"], NUMBERED, {}),
        (["[np.int64(1), np.int64(2)]", "[np.int64(2)]", "[1, 10]"], NUMBERED, {}),
        (["[a b]", "[b]", "[a]"], WORDS, {}),
        (["[a;b]", "[b]", "[a]"], WORDS, {}),
        (["['a b' 'c']", "['c']", "[]"], [["a b", "c"], ["c"], []], {}),
        (["[1 0 1]", "[0 1 0]", "[0 0 0]"], [["0", "2"], ["1"], []], {}),
        (["[1. 0.]", "[0. 1.]"], ["0", "1"], {}),
        (["[pizza slice]", "[hot dog]"], ["pizza slice", "hot dog"], {}),
        (["(a)", "(b)"], ["(a)", "(b)"], {}),
    ],
    ids=str,
)
def test_lists_as_numpy_torch_and_python_print_them(cells, meant, settings):
    labels_file(cells)
    assert list(read(**settings).values()) == meant


def test_an_array_that_was_cut_short_is_refused():
    labels_file([str(np.arange(2000)), "[1]"])
    with pytest.raises(HeadraceError, match=r"cut short.*tolist"):
        read()


@pytest.mark.parametrize("format", ["table", "parquet"])
@pytest.mark.parametrize(
    "spellings", [("p{}", "P{}", "p-{:03d}", "\uff30 {}"), ("{}", "{}.0", "0{}", "#{}")], ids=str
)
def test_a_group_stays_whole_however_it_is_spelt(format, spellings):
    rows = [(f"{n}.jpg", spellings[n % 4].format(n // 4), "ab"[n % 2]) for n in range(48)]
    images(*(row[0] for row in rows))
    path = write(Path("set/t.csv"), table([("image", "patient", "label"), *rows]))
    if format == "parquet":
        arrow, path = pytest.importorskip("pyarrow"), "t.parquet"
        records = [
            {"image": Path("set", f).read_bytes(), "patient": p, "label": c} for f, p, c in rows
        ]
        pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(records), path)
    held = open_dataset(path, "validation", group_column="patient", folds=3)
    patients = [int(Path(held.id(n)).stem) // 4 for n in range(len(held))]
    assert sorted(np.unique(patients, return_counts=True)[1]) == [4] * 4


@pytest.mark.parametrize(
    ("top", "home", "columns"),
    [
        ("", "classification/data/v1", ["label"]),
        ("", "meta/data/v1", ["label"]),
        ("", "classification/data/v1", ["finding", "site"]),
        ("train/", "meta/v1", ["label"]),
    ],
    ids=str,
)
def test_a_table_deep_in_a_repository_is_named(top, home, columns):
    images(*(f"{top}classification/data/v1/images/{n}.jpg" for n in range(6)))
    images(*(f"{top}segmentation/data/s{n}.jpg" for n in range(2)))
    rows = [(f"{n}.jpg", "ab"[n % 2], n // 2)[: 1 + len(columns)] for n in range(6)]
    file = write(Path("set", home, "t.csv"), table([("image", *columns), *rows]))
    assert any(f"--labels {file.resolve()}" in each for each in headrace.check("set")["warnings"])
    assert read(labels=file, label_column=columns[0]) == {str(n): "ab"[n % 2] for n in range(6)}


def test_tables_in_class_folders_that_agree_with_them_are_passed_over():
    for name in ("ant", "bee"):
        images(*(f"{name}/images/{name}{n}.jpg" for n in range(3)))
        boxes = "".join(f"{name}{n}.jpg\t{n}\t{n % 2}\t9\t{n + 5}\n" for n in range(3))
        write(Path("set", name, "boxes.txt"), boxes)
        write(Path("set", name, "t.csv"), table([("id", "label"), (f"{name}0", name)]))
    assert not open_dataset("set").notes


@pytest.mark.parametrize("parents", [("fruit/", "veg/"), ("", ""), ("2024/fruit/", "2024/veg/")])
def test_a_leaf_is_one_class_under_any_parents(parents):
    images("train/fruit/apple/gala/1.jpg", "train/veg/kale/2.jpg")
    images(f"test/{parents[0]}gala/3.jpg", f"test/{parents[1]}kale/4.jpg")
    assert read("test", class_depth="leaf") == {"3": "gala", "4": "kale"}


def test_leaves_of_one_name_are_told_apart_by_their_parents():
    images("train/a/church/indoor/1.jpg", "train/a/library/indoor/2.jpg", "train/b/pond/3.jpg")
    images("test/library/indoor/4.jpg", "test/pond/5.jpg")
    assert read("test", class_depth="leaf") == {"4": "a/library/indoor", "5": "b/pond"}
    images("test/mall/indoor/6.jpg")
    with pytest.raises(HeadraceError, match="mall/indoor"):
        read("test", class_depth="leaf")


def test_a_training_log_is_no_table_of_labels():
    images(*(f"{'cat' if n < 8 else 'dog'}/{n}.jpg" for n in range(16)))
    write(
        Path("set/logs/a/history.csv"),
        table([("epoch", "loss"), *((n, 1 / (n + 1)) for n in range(10))]),
    )
    assert not any("history.csv" in each for each in headrace.check("set", audit=False)["warnings"])
