"""Tables as labelling tools and benchmarks write them, and the files beside class folders."""

import io
import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import SHARED, images, needs_shared, read, table, write

import headrace
from headrace import HeadraceError, open_dataset

ONE = {f"p{n}": ["hot dog", "cat", "dog"][n % 3] for n in range(6)}
FILES = {f"{name}.jpg": label for name, label in ONE.items()}
SEVERAL = {"a": ["x", "y"], "b": ["y"], "c": ["x", "z"], "d": ["x", "y", "z"], "e": ["x"]}
SPLITS = dict(zip(FILES, ["train"] * 3 + ["val"] * 2 + ["test"]))


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def notes(**settings):
    return " ".join(open_dataset("set", **settings).notes)


def members(**settings):
    return [list(read(split, **settings)) for split in ("train", "validation", "test")]


def flags(yes, no):
    return [(f"{k}.jpg", *(yes if t in v else no for t in "xyz")) for k, v in SEVERAL.items()]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    subprocess.run([sys.executable, SHARED / "make_exports.py", root], check=True)
    return root, json.loads((root / "expected.json").read_text())


@needs_shared
@pytest.mark.slow
def test_each_shared_export_has_the_labels_that_its_pixels_show(exports):
    root, cases = exports
    assert len(cases) == 17
    for name, case in cases.items():
        path, settings = root / case["path"], case["settings"]
        report = headrace.check(path, audit=False, **settings)
        assert not report["problems"] and sorted(report["classes"]) == case["classes"], name
        for split, expected in case["splits"].items():
            source = open_dataset(path, split, **settings)
            assert len(source) == expected["samples"], name
            for image, label in (source[n] for n in range(len(source))):
                stripes = np.array_split(np.asarray(image).mean(axis=(0, 2)), 3)
                bright = {c for c, stripe in zip(case["stripes"], stripes) if stripe.mean() > 130}
                numbers = np.flatnonzero(label) if case["multi_label"] else [label]
                assert bright == {source.classes[n] for n in numbers}, name


def choices(labels):
    return json.dumps({"choices": labels}) if labels[1:] else labels[0]


def task(file, *answers):
    results = [[{"from_name": "kind", "value": {"choices": each}}] for each in answers]
    annotations = [{"completed_by": n, "result": each} for n, each in enumerate(results)]
    return {"data": {"photo": file, "label": "a guess"}, "annotations": annotations}


def cvat(rows):
    tagged = (
        f'<image name="{name}" {subset}>'
        + "".join(f'<tag label="{t}"/>' for t in tags)
        + "</image>"
        for name, tags, subset in rows
    )
    return f"<annotations><version>1.1</version>{''.join(tagged)}</annotations>"


