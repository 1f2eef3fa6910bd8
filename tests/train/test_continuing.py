"""A run that continues another trains on both datasets, and keeps their held-out images apart."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets_for_tests import CLASSES, multi_label_set, table, write, write_folder, write_shards
from runs_for_tests import StopAt, assert_same_run, quick, read

import headrace
from headrace.errors import DatasetError, SettingsError

OLD, NEW = [CLASSES[0], CLASSES[2]], CLASSES[1]
PROBE = {"linear_probe": True, "epochs": 0, "holdout": 0.25}


@pytest.fixture
def earlier():
    """A probe of old/, which lacks the class that is in new/."""
    Path(write_folder(Path("all"), train=48), "train").rename("old")
    Path("new").mkdir()
    Path("old", NEW).rename(Path("new", NEW))
    return headrace.fit(**quick("old", "first", **PROBE))


def files_of(cli, run, split):
    found = cli("predict", "--checkpoint", run, "--split", split, "--json").json["predictions"]
    return {each["file"] for each in found}


def test_a_class_is_added_and_the_old_ones_are_scored_on_the_same_images(earlier, cli):
    held, trained = (files_of(cli, "first", split) for split in ("val", "train"))
    printed = cli("train", "--continue-from", "first", "--data-path", "new", "--run-dir", "run").out
    model, added = headrace.load_model("run"), {str(f.absolute()) for f in Path("new").glob("*/*")}
    assert model.classes == [*OLD, NEW] and read("run")["step"] == 0
    assert files_of(cli, "run", "val") - added == held
    assert files_of(cli, "run", "train") == (trained | added) - files_of(cli, "run", "val")
    truth = [model.classes.index(Path(file).parent.name) for file in held]
    right = (model.predict(list(held)).argmax(1) == truth).sum()
    before = earlier.summary["best"]["top1_correct"]
    assert f"({before} of {len(held)}) before" in printed
    assert f"({right} of {len(held)}) after" in printed
    assert "Before and after" in Path("run/report.html").read_text()


def test_copies_of_the_earlier_images_keep_their_split(earlier, cli):
    held, trained = (files_of(cli, "first", split) for split in ("val", "train"))
    shutil.copytree("old", "new", dirs_exist_ok=True)
    shutil.copy(min(held), Path("new", NEW, "renamed.jpg"))
    headrace.fit(continue_from="first", data_path="new", run_dir="run", holdout=0)
    assert files_of(cli, "run", "val") == held
    assert len(files_of(cli, "run", "train") - trained) == len(list(Path("new", NEW).iterdir())) - 1


def test_a_chain_keeps_each_runs_data_and_corrections(earlier, cli):
    dropped = [str(min(Path(folder).glob("*/*")).absolute()) for folder in ("old", "new")]
    fixes = write(Path("fixes.csv"), table([("image", "label"), *((name, "") for name in dropped)]))
    headrace.fit(continue_from="first", data_path="new", corrections=fixes, run_dir="second")
    fixes.unlink()
    shutil.rmtree("first")
    shards = write_shards(Path("shards"), "tfrecord", split="validation")
    headrace.fit(continue_from="second", data_path=shards, run_dir="third")
    files = files_of(cli, "third", "train") | files_of(cli, "third", "val")
    assert len(files) == 48 - 2 + 12 and not files & {*dropped}


def test_it_resumes_exactly_without_the_earlier_run(earlier):
    settings = quick("new", continue_from="first", holdout=0.25)
    headrace.fit(**{**settings, "run_dir": "whole"})
    headrace.fit(**settings, callbacks=StopAt(2))
    shutil.rmtree("first")
    headrace.fit(run_dir="run", resume=True)
    assert_same_run("run", "whole")


def test_it_outlasts_the_folder_of_a_corrected_run(earlier, cli):
    dropped = str(min(Path("old").glob("*/*")).absolute())
    fixes = write(Path("fixes.csv"), table([("image", "label"), (dropped, "")]))
    headrace.fit(continue_from="first", corrections=fixes, run_dir="second")
    settings = quick("new", continue_from="second", holdout=0.25)
    headrace.fit(**{**settings, "run_dir": "whole"})
    headrace.fit(**settings, callbacks=StopAt(2))
    shutil.rmtree("second")
    fixes.unlink()
    headrace.fit(run_dir="run", resume=True, callbacks=StopAt(3))
    Path("run").rename("moved")
    headrace.fit(run_dir="moved", resume=True, callbacks=StopAt(0))
    torch.testing.assert_close(read("moved")["model"], read("whole")["model"], atol=0, rtol=0)
    headrace.fit(continue_from="whole", run_dir="last", **PROBE)
    shutil.rmtree("whole")
    files = files_of(cli, "last", "train") | files_of(cli, "last", "val")
    assert len(files) == 47 and dropped not in files


def test_it_says_what_the_loss_of_the_earlier_data_costs(earlier):
    Path("old", OLD[0]).rename(Path("new", OLD[0]))
    shutil.rmtree("old")
    run = headrace.fit(continue_from="first", data_path="new", run_dir="run")
    assert "no longer at" in run.summary["warnings"][0] and "forget" in run.summary["warnings"][0]
    assert headrace.load_model("run").classes == [*OLD, NEW]


def test_a_holdout_that_has_shifted_and_another_task_are_refused(earlier):
    with pytest.raises(SettingsError, match="keeps its task"):
        headrace.fit(continue_from="first", data_path="new", task="regression")
    headrace.fit(**quick("old", "folded", **PROBE, folds=3))
    min(Path("old").glob("*/*")).unlink()
    with pytest.raises(DatasetError, match="has changed since"):
        headrace.fit(continue_from="folded", data_path="new")


@pytest.mark.parametrize(("task", "column"), [("regression", "price"), ("ordinal", "grade")])
def test_numbers_and_grades(measured, task, column):
    header, *rows = measured.read_text().splitlines()
    is_new = [row.split(",")[3] == "2" for row in rows]
    for name, wanted in (("old", False), ("new", True)):
        kept = [row for row, new in zip(rows, is_new) if new == wanted]
        write(Path(f"{name}.csv"), "\n".join([header, *kept]))
    own = {"task": task, "label_column": column, "labels": "old.csv", **PROBE}
    first = headrace.fit(**quick(measured.parent, "first", **own))
    added = {"data_path": measured.parent, "labels": "new.csv"}
    run = headrace.fit(
        continue_from="first", **added, run_dir="run", linear_probe=False, epochs=1, lr=0
    )
    assert run.summary["best"]["samples"] == 24
    if task == "ordinal":
        assert headrace.load_model("run").classes == list("01234")
    else:
        torch.testing.assert_close(
            read("run")["model"]["head.bias"], read("first")["model"]["head.bias"]
        )
        assert read("run")["label_statistics"]["std"] == read("first")["label_statistics"]["std"]
        assert run.summary["best"]["mae"] != first.summary["best"]["mae"]


def test_a_multi_label_run_gains_a_class_from_folders(earlier):
    first = headrace.fit(**quick(multi_label_set(), "tags", **PROBE))
    run = headrace.fit(continue_from="tags", data_path="new", run_dir="run")
    assert headrace.load_model("run").classes == ["b", "g", "r", NEW]
    scores = run.summary["continued"]
    assert scores["before"]["samples"] == scores["after"]["samples"] == 16
    key = "mean_average_precision"
    assert scores["before"][key] == pytest.approx(first.summary["best"][key])
    images = headrace.open_dataset("set", "validation")
    old = headrace.load_model("run").predict(images)[:, :3]
    expected = pytest.importorskip("sklearn.metrics").average_precision_score(images.labels, old)
    assert scores["after"][key] == pytest.approx(expected)


def test_plain_weights_keep_the_rows_of_classes_with_the_same_name(earlier, photos):
    headrace.fit(**quick(photos, weights="first", lr=0, epochs=1))
    for key in ("head.weight", "head.bias"):
        torch.testing.assert_close(read("run")["model"][key][[0, 2]], read("first")["model"][key])
