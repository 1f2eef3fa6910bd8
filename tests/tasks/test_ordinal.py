"""Grades: the metrics against scikit-learn's, and a loss and a probe that use the order."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from runs_for_tests import quick

import headrace
from headrace.tasks.base import Scores
from headrace.tasks.classification import Classification
from headrace.tasks.ordinal import OrderedCrossEntropy, Ordinal

sk = pytest.importorskip("sklearn.metrics")
GRADES = list("01234")


def scored(task, outputs, labels):
    columns = task.score(torch.as_tensor(outputs).float(), torch.tensor(labels))
    return Scores(task, columns, labels, np.empty(0))


@pytest.mark.parametrize("present", [[0, 1, 2, 3, 4], [0, 1, 4]])
def test_the_metrics_equal_scikit_learns(present):
    random = np.random.default_rng(0)
    labels = random.choice(present, 90)
    said = np.where(random.random(90) < 0.6, labels, random.choice(present, 90))
    found = scored(Ordinal(GRADES, 1), np.eye(5)[said], labels).summary()
    expected = {
        "quadratic_kappa": sk.cohen_kappa_score(labels, said, labels=range(5), weights="quadratic"),
        "mae": sk.mean_absolute_error(labels, said),
        "baseline_mae": sk.mean_absolute_error(labels, np.ones(90)),
        "top1": sk.accuracy_score(labels, said),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_the_reports_table_is_the_confusion_matrix_and_far_misses_come_first():
    labels, said = np.array([0, 0, 1, 4, 2, 3]), [1, 0, 1, 0, 4, 3]
    scores = scored(Ordinal(GRADES, 1), np.eye(5)[said] * [[9], [1], [1], [1], [2], [1]], labels)
    (table,) = scores.task.sections(scores)
    assert [list(map(int, row[1:])) for row in table.rows] == sk.confusion_matrix(
        labels, said
    ).tolist()
    assert np.argsort(-scores.task.errors(scores))[:3].tolist() == [3, 4, 0]


def test_the_loss_adds_the_squared_cramer_distance_to_cross_entropy():
    energy_distance = pytest.importorskip("scipy.stats").energy_distance
    logits, labels = 4 * torch.eye(5), torch.zeros(5, dtype=torch.long)
    found = OrderedCrossEntropy().per_image(logits, torch.eye(5)[labels])
    gaps = [energy_distance(range(5), [0], row) ** 2 / 2 for row in logits.softmax(1).numpy()]
    plain = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    np.testing.assert_allclose(found, plain.numpy() + gaps, rtol=1e-4)
    assert (found.diff() > 0).all()


def test_from_few_images_the_probe_beats_one_that_ignores_the_order():
    random = np.random.default_rng(0)
    features = torch.tensor(random.normal(size=(2060, 40)), dtype=torch.float32)
    labels = np.digitize(features[:, :4].sum(1), [-1.7, -0.5, 0.5, 1.7])
    errors = []
    for task in (Ordinal(GRADES, 2), Classification(GRADES)):
        fit = task.fit_probe(features[:60], labels[:60], np.arange(60) % 5, False)
        said = (features[60:] @ fit.weight.T + fit.bias).argmax(1)
        errors.append(sk.mean_absolute_error(labels[60:], said))
    assert errors[0] < 0.7 * errors[1]


def test_named_grades_keep_their_order_on_another_dataset(photos):
    order = ["cat", "ant", "bee"]
    run = headrace.fit(**quick(photos, task="ordinal", class_order=order, epochs=1))
    shutil.copytree(photos / "validation", "other", ignore=shutil.ignore_patterns("ant"))
    model, files = headrace.load_model(run.path), sorted(Path("other").rglob("*.jpg"))
    labels = [order.index(file.parent.name) for file in files]
    assert model.classes == order
    assert model.evaluate("other")["mae"] == pytest.approx(
        sk.mean_absolute_error(labels, model.predict(files).argmax(1))
    )


def test_a_student_cannot_have_another_order_than_its_teacher(photos):
    settings = quick(photos, task="ordinal", epochs=1)
    teacher = headrace.fit(**{**settings, "run_dir": "teacher"}, class_order=["cat", "ant", "bee"])
    with pytest.raises(headrace.HeadraceError, match=r"another order .* cat, ant, bee"):
        headrace.fit(**settings, class_order=["ant", "cat", "bee"], teacher=teacher.path)


def test_measurements_and_a_skipped_grade_are_pointed_out(cli, measured):
    shutil.copytree(measured.parent, "set")
    rows = measured.read_text().splitlines()
    Path("set/gap.csv").write_text("\n".join(row for row in rows if row.split(",")[3] != "2"))
    for table, column, words in (
        ("labels", "price", "--task regression"),
        ("gap", "grade", "no grade between 1 and 3"),
    ):
        flags = f"set/{table}.csv --task ordinal --no-audit --label-column {column}"
        assert words in cli("check", *flags.split()).err