SEVERAL_LABELS = {
    "celeba.txt": lines(["5", "x y z ", *map(" ".join, flags(" 1", "-1"))]),
    "untitled.csv": table([tuple("xyz"), *flags(1, -1)]),
    "untitled and padded.csv": table([(*"xyz", ""), *flags(1, -1)]),
    "untitled with a margin.csv": table(("", *row, "") for row in ["xyz", *flags(1, -1)]),
    "r.txt": lines(["file x y z", *(f"{n} {' '.join(r)}" for n, r in enumerate(flags("1", "0")))]),
    "blanks.csv": table([("file", *"xyz"), *flags("x", "")]),
    "confidence.csv": table(
        [
            ("ImageID", "LabelName", "Confidence"),
            *((k, t, float(t in v)) for k, v in SEVERAL.items() for t in "xyzw"),
        ]
    ),
    "ragged.csv": table((f"{k}.jpg", *v) for k, v in SEVERAL.items()),
    "split first.csv": table((f"{k}.jpg", "train", *v) for k, v in SEVERAL.items()),
    "padded.csv": table((f"{k}.jpg", *v, *[""] * (3 - len(v))) for k, v in SEVERAL.items()),
    "overflowing.csv": table([("image", "labels"), *((k, *v) for k, v in SEVERAL.items())]),
    "numbered.csv": table(
        [("id", "label1", "label2", "label3"), *((k, *v) for k, v in SEVERAL.items())]
    ),
    "vertex.csv": table(("TRAINING", f"gs://b/{k}.jpg", *v) for k, v in SEVERAL.items()),
    "studio.csv": table(
        [
            ("annotator", "kind", "image"),
            *(
                (ord(k) % 2, choices(v), f"/data/upload/1/0a1b2c3d-{k}.jpg")
                for k, v in SEVERAL.items()
            ),
        ]
    ),
    "studio.json": json.dumps(
        [task(f"/data/local-files/?d=my%20set/{k}.jpg", v) for k, v in SEVERAL.items()]
    ),
    "studio-min.json": json.dumps(
        [
            {"image": f"{k}.jpg", "kind": {"choices": v} if v[1:] else v[0]}
            for k, v in SEVERAL.items()
        ]
    ),
    "vertex.jsonl": lines(
        json.dumps(
            {
                "imageGcsUri": f"gs://b/{k}.jpg",
                "classificationAnnotations": [{"displayName": t} for t in v],
            }
        )
        for k, v in SEVERAL.items()
    ),
    "by-file.json": json.dumps({f"{k}.jpg": v for k, v in SEVERAL.items()}),
    "flags.json": json.dumps({k: {t: t in v for t in "xyz"} for k, v in SEVERAL.items()}),
    "annotations.xml": cvat((f"{k}.jpg", v, "") for k, v in SEVERAL.items()),
}


@pytest.mark.parametrize("name", SEVERAL_LABELS)
def test_several_labels_as_each_tool_writes_them(name):
    pytest.importorskip("defusedxml") if name.endswith("xml") else None
    images(*(f"{key}.jpg" for key in SEVERAL))
    write(Path("set", name), SEVERAL_LABELS[name])
    assert read() == SEVERAL


@pytest.mark.parametrize("mark", [",", " ", ";"])
def test_a_row_of_flags_takes_its_names_from_a_list(mark):
    images(*(f"{key}.jpg" for key in SEVERAL))
    for gap in ("\t", " "):
        write(
            Path("set/train_list.txt"),
            lines(r[0] + gap + mark.join(r[1:]) for r in flags("1", "0")),
        )
        write(Path("set/labels.txt"), "x\ny\nz\n")
        assert read() == SEVERAL


def test_a_varying_number_of_labels_between_tabs():
    labels = {"a": ["cat"], "b": ["cat", "hot dog"], "c": ["hot dog"], "d": ["ant", "cat"]}
    images(*(f"{key}.jpg" for key in labels))
    write(Path("set/t.tsv"), table(((f"{k}.jpg", *v) for k, v in labels.items()), "\t"))
    assert read() == labels


def test_a_header_without_the_files_column_names_its_own_flags():
    images(*(f"{key}.jpg" for key in SEVERAL))
    write(Path("set/t.txt"), SEVERAL_LABELS["celeba.txt"])
    assert list(read(label_column="z").values()) == ["-1", "-1", "1", "1", "-1"]


def test_uncertain_flags_mean_what_the_setting_says():
    images("a.jpg", "b.jpg", "c.jpg")
    rows = "a.jpg,AP,1.0,1.0\nb.jpg,PA,-1.0,\nc.jpg,AP,,-1.0\n"
    write(Path("set/t.csv"), f"Path,View,Edema,Lung Lesion\n{rows}")
    with pytest.raises(HeadraceError, match="--label-column Edema 'Lung Lesion'"):
        read()
    both = {"label_column": ["Edema", "Lung Lesion"]}
    assert read(**both)["b"] == [] and "2 rows" in notes(**both)
    assert read(**both, uncertain="present")["b"] == ["Edema"]
    assert list(read(**both, uncertain="skip")) == ["a"]
    assert read(label_column="Edema") == {"a": "1", "b": "0", "c": "0"}
    assert read(label_column="Edema", uncertain="present") == {"a": "1", "b": "1", "c": "0"}


