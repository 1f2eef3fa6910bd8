"""Numbers for labels: against scikit-learn, and in the labels' own units by every route."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_models
import torch
from browser_for_tests import check_page
from PIL import Image
from runs_for_tests import quick, read

import headrace
from headrace import HeadraceError
from headrace.tasks.base import Scores, warnings_about
from headrace.tasks.regression import Regression
from headrace.tasks.ridge_regression import STRENGTHS, fit_ridge

sk = pytest.importorskip("sklearn.metrics")
TARGETS = ["price", "depth"]


def regression(data, run_dir="run", **settings):
    own = {"task": "regression", "label_column": TARGETS, "optimizer": "adam", "lr": 0.01}
    return quick(data, run_dir, **{**own, **settings})


def column(table, name, split):
    rows = [row for row in csv.DictReader(table.open()) if row["split"] == split]
    return [table.parent / row[name] if name == "image" else float(row[name]) for row in rows]


def truth(table, split):
    return np.transpose([column(table, name, split) for name in TARGETS])


@pytest.fixture(scope="module")
def run(measured, tmp_path_factory):
    return headrace.fit(**regression(measured, tmp_path_factory.mktemp("run"), epochs=12))


@pytest.fixture(scope="module")
def files(measured):
    return column(measured, "image", "val")


@pytest.fixture(scope="module")
def predicted(run, files):
    return headrace.load_model(run.path).predict(files)


def test_targets_of_any_size_are_learnt_and_scored_as_scikit_learn_does(run, measured, predicted):
    labels, best = truth(measured, "val"), run.summary["best"]
    median = np.broadcast_to(np.median(truth(measured, "train"), axis=0), labels.shape)
    for scores, part in zip([best, *best["per_target"]], [slice(None), 0, 1]):
        pair = labels[:, part], predicted[:, part]
        expected = {
            "mae": sk.mean_absolute_error(*pair),
            "rmse": sk.root_mean_squared_error(*pair),
            "r2": sk.r2_score(*pair),
            "baseline_mae": sk.mean_absolute_error(pair[0], median[:, part]),
        }
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)
        assert scores["r2"] > 0.9
    assert run.summary["warnings"] == [] and "MAE" in repr(run)
    assert best["mae"] == min(
        line["validation"]["mae"] for line in run.metrics if "validation" in line
    )


def summary_of(labels, outputs):
    task = Regression(["y"], [0.0], [1.0], [0.0])
    labels, outputs = (
        torch.tensor(each, dtype=torch.float64)[:, None] for each in (labels, outputs)
    )
    summary = Scores(task, task.score(outputs, labels), labels.numpy(), np.empty(0)).summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    return summary, task.describe(summary), warnings_about(task, summary)


@pytest.mark.parametrize("outputs", [[0.1, 0.1, 0.1], [0.1, 0.2, 0.3]])
def test_r2_of_constant_labels_is_scikit_learns(outputs):
    labels = [0.5] * 3
    assert summary_of(labels, outputs)[0]["r2"] == sk.r2_score(labels, outputs)
    assert summary_of(labels, labels)[0]["r2"] == sk.r2_score(labels, labels)


def test_one_image_and_outputs_that_are_not_finite_still_give_a_summary():
    summary, _, warnings = summary_of([1.0], [0.9])
    assert summary["r2"] is None and "may be no better" in warnings[0]
    summary, text, warnings = summary_of([1.0, 2.0], [np.nan, 2.0])
    assert summary["mae"] is None and "undefined" in text and "not finite" in warnings[0]


def test_the_probe_is_scikit_learns_ridge_at_the_strength_that_its_search_picks():
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    random, folds = np.random.default_rng(0), np.arange(80) % 5
    features = 3 + random.normal(size=(80, 30))
    targets = features[:, :2] + random.normal(size=(80, 2)) * [0.2, 2]
    fit = fit_ridge(torch.tensor(features).float(), torch.tensor(targets).float(), folds)
    for target, values in enumerate(targets.T):
        alphas = STRENGTHS.numpy() * features.var(axis=0).mean()
        held_out = [
            cross_val_predict(Ridge(64 * alpha), features, values, cv=PredefinedSplit(folds))
            for alpha in alphas
        ]
        best = np.argmin([sk.mean_squared_error(values, each) for each in held_out])
        ridge = Ridge(80 * alphas[best]).fit(features, values)
        np.testing.assert_allclose(fit.held_out[:, target], held_out[best], atol=1e-4)
        np.testing.assert_allclose(fit.weight[target], ridge.coef_, atol=1e-4)
        assert float(fit.bias[target]) == pytest.approx(ridge.intercept_, abs=1e-4)


def test_training_is_a_torch_loop_on_standardised_targets(measured):
    torch.manual_seed(0)
    ours, theirs = small_models.plain(2), small_models.plain(2)
    theirs.load_state_dict(ours.state_dict())
    plain = {"optimizer": "sgd", "lr_schedule": "constant", "micro_batch_size": 72, "epochs": 3}
    whole = {"train_crop": "center", "horizontal_flip": False}
    run = headrace.fit(**regression(measured, model=ours, **plain, **whole))
    pipeline, labels = headrace.load_model(run.path).pipeline, truth(measured, "train")
    images = torch.stack(
        [pipeline(Image.open(each)) for each in column(measured, "image", "train")]
    )
    targets = torch.tensor((labels - labels.mean(0)) / labels.std(0)).float()
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(theirs(images), targets).backward()
        optimizer.step()
    torch.testing.assert_close(read(run.path)["model"], theirs.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_module_gives_the_labels_units_too(run, files, predicted):
    model = headrace.load_model(run.path)
    assert (model.task, model.classes, model.multi_label) == ("regression", TARGETS, False)
    with torch.no_grad():
        found = model.module(model.pipeline(Image.open(files[0]))[None])
    np.testing.assert_allclose(found, predicted[:1], rtol=1e-4)
    assert model.predict([]).shape == (0, 2) and model.heat_map(files[0], "depth").label == 1


def test_predict_prints_numbers_that_a_spreadsheet_can_add(cli, run, files, predicted):
    command = "predict", "--checkpoint", run.path, files[0]
    headings, row = csv.reader(io.StringIO(cli(*command, "--csv").out))
    assert headings == ["file", *TARGETS] and predicted[0, 1] < 0
    assert list(map(float, row[1:])) == pytest.approx(predicted[0], rel=1e-5)
    values = cli(*command, "--json").json["predictions"][0]["values"]
    assert values == pytest.approx(dict(zip(TARGETS, predicted[0])), rel=1e-5)
    assert f"{values['price']:,.0f}" in cli(*command).out
    assert "ranks classes" in cli(*command, "--top-k", 2, status=1).err
    assert "means nothing for regression" in cli(*command, "--threshold", 0.2, status=1).err


def test_another_table_is_matched_by_its_columns_names(run, measured):
    shutil.copytree(measured.parent, "other")
    model, own = headrace.load_model(run.path), run.summary["best"]
    found = model.evaluate("other/labels.csv", label_column=["noise", "depth", "price"])
    assert [row["mae"] for row in found["per_target"]] == [row["mae"] for row in own["per_target"]]
    with pytest.raises(HeadraceError, match=r"predicts price, depth, and .* gives price, noise"):
        model.evaluate("other/labels.csv", label_column=["price", "noise"])


def test_a_model_of_classes_is_not_scored_on_numbers(photos, measured):
    model = headrace.load_model(headrace.fit(**quick(photos, epochs=1)).path)
    with pytest.raises(HeadraceError, match="predicts classes"):
        model.evaluate(measured, task="regression", label_column="price")


@pytest.mark.parametrize(
    "setting",
    [
        {"label_smoothing": 0.1},
        {"class_balance": "sampler"},
        {"logit_adjustment": True},
        {"teacher_temperature": 2},
        {"best_metric": "macro_f1"},
    ],
    ids=str,
)
def test_a_setting_for_classes_is_refused_by_name(measured, setting):
    headrace.pack(measured, "pack", task="regression", label_column="price")
    for settings in (regression(measured), quick("pack")):
        with pytest.raises(HeadraceError, match=f"{next(iter(setting))}.* regression"):
            headrace.fit(**settings, **setting)
    assert not Path("run").exists()


def test_a_recipes_own_settings_for_classes_give_way():
    assert headrace.load_config("finetune").label_smoothing
    assert not headrace.load_config("finetune", task="regression").label_smoothing


def test_a_head_is_kept_only_for_the_labels_that_it_was_scaled_for(run, measured):
    frozen = {"weights": run.path, "lr": 0, "epochs": 1, "frozen_batchnorm": True}
    same = headrace.fit(**regression(measured, "same", **frozen))
    assert same.summary["best"]["mae"] == pytest.approx(run.summary["best"]["mae"], rel=1e-4)
    other = headrace.fit(**regression(measured, "other", **frozen, include="?[0-4].png"))
    assert not torch.equal(
        *(read(each.path, "best")["model"]["head.bias"] for each in (run, other))
    )


def test_a_loaded_module_can_be_trained_further(run, measured):
    module = headrace.load_model(run.path).module
    again = headrace.fit(
        **regression(measured, model=module, lr=0, epochs=1, frozen_batchnorm=True)
    )
    assert again.summary["best"]["mae"] == pytest.approx(run.summary["best"]["mae"], rel=1e-4)


def test_a_callers_own_pairs_and_loss(measured, files):
    train, held = (
        list(zip(column(measured, "image", split), column(measured, "price", split)))
        for split in ("train", "val")
    )
    settings = regression(None, label_column=(), epochs=8, loss=torch.nn.L1Loss())
    run = headrace.fit(train_set=train, validation_set=held, **settings)
    found = headrace.load_model(run.path).predict(files)[:, 0]
    assert sk.r2_score(column(measured, "price", "val"), found) > 0.85


def test_a_mistyped_label_is_the_probes_first_suspect(run, measured):
    shutil.copytree(measured.parent, "set")
    price = column(measured, "price", "train")[7]
    Path("set/labels.csv").write_text(
        measured.read_text().replace(f"{price:.0f}", f"{price / 10:.0f}")
    )
    probed = headrace.fit("probe", **regression("set/labels.csv", weights=run.path, epochs=0))
    assert probed.summary["suspects"][0]["id"] == "7.png"


def test_an_export_gives_the_labels_units_and_can_teach(cli, run, measured, files, predicted):
    onnxruntime = pytest.importorskip("onnxruntime")
    flags = "--candidates onnxruntime onnxruntime-int8 --measure-time 0.05 --batch-sizes 1"
    report = cli(
        "export", "--checkpoint", run.path, "--output", "out", *flags.split(), "--json"
    ).json
    assert report["metric"] == "r2" and report["model_onnx"]["verified"]
    assert report["original_top1"] == pytest.approx(run.summary["best"]["r2"], abs=1e-4)
    model = headrace.load_model("out")
    images = torch.stack([model.pipeline(Image.open(file)) for file in files])
    session = onnxruntime.InferenceSession("out/model.onnx")
    (found,) = session.run(["predictions"], {"images": images.numpy()})
    np.testing.assert_allclose(found, predicted, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(model.module(images), model.predict(files), rtol=1e-4, atol=1e-6)
    assert model.evaluate()["r2"] >= run.summary["best"]["r2"] - 0.0101
    student = headrace.fit(**regression(measured, teacher="out", teacher_weight=1, epochs=8))
    assert student.summary["best"]["r2"] > 0.8


@pytest.mark.slow
def test_labels_too_fine_for_float32_keep_their_digits(cli, measured, files):
    pytest.importorskip("onnxruntime")
    pairs = zip(column(measured, "image", "train"), column(measured, "price", "train"))
    train = [(image, 1.7e9 + price / 1e4) for image, price in pairs]
    run = headrace.fit(train_set=train, **regression(None, label_column=(), epochs=4))
    flags = "--candidates onnxruntime --measure-time 0.05 --batch-sizes 1 --data-path loose"
    shutil.copytree(measured.parent, "loose", ignore=shutil.ignore_patterns("*.csv"))
    cli("export", "--checkpoint", run.path, "--output", "out", *flags.split())
    expected = headrace.load_model(run.path).predict(files)
    assert np.ptp(expected) > 10
    for model in map(headrace.load_model, (run.path, "out")):
        images = torch.stack([model.pipeline(Image.open(file)) for file in files])
        for found in (model.predict(files), model.module(images).detach()):
            np.testing.assert_allclose(found, expected, atol=0.01, rtol=0)


def test_an_exports_tolerance_is_in_standard_deviations():
    from headrace.export.verification.judge import Judge

    years, task = np.float32([[1995], [2000], [2005]]), Regression(["year"], [2000], [4], [2000])
    judge = Judge([[years]], [np.arange(3)], [], years, ["predictions"], [1e-3], [0.01], task)
    assert not judge.verdict([[years + 0.001]], reduced=False).reason
    assert "over the tolerance" in judge.verdict([[years + 1]], reduced=False).reason
    assert "R² falls" in judge.verdict([[years + 1]], reduced=True).reason


def test_the_report_has_the_plot_the_largest_errors_and_the_baseline(
    run, measured, files, predicted
):
    page, labels = (run.path / "report.html").read_text(), truth(measured, "val")
    worst = (((predicted - labels) / truth(measured, "train").std(0)) ** 2).sum(1).argmax()
    first = page.partition("Largest errors")[2].partition("</figure>")[0]
    assert f">{files[worst]}<" in first and f"price {labels[worst, 0]:,.0f}" in first
    for words in (
        "Predicted against true price",
        "Predicted against true depth",
        "training median",
    ):
        assert words in page
    assert f"{run.summary['best']['baseline_mae']:,.0f}" in page and "top-1" not in page


@pytest.mark.slow
def test_the_pages_in_a_browser(run, measured):
    headrace.check(measured, task="regression", label_column=TARGETS, report="audit.html")
    assert f"{max(column(measured, 'price', 'train')):,.0f}" in check_page("audit.html")
    assert "Each target" in check_page(run.path / "report.html")
