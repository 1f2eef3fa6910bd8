"""A student learns from a teacher."""

import shutil
from pathlib import Path

import pytest
import small_models
import torch
from datasets_for_tests import multi_label_set
from runs_for_tests import StopAt, assert_same_run, quick, read
from torch.nn import functional

import headrace
from headrace.config.sections.objective import ObjectiveSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.models.classifier import Classifier
from headrace.objectives.distillation import Distillation
from headrace.tasks.classification import CrossEntropy
from headrace.train.distillation import Teacher


@pytest.fixture(scope="module")
def teacher(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    return headrace.fit(
        **quick(photos, folder, image_size=24, lr=0.1, epochs=4, mean=[0.1] * 3)
    ).path


def test_the_loss_is_hintons_with_each_model_at_its_own_normalisation():
    student = Classifier(small_models.plain(3).eval(), PreprocessingSpec())
    teacher = Classifier(small_models.plain(3), PreprocessingSpec(mean=(0.1,) * 3)).eval()
    objective = Distillation(CrossEntropy(), 3, student, teacher, ((8, 8), (8, 8)), 0.75, 2.0)
    pixels, labels = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8), torch.tensor([0, 2, 3, 3])
    own, taught = student(pixels), teacher(pixels)
    soft = 4 * functional.kl_div(
        (own / 2).log_softmax(1), (taught / 2).softmax(1), reduction="none"
    ).sum(1)
    hard = functional.cross_entropy(own[:2], labels[:2], reduction="sum")
    expected = (0.25 * hard + 0.75 * soft[:2].sum() + soft[2:].sum()) / 4
    torch.testing.assert_close(
        objective(student.prepare(pixels), functional.one_hot(labels).float()), expected
    )


def test_unlabelled_images_teach_a_class_and_the_run_resumes_exactly(photos, teacher):
    shutil.copytree(photos, "set")
    Path("set/train/cat").rename("set/extra")
    shutil.move("set/extra", "extra")
    Path("set/train/cat").mkdir()
    settings = quick(
        "set", teacher=teacher, unlabeled_path="extra", mixup_alpha=0.2, lr=0.1, epochs=4
    )
    whole = headrace.fit(**{**settings, "run_dir": "whole"})
    assert whole.summary["steps"] == 24 and whole.summary["best"]["per_class"][2]["recall"] == 1
    assert all(
        word in Path("whole/report.html").read_text() for word in ("Teacher and student", "Latency")
    )
    headrace.fit(**settings, callbacks=[StopAt(9)])
    with pytest.raises(headrace.HeadraceError, match="teacher that differs"):
        headrace.fit(**{**settings, "teacher": "whole"}, resume=True)
    headrace.fit(run_dir="run", resume=True)
    assert_same_run("run", "whole")


def test_a_teacher_that_saw_the_held_out_images_is_pointed_out(photos):
    data = photos / "train"
    taught = headrace.fit(**quick(data, "teacher", holdout=0.1, epochs=1)).path
    for share, is_tainted in ((0.1, False), (0.4, True)):
        settings = quick(data, f"run{share}", teacher=taught, holdout=share, epochs=1)
        headrace.fit(**settings, callbacks=[StopAt(1)])
        run = headrace.fit(run_dir=f"run{share}", resume=True)
        for text in (str(run.summary["warnings"]), Path(run.path, "report.html").read_text()):
            assert ("The teacher was trained on another selection" in text) == is_tainted


def test_a_student_of_padded_images_has_its_teachers_shape(photos):
    taught = headrace.fit(**quick(photos, "teacher", image_size="32x128", resize_mode="pad")).path
    with pytest.raises(headrace.HeadraceError, match=r"16x32 and the teacher's 32x128.*distorted"):
        headrace.fit(**quick(photos, teacher=taught, image_size="16x32"))
    supervision = Teacher(taught, ObjectiveSpec())
    assert supervision.decoded_size(PreprocessingSpec(image_size=(16, 56))) == (37, 128)
    student = quick(photos, teacher=taught, image_size=128, auto_settings=["image_size"], epochs=1)
    assert read(headrace.fit(**student).path)["settings"]["image_size"] == [64, 256]


def test_multi_label():
    settings = quick(multi_label_set(), lr=0.03, optimizer="adam", epochs=4)
    headrace.fit(**{**settings, "run_dir": "teacher"})
    shutil.copytree("set", "extra")
    run = headrace.fit(**settings, teacher="teacher", teacher_weight=1, unlabeled_path="extra")
    assert run.summary["best"]["mean_average_precision"] > 0.9


def test_the_recipe_asks_for_a_teacher(photos):
    with pytest.raises(headrace.HeadraceError, match="--teacher"):
        headrace.fit("distill", data_path=photos)
