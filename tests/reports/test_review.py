"""The review page in a real browser, through to the run that reads its file."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser_for_tests import open_page, visible_faults
from datasets_for_tests import encode, picture, write, write_parquet
from runs_for_tests import quick

import headrace
from headrace.reports.run.suspects import in_summary

pytestmark = pytest.mark.slow

MARKUP, FORMULA = '<img src=x onerror="throw 1">, R&D é', "=1+1"


def probe(data, run_dir="run", **settings):
    return headrace.fit(**quick(data, run_dir, epochs=0, linear_probe=True, **settings))


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, path):
    with page.expect_download() as download:
        press(page, "s")
    assert download.value.suggested_filename == path
    download.value.save_as(path)
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def labels_of(data, **settings):
    splits = [headrace.open_dataset(data, name, **settings) for name in ("train", "validation")]
    return {
        Path(each.name(index)).name: each.classes[label]
        for each in splits
        for index, label in enumerate(each.labels)
    }


def test_decisions_by_keyboard_survive_a_reload_and_correct_the_next_runs(photos):
    shutil.copytree(photos, "set")
    for split in ("train", "validation"):
        Path("set", split, "bee").rename(Path("set", split, MARKUP))
        for number, file in enumerate(sorted(Path("set", split, MARKUP).iterdir())[:3]):
            file.rename(Path("set", split, "ant", f"{FORMULA} <b>{split}{number}.jpg"))
    expected, suspects = labels_of("set"), in_summary(probe("set").summary)
    names = [Path(each["id"]).name for each in suspects]
    assert {each["split"] for each in suspects[:5]} == {"train", "validation"}
    with open_page("run/review.html") as (page, faults):
        assert page.inner_text("#name") == suspects[0]["id"]
        assert page.inner_text("#accept span") == f"Accept {MARKUP}"
        press(page, "Enter", "k", "x", "n")
        page.keyboard.type(f"{FORMULA}\n")
        page.reload()
        press(page, "1", "u", "3")
        assert "5 decided" in page.inner_text("#progress")
        rows = saved(page, "corrections.csv")
        faults += visible_faults(page)
    assert rows[0] == ["image", "label"] and rows[4][1] == f"'{FORMULA}"
    expected.update({names[0]: MARKUP, names[3]: FORMULA, names[4]: "cat"})
    del expected[names[2]]
    assert labels_of("set", corrections="corrections.csv") == expected

    again = in_summary(probe("set", "again", corrections="corrections.csv").summary)
    assert FORMULA in headrace.load_model("again").classes
    with open_page("again/review.html") as (page, _):
        page.locator("#all button").nth([each["id"] for each in again].index(rows[2][0])).click()
        assert page.inner_text("#decision") == "Decided: ant"
        press(page, "x")
        saved(page, "corrections.csv")
    del expected[names[1]]
    assert labels_of("set", corrections="corrections.csv") == expected


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_flags_and_numbers_are_decided_by_touch(task):
    rows = ["image,a,b"]
    for n in range(40):
        write(Path(f"set/{n}.jpg"), encode(picture(n, (16, 16), n % 2)))
        flags = n % 2, int(n % 3 == 0)
        rows.append("{}.jpg,{},{}".format(n, *((90, 90) if n == 5 and task[0] == "r" else flags)))
    write(Path("set/labels.csv"), "\n".join(rows))
    reading = {"task": task, "label_column": ["a", "b"]}
    first = in_summary(probe("set", **reading).summary)[0]
    expected = headrace.open_dataset("set", **reading).labels.copy()
    with open_page("run/review.html", has_touch=True, viewport={"width": 360, "height": 740}) as (
        page,
        _,
    ):
        if task == "multilabel":
            page.locator("#classes button").nth(1).tap()
            page.tap("#accept")
            expected[first["index"], 1] ^= 1
        else:
            for field, number in zip(page.locator("#typed input").all(), ("-1.5", "2e3")):
                field.fill(number)
            page.tap("#typed button")
            expected[first["index"]] = -1.5, 2000
        saved(page, "corrections.csv")
    found = headrace.open_dataset("set", **reading, corrections="corrections.csv").labels
    np.testing.assert_array_equal(found, expected)


def test_images_that_are_numbered_in_each_split_are_told_apart():
    write_parquet(Path("set"), train=24, validation=12)
    Path("wrong.csv").write_text("image,label,split\n0,cat,train\n0,cat,validation\n")
    before = headrace.open_dataset("set", "validation").labels.tolist()
    suspects = in_summary(probe("set", corrections="wrong.csv").summary)
    place = [(each["split"], each["index"]) for each in suspects].index(("validation", 0))
    with open_page("run/review.html") as (page, _):
        press(page, *["ArrowRight"] * place, "Enter")
        saved(page, "corrections.csv")
    train, validation = (
        headrace.open_dataset("set", name, corrections="corrections.csv")
        for name in ("train", "validation")
    )
    assert validation.labels.tolist() == before and train.classes[train.labels[0]] == "cat"
