"""A task for numbers works wherever classification does."""

import shutil
from pathlib import Path

import pytest
import torch
from ipu_for_tests import TINY, flags, standin  # noqa: F401
from runs_for_tests import TORCHRUN, StopAt, assert_same_run, finish, flat, launch, quick, read

import headrace

CASES = {
    "regression": ("price", "r2"),
    "ordinal": ("grade", "quadratic_kappa"),
}
"""Each task's column, and a metric that is 0 by chance and 1 at best."""


@pytest.fixture(scope="module", params=CASES)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def settings(task, measured):
    own = {"task": task, "label_column": CASES[task][0], "optimizer": "adam", "lr": 0.01}
    return quick(measured, **own, epochs=10)


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return headrace.fit(**{**settings, "run_dir": tmp_path_factory.mktemp("run")})


def has_learnt(run, task):
    return run.summary["best"][CASES[task][1]] > 0.75 and not any(
        "no better" in warning for warning in run.summary["warnings"]
    )


def test_from_scratch_and_then_validate_and_compare(cli, run, task):
    assert has_learnt(run, task) and headrace.load_model(run.path).task == task
    found = cli("validate", "--checkpoint", run.path, "--json").json
    assert flat(found).items() <= flat(run.summary["best"]).items()
    assert "MAE" in cli("validate", "--checkpoint", run.path, "--report").out
    assert "Largest errors" in Path("validation.html").read_text()
    assert "MAE" in cli("compare", run.path, run.path).out


@pytest.mark.parametrize(("recipe", "epochs"), [("probe", 0), ("finetune", 1)])
def test_the_recipes_from_other_weights(photos, settings, task, recipe, epochs):
    start = headrace.fit(**quick(photos, "start", epochs=1)).path
    run = headrace.fit(recipe, **{**settings, "weights": start, "epochs": epochs, "lr": 1e-4})
    assert has_learnt(run, task)


def test_distillation_with_unlabelled_images(run, settings, task, measured):
    shutil.copytree(measured.parent, "extra", ignore=shutil.ignore_patterns("*.csv", "[789]?.png"))
    taught = {"teacher": run.path, "teacher_weight": 1, "unlabeled_path": "extra", "epochs": 6}
    student = headrace.fit(
        "distill", **{**settings, **taught, "pretrained": False, "color_jitter": 0}
    )
    assert has_learnt(student, task) and student.summary["steps"] == 6 * ((72 + 70) // 8)
    assert "Teacher and student" in (student.path / "report.html").read_text()


def test_a_teacher_for_another_task_is_refused(photos, settings, task):
    teacher = headrace.fit(**quick(photos, "teacher", epochs=1)).path
    with pytest.raises(
        headrace.HeadraceError, match=f"for the task classification, and not {task}"
    ):
        headrace.fit(**settings, teacher=teacher)


@pytest.mark.parametrize(
    "split",
    [{"holdout": 0.25}, {"folds": 4, "fold": 1}, {"holdout": 0.25, "group_column": "street"}],
    ids=str,
)
def test_held_out_images_are_those_that_validate_scores(settings, measured, split):
    run = headrace.fit(
        **{**settings, "data_path": measured.with_name("all.csv"), "epochs": 1}, **split
    )
    found = headrace.load_model(run.path).evaluate()
    assert 12 <= found["samples"] == 96 - read(run.path)["dataset"]["number of images"]
    assert found["mae"] == run.summary["best"]["mae"]


def test_a_pack_remembers_the_task_and_its_model_scores_the_table(run, settings, task, measured):
    headrace.pack(measured, "pack", task=task, label_column=CASES[task][0])
    packed = headrace.fit(**{**settings, "data_path": "pack", "task": "auto", "label_column": ()})
    torch.testing.assert_close(read(packed.path)["model"], read(run.path)["model"], atol=0, rtol=0)
    found = headrace.load_model(packed.path).evaluate(measured, label_column=CASES[task][0])
    assert found["mae"] == run.summary["best"]["mae"]


def test_a_stopped_run_resumes_exactly(settings):
    eventful = {**settings, "epochs": 2, "mixup_alpha": 0.3, "ema_decay": 0.8, "linear_probe": True}
    headrace.fit(**{**eventful, "run_dir": "whole"})
    assert headrace.fit(**eventful, callbacks=[StopAt(11)]).summary["stopped"]
    headrace.fit(run_dir="run", resume=True)
    assert_same_run("run", "whole")


def test_a_model_no_better_than_the_median_is_called_that(settings, measured):
    shutil.copytree(measured.parent, "blank")
    for file in Path("blank").glob("*.png"):
        shutil.copy(measured.with_name("0.png"), file)
    run = headrace.fit(**{**settings, "data_path": "blank/labels.csv", "epochs": 1})
    for text in (run.summary["warnings"][0], (run.path / "report.html").read_text()):
        assert "no better than always answering the median" in text


def shared(task, measured):
    return {
        **TINY,
        "data_path": measured,
        "task": task,
        "label_column": CASES[task][0],
        "epochs": 1,
        "lr": 0.01,
    }


def assert_alike(found, expected):
    torch.testing.assert_close(read(found)["model"], read(expected)["model"], atol=1e-4, rtol=0)
    assert flat(read(found)["validation"]) == pytest.approx(
        flat(read(expected)["validation"]), rel=1e-3
    )


def test_the_ipu_stand_in_takes_the_cpus_updates(poptorch, task, measured):
    for device in ("cpu", "ipu"):
        headrace.fit(**shared(task, measured), device=device, run_dir=device, mixup_alpha=0.2)
    assert_alike("ipu", "cpu")


@pytest.mark.slow
def test_two_processes_take_the_updates_of_one(task, measured):
    own = {**shared(task, measured), "device": "cpu", "linear_probe": True}
    headrace.fit(**own, run_dir="alone")
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "headrace", "train"]
    finish(launch([*torchrun, *flags(**own, run_dir="two")]))
    assert_alike("two", "alone")


@pytest.mark.slow
def test_an_export_scores_as_its_checkpoint(cli, run):
    pytest.importorskip("onnxruntime")
    cli("export", "--checkpoint", run.path, "--output", "out", "--candidates", "onnxruntime")
    found = cli("validate", "--checkpoint", "out", "--json").json
    expected = {key: run.summary["best"][key] for key in found}
    assert flat(found) == pytest.approx(flat(expected), rel=1e-3)
