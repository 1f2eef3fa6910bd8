"""A model is scored on its run's holdout for as long as the same images are held out."""

import shutil
from pathlib import Path

import pytest
from datasets_for_tests import encode, picture, table, write, write_folder
from runs_for_tests import quick

import headrace

EXPORT = ["export", "--checkpoint", "run", "--output", "out", "--candidates", "onnxruntime"]


def labelled(changes=()):
    rows = {n: "ab"[n % 2] for n in range(28)}
    for n in rows:
        write(Path(f"set/{n}.png"), encode(picture(n, (20, 20)), "PNG"))
    cells = [
        (n, label, "train" if n < 24 else "test") for n, label in {**rows, **dict(changes)}.items()
    ]
    write(Path("set/t.csv"), table([("image", "label", "split"), *cells]))


def ids(cli, split):
    found = cli("predict", "--checkpoint", "run", "--split", split, "--json").json
    return [int(each["id"]) for each in found["predictions"]]


@pytest.fixture
def student(photos):
    teacher = headrace.fit(**quick(photos, "teacher", epochs=1)).path
    shutil.copytree(photos / "train", "set", ignore=shutil.ignore_patterns("ant"))
    return headrace.fit(**quick("set", teacher=teacher, holdout=0.3, epochs=1))


def test_a_student_with_fewer_classes_than_its_teacher(student):
    model, best = headrace.load_model("run"), student.summary["best"]
    shutil.copytree("set", "moved")
    for found in (model.evaluate(), model.evaluate("moved")):
        assert (found["samples"], found["loss"]) == (best["samples"], best["loss"])


@pytest.mark.slow
def test_that_student_is_exported(cli, student):
    pytest.importorskip("onnxruntime")
    cli(*EXPORT)
    assert headrace.load_model("out").evaluate()["top1"] == student.summary["best"]["top1"]


def test_a_corrected_label_leaves_the_holdout_and_the_test_split(cli):
    labelled()
    headrace.fit(**quick("set", holdout=0.3, epochs=1))
    held, trained = ids(cli, "validation"), ids(cli, "train")
    labelled({trained[0]: "ba"[trained[0] % 2]})
    assert ids(cli, "test") == [24, 25, 26, 27] and ids(cli, "validation") == held
    labelled({held[0]: ""})
    assert ids(cli, "validation") == held[1:]


def test_a_training_image_moved_to_its_right_folder():
    write_folder(Path("set"), train=24)
    run = headrace.fit(**quick("set", holdout=0.2, epochs=1))
    file = Path(headrace.open_dataset("set", holdout=0.2).name(0))
    file.rename(Path("set/train/bee", file.name))
    assert headrace.load_model("run").evaluate()["loss"] == run.summary["best"]["loss"]


@pytest.fixture
def shifted():
    labelled()
    headrace.fit(**quick("set", folds=3, epochs=1))
    labelled({0: "b", 2: "b", 4: ""})


def test_a_shifted_holdout_blocks_only_itself(cli, shifted):
    assert ids(cli, "test") == [24, 25, 26, 27]
    assert headrace.load_model("run").evaluate(split="test")["samples"] == 4
    for command in ("validate", "predict"):
        refused = cli(command, "--checkpoint", "run", "--split", "val", status=1)
        assert "has changed since the run" in refused.err


@pytest.mark.slow
def test_a_shifted_holdout_still_verifies_an_export(cli, shifted):
    pytest.importorskip("onnxruntime")
    assert "may include images that the model trained on" in cli(*EXPORT).err