RECORDS = [{"file": file, "label": label} for file, label in FILES.items()]
NUMBERS = {"hot dog": 0, "cat": 1, "dog": 2}
ONE_LABEL = {
    "records": RECORDS,
    "wrapped": {"version": 1, "data": RECORDS},
    "nested": [{"file": file, "about": {"label": label}} for file, label in FILES.items()],
    "pairs": {"labels": list(FILES.items())},
    "by file": FILES,
    "by class": {label: [f for f in FILES if FILES[f] == label] for label in NUMBERS},
    "columns": {"file": list(FILES), "label": list(FILES.values())},
    "pandas columns": {"file": dict(enumerate(FILES)), "label": dict(enumerate(FILES.values()))},
    "pandas index": dict(enumerate(RECORDS)),
    "pandas split": {"columns": ["file", "label"], "data": list(FILES.items())},
    "coco": {
        "images": [{"id": n, "file_name": file} for n, file in enumerate(FILES)],
        "annotations": [{"image_id": n, "category_id": n % 3} for n in range(6)],
        "categories": [{"id": n, "name": name} for name, n in NUMBERS.items()],
    },
}


@pytest.mark.parametrize("layout", ONE_LABEL)
def test_json_in_any_usual_layout(layout):
    images(*FILES)
    write(Path("set/t.json"), json.dumps(ONE_LABEL[layout]))
    assert read() == ONE and not notes()


def test_a_class_in_json_may_be_called_train():
    images("a.jpg", "b.jpg", "c.jpg")
    write(Path("set/t.json"), json.dumps({"bus": ["a.jpg"], "car": ["b.jpg"], "train": ["c.jpg"]}))
    assert read() == {"a": "bus", "b": "car", "c": "train"}


@pytest.mark.parametrize(("labels", "chosen"), [(SEVERAL, ["y", "z"]), (ONE, ["cat"])])
@pytest.mark.parametrize("as_text", [json.dumps, repr, lambda v: json.dumps([[v]], indent=1)])
def test_corrections_with_label_studios_json_in_a_cell(labels, chosen, as_text):
    images(*(f"{key}.jpg" for key in labels))
    write(Path("set/t.json"), json.dumps(labels))
    first = min(labels)
    fixes = table([("image", "label"), (first, as_text({"choices": chosen}))])
    found = read(corrections=write(Path("fixes.csv"), fixes))
    assert found == {**labels, first: chosen if chosen[1:] else chosen[0]}


def test_label_studios_skipped_and_disputed_tasks_are_left_out():
    images(*FILES)
    tasks = [task(file, [label], [label]) for file, label in FILES.items()]
    tasks[:3] = task("p0.jpg", ["cat"], ["dog"]), task("p1.jpg", ["cat"], ["dog"]), task("p2.jpg")
    tasks[3]["annotations"][0].update(was_cancelled=True, result=[])
    write(Path("set/project-1.json"), json.dumps(tasks))
    assert read() == {name: ONE[name] for name in ("p3", "p4", "p5")}
    assert "2 images have rows that disagree" in notes() and "1 image has no label" in notes()


def workbook(**sheets):
    book, file = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    book.active.append(["Notes on the study"])
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def test_a_workbook_with_a_title_and_ids_that_became_numbers():
    images(*(f"{n:04}.jpg" for n in range(6)))
    rows = [["My labels"], [], [None, "id", "label"], *([None, n, n % 2 * 1.0] for n in range(6))]
    write(Path("set/labels.xlsx"), workbook(Labels=rows))
    write(Path("set/~$labels.xlsx"), "Excel's lock")
    assert read() == {f"{n:04}": str(n % 2) for n in range(6)} and not notes()


def test_an_id_without_its_zeros_must_be_unique():
    images("007.jpg", "08.jpg", "008.jpg", "9.jpg")
    write(Path("set/t.csv"), "id,label\n007,a\n7,b\n9,b\n")
    assert read() == {"007": "a", "9": "b"}
    write(Path("set/t.csv"), "id,label\n8,a\n9,b\n")
    with pytest.raises(HeadraceError, match=r"'8' could be 008\.jpg or 08\.jpg"):
        read()


def in_split(split):
    return [file for file in FILES if SPLITS[file] == split]


WORDS = {"train": "training", "val": "validation", "test": "test"}
WITH_SPLITS = {
    "vertex": lambda: {
        "t.csv": table((WORDS[SPLITS[f]], f"gs://b/{f}", c) for f, c in FILES.items())
    },
    "vertex, some unassigned": lambda: {
        "t.csv": table((WORDS[SPLITS[f]], f, c)[SPLITS[f] == "train" :] for f, c in FILES.items())
    },
    "any title": lambda: {
        "t.csv": table([("file", "kind", "stage"), *((f, c, SPLITS[f]) for f, c in FILES.items())])
    },
    "second list": lambda: {
        "labels.csv": table(FILES.items()),
        "b.txt": table(SPLITS.items(), " "),
    },
    "numbered": lambda: {
        "labels.csv": table(FILES.items()),
        "list_eval_partition.csv": table([("image_id", "partition"), *zip(FILES, "000112")]),
    },
    "json": lambda: {
        "t.json": json.dumps({s: [(f, FILES[f]) for f in in_split(s)] for s in WORDS})
    },
    "sheets": lambda: {
        "t.xlsx": workbook(**{s: [(f, FILES[f]) for f in in_split(s)] for s in WORDS})
    },
    "sheets as typed": lambda: {
        "t.xlsx": workbook(
            **{
                f"{s.title()} set": [(case("File"), "Label"), *((f, FILES[f]) for f in in_split(s))]
                for s, case in zip(WORDS, (str, str.lower, str.upper))
            }
        )
    },
    "cvat": lambda: {"t.xml": cvat((f, [c], f'subset="{SPLITS[f]}"') for f, c in FILES.items())},
}
EXPECTED = [["p0", "p1", "p2"], ["p3", "p4"], ["p5"]]


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_splits_wherever_they_are_given(layout):
    pytest.importorskip("defusedxml") if layout == "cvat" else None
    images(*FILES)
    files = [write(Path("set", name), data) for name, data in WITH_SPLITS[layout]().items()]
    assert members() == members(labels=files[0].name) == EXPECTED
    assert read() == {name: ONE[name] for name in EXPECTED[0]}


def paths(split, form="{}/{}"):
    return lines(form.format(FILES[file], file, NUMBERS[FILES[file]]) for file in in_split(split))


BESIDE_FOLDERS = {
    "numbered": {f"{s}_list.txt": paths(s, "{}\\{} {}") for s in WORDS},
    "bare names": {f"splits/{s}.txt": paths(s, "{1}") for s in WORDS},
    "camel case": {f"{s.title()}Images.txt": paths(s) for s in WORDS},
    "held out only": {"validation_list.txt": paths("val"), "testing_list.txt": paths("test")},
    "column": {"t.csv": table([("file", "split"), *SPLITS.items()])},
    "json": {"t.json": json.dumps({s: in_split(s) for s in WORDS})},
}


@pytest.mark.parametrize("top", ["", "images/"])
@pytest.mark.parametrize("layout", BESIDE_FOLDERS)
def test_lists_divide_class_folders(layout, top):
    images(*(f"{top}{label}/{file}" for file, label in FILES.items()))
    for name, text in {**BESIDE_FOLDERS[layout], "classes.txt": lines(NUMBERS)}.items():
        write(Path("set", name), text)
    assert list(map(sorted, members())) == EXPECTED
    assert read() == {name: ONE[name] for name in EXPECTED[0]}
    assert sorted(open_dataset("set").classes) == sorted(NUMBERS) and not notes()


def test_a_list_that_contradicts_the_split_folders_is_mentioned():
    images("train/a/1.jpg", "train/b/2.jpg", "train/b/3.jpg", "val/a/1.jpg", "val/b/4.jpg")
    write(Path("set/val.txt"), "1.jpg\n4.jpg\n")
    assert not notes()
    write(Path("set/val.txt"), "2.jpg\n3.jpg\n")
    assert "not used: val.txt" in notes()


def test_lists_of_patients_divide_their_images():
    images(*(f"{'ab'[n % 2]}/patient{n // 2}/{n}.jpg" for n in range(6)))
    for split, text in {"train": "patient0\npatient1", "test": "patient2"}.items():
        write(Path(f"set/{split}.txt"), text)
    assert read("test") == {"4": "a", "5": "b"} and len(read()) == 4


@pytest.mark.parametrize(
    "form", ["{0} {1}", "{0} {2} {1}", "{0} {1} {2}", "{1}/{0} {2}", "{1}/{0}", "{3} {1}"]
)
@pytest.mark.parametrize("names", [("hot dog", "cat", "red hot pepper"), ("a b", "c d", "e d")])
def test_class_names_with_spaces_in_a_list(form, names):
    labels = {f"p{n}": names[n % 3] for n in range(6)}
    images(*(f"images/{label}/{name}.jpg" for name, label in labels.items()))
    rows = (form.format(f"{k}.jpg", v, names.index(v), k) for k, v in labels.items())
    write(Path("set/train.txt"), lines(rows))
    for listed in (lines(names), lines(f"{n} {name}" for n, name in enumerate(names))):
        write(Path("set/classes.txt"), listed)
        assert read() == labels


@pytest.mark.parametrize("title", ["", "Class names", "# Seats\n# 2024", "Our seats:\n"])
def test_a_title_above_a_list_of_classes_is_not_a_class(title):
    names = ("first class", "business", "economy")
    images(*(f"images/p{n}.jpg" for n in range(6)))
    write(Path("set/train.txt"), lines(f"p{n}.jpg {n % 3}" for n in range(6)))
    write(Path("set/classes.txt"), lines((title, *names)))
    assert read() == {f"p{n}": names[n % 3] for n in range(6)} and not notes()
    write(Path("set/classes.txt"), lines(("Seats", *names)))
    assert "Class 0 is read as 'Seats'" in notes()


def followed(advice):
    flag, value = shlex.split(re.search(r"--[\w-]+ ('[^']*'|\S+[^\s.])", advice)[0])
    return {flag[2:].replace("-", "_"): value}


def test_a_table_of_folders_is_mentioned_with_advice_that_works():
    images(*(f"patient{n // 2}/{n}.jpg" for n in range(8)))
    write(
        Path("set/t.csv"), table([("id", "finding"), *((f"patient{n}", n % 2) for n in range(4))])
    )
    assert read(**followed(notes())) == {str(n): str(n // 2 % 2) for n in range(8)}


def test_advice_for_tables_of_splits_keeps_every_split():
    images(
        *(f"{s}/patient{n}/{n}.jpg" for s, part in (("train", "01"), ("val", "23")) for n in part)
    )
    write(Path("set/val.csv"), "path,label\n2.jpg,a\n3.jpg,b\n")
    write(Path("set/train.csv"), "path,label\n0.jpg,a\n1.jpg,a\n4.jpg,b\n")
    images("train/patient1/4.jpg")
    assert read("validation", **followed(notes())) == {"2": "a", "3": "b"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("blurred.txt", "p1.jpg\n"),
        ("folds.csv", table([("file", "fold"), *zip(FILES, "001122")])),
        ("words.txt", "hot dog\tsnack\ncat\tfeline\ndog\tcanine\n"),
        ("meta/skip.yaml", "skip: [p1.jpg]"),
        ("cut.json", '[{"file": "p1.jpg", '),
        ("labels.xls", "an old workbook"),
    ],
)
@pytest.mark.parametrize("has_table", [False, True])
def test_a_file_that_names_the_images_or_folders_is_mentioned(name, text, has_table):
    images(*(f"images/{label}/{file}" for file, label in FILES.items()))
    write(Path("set", name), text)
    write(Path("set/labels.csv"), table(FILES.items())) if has_table else None
    assert read() == ONE and Path(name).name in notes() and "--labels" not in notes()


def test_a_runs_own_files_and_a_wide_table_of_flags_are_not_taken_for_more_than_they_are():
    images(*FILES)
    rows = [(file, *(int(k == n % 3) for k in range(81))) for n, file in enumerate(FILES)]
    write(Path("set/t.csv"), table([("image", *range(100, 181)), *rows]))
    write(Path("set/runs/a/summary.json"), json.dumps({"suspects": RECORDS}))
    assert list(read().values()) == ["100", "101", "102"] * 2 and not notes()


def test_a_pattern_is_suggested_only_if_it_makes_classes():
    images(*(f"frame_{n}.jpg" for n in range(4)))
    assert "--label-pattern" not in headrace.check("set")["problems"][0]
    images(*(f"photo_{n}.jpg" for n in range(4)))
    advice = headrace.check("set")["problems"][0]
    assert open_dataset("set", **followed(advice)).classes == ["frame", "photo"]


def test_an_older_run_reads_what_it_did():
    images(*(f"{label}/{file}" for file, label in FILES.items()))
    write(Path("set/test_list.txt"), paths("test"))
    write(Path("set/cat/scan.dcm"), "not read then")
    assert read(data_version=1) == ONE
    images(*(f"{key}.jpg" for key in SEVERAL))
    write(Path("set/t.csv"), SEVERAL_LABELS["confidence.csv"])
    assert read(labels="t.csv", data_version=1) == {key: list("wxyz") for key in SEVERAL}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["a/1.nii.gz", "b/2.nii"], r"2 \.nii files; NIfTI is not supported"),
        (["1.svs"], r"1 \.svs file; whole-slide"),
        ([f"{c}/IM{n}" for c in "ab" for n in range(3)], r"6 files with no extension.*\.dcm"),
    ],
)
def test_what_is_not_read_is_named(files, words):
    for name in files:
        write(Path("set", name), "data")
    with pytest.raises(HeadraceError, match=words):
        open_dataset("set")


def test_a_missing_extra_is_named(monkeypatch):
    images(*FILES)
    write(Path("set/labels.xlsx"), workbook(Labels=FILES.items()))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"headrace\[tables\]"):
        open_dataset("set")


@pytest.mark.parametrize("padding", [0, 100_000])
def test_xml_entities_are_refused(padding):
    pytest.importorskip("defusedxml")
    images(*FILES)
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    doctype = f'<!DOCTYPE a [<!-- <annotations {" " * padding} --><!ENTITY e0 "lol">{laughs}]>'
    write(Path("set/annotations.xml"), doctype + cvat([("p0.jpg", ["&e9;"], "")]))
    with pytest.raises(HeadraceError, match="declares XML entities"):
        open_dataset("set")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (b" " * 10**7, "100 times its size"),
        (b'<row><c r="XFD1"/></row>' * 1300, "20,000,000 cells"),
    ],
    ids=["spaces", "far cells"],
)
def test_a_workbook_that_would_fill_the_memory_is_refused(rows, words):
    images(*FILES)
    sound = zipfile.ZipFile(io.BytesIO(workbook(Labels=FILES.items())))
    with zipfile.ZipFile("set/labels.xlsx", "w", zipfile.ZIP_DEFLATED) as bomb:
        for name in sound.namelist():
            bomb.writestr(name, sound.read(name).replace(b"</sheetData>", rows + b"</sheetData>"))
    with pytest.raises(HeadraceError, match=words):
        open_dataset("set")
