"""Calibrated probabilities, abstention and unknown images, from a run to `classify`."""

import csv
import io
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import TESTS, encode, picture, write
from PIL import Image
from runs_for_tests import StopAt, assert_same_run, flat, quick, read
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.neighbors import NearestNeighbors
from small_models import Net

import headrace
from headrace.evaluation import novelty
from headrace.evaluation.abstention import PrecisionNotShown, level_for, precision_levels


@pytest.fixture(scope="module")
def model(calibrated):
    return headrace.load_model(calibrated.path)


@pytest.fixture(scope="module")
def held_out(blurred):
    return headrace.open_dataset(blurred, "validation")


def raw_logits(run, model, source):
    plain = Net(len(model.classes)).eval()
    plain.load_state_dict(read(run.path, "best")["model"])
    with torch.no_grad():
        return plain(torch.stack([model.pipeline(image) for image, _ in source])).double().numpy()


def test_the_temperature_minimises_the_held_out_loss(calibrated, model, held_out):
    logits, count = raw_logits(calibrated, model, held_out), len(held_out)
    targets = (np.eye(3)[held_out.labels] * count + 2 / 3) / (count + 2)
    loss = lambda t: -(targets * log_softmax(logits / t, axis=1)).sum()  # noqa: E731
    best = minimize_scalar(loss, bounds=(0.05, 20), method="bounded").x
    assert abs(np.log(best)) > 0.2, "the model was calibrated as it was"
    assert read(calibrated.path, "best")["calibration"]["temperature"] == pytest.approx(best, 1e-3)
    expected = np.exp(log_softmax(logits / best, axis=1))
    np.testing.assert_allclose(model.predict(held_out), expected, atol=1e-3)
    inputs = torch.stack([model.pipeline(image) for image, _ in held_out])
    np.testing.assert_allclose(model.module(inputs).softmax(1).detach(), expected, atol=1e-3)


def test_the_summary_and_validate_give_the_ece_of_what_predict_gives(calibrated, model, held_out):
    probabilities = model.predict(held_out)
    confidence, right = probabilities.max(1), probabilities.argmax(1) == held_out.labels
    bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
    expected = sum(abs(right[b].sum() - confidence[b].sum()) for b in bins) / len(right)
    scores = model.evaluate()
    assert scores["ece"] == pytest.approx(expected, abs=1e-6)
    assert flat(scores).items() <= flat(calibrated.summary["best"]).items()
    line = next(x for x in calibrated.metrics if x["step"] == calibrated.summary["best"]["step"])
    assert line["validation"].items() <= scores.items()
    logits = log_softmax(raw_logits(calibrated, model, held_out), axis=1)
    assert scores["loss"] == pytest.approx(-logits[range(120), held_out.labels].mean(), abs=1e-5)
    np.testing.assert_array_equal(model.predict(held_out), probabilities)
    page = (calibrated.path / "report.html").read_text()
    assert "Reliability diagram" in page and "Precision against the share answered" in page


def test_classify_answers_the_most_confident_and_keeps_its_precision(model, held_out):
    answers, probabilities = model.classify(held_out, min_precision=0.95), model.predict(held_out)
    assert [each.label for each in answers] == [model.classes[i] for i in probabilities.argmax(1)]
    np.testing.assert_allclose([each.confidence for each in answers], probabilities.max(1), 1e-5)
    ok, unsure = (np.array([a.status == s for a in answers]) for s in ("ok", "uncertain"))
    assert probabilities.max(1)[unsure].max() < probabilities.max(1)[ok].min()
    assert (probabilities.argmax(1) == held_out.labels)[ok].mean() > 0.95
    assert "uncertain" not in {each.status for each in model.classify(held_out)}


def test_a_precision_that_cannot_be_shown_gives_no_ok_and_says_why(model, held_out, caplog):
    with caplog.at_level(logging.WARNING):
        assert "ok" not in {each.status for each in model.classify(held_out, 0.995)}
    assert "120 held-out images are too few" in caplog.text and "would do" in caplog.text
    for wrong in (95, 1, 0, float("nan"), "0.9"):
        with pytest.raises(headrace.HeadraceError, match="fraction"):
            model.classify(held_out, wrong)


def test_the_number_of_images_that_would_do_does():
    def levels(count):
        return precision_levels(np.linspace(1, 0.5, count), np.ones(count, bool))

    with pytest.raises(PrecisionNotShown, match="about 84 would do"):
        level_for(levels(83), 0.95)
    assert level_for(levels(84), 0.95)["answered"] == 84
    with pytest.raises(PrecisionNotShown, match="improve the model"):
        level_for(precision_levels(np.linspace(1, 0.5, 900), np.arange(900) % 5 > 0), 0.95)


@pytest.mark.parametrize("count", [100, 900, 5000])
@pytest.mark.parametrize(("top", "slope"), [(1, 0.4), (0.97, 0.1), (0.9499, 0)])
def test_the_precision_promised_is_kept_in_nine_trials_of_ten(count, top, slope):
    """An answer of confidence c is right with chance top - slope * (1 - c), and c is uniform."""
    random, broken, answered = np.random.default_rng(0), 0, 0
    for _ in range(300):
        confidence = random.random(count)
        correct = random.random(count) < top - slope * (1 - confidence)
        try:
            cut = level_for(precision_levels(confidence, correct), 0.95)["confidence"]
        except PrecisionNotShown:
            continue
        answered += 1
        broken += top - slope * (1 - cut) / 2 < 0.95
    assert broken <= 30
    assert answered > 150 or count < 5000 or top < 1  # fewer seldom show it, and answer nothing


def test_novelty_is_the_cosine_distance_to_three_training_images(model, blurred, held_out):
    known = NearestNeighbors(n_neighbors=3, metric="cosine")
    known.fit(model.embed(headrace.open_dataset(blurred)))
    expected = known.kneighbors(model.embed(held_out))[0].mean(axis=1)
    np.testing.assert_allclose(model.novelty(held_out), expected, atol=2e-4)


def test_foreign_images_are_unknown_and_few_real_ones(model, held_out, foreign):
    assert sum(each.status == "unknown" for each in model.classify(held_out)) <= 6
    answers = model.classify([foreign, b"not an image", b""], min_precision=0.95)
    assert [each.status for each in answers] == ["unknown", "unreadable", "unreadable"]
    assert answers[0].label in model.classes and answers[1][:2] == (None, None)
    assert model.classify([]) == [] and model.novelty([]).shape == (0,)


def test_the_cut_flags_at_most_a_twentieth_in_nine_trials_of_ten():
    torch.manual_seed(0)
    flagged = np.array([1 - novelty.unknown_cut(torch.rand(300) ** 4) ** 0.25 for _ in range(500)])
    assert np.mean(flagged <= 0.05) >= 0.9 and flagged.mean() > 0.02


def test_the_references_are_bounded_and_have_every_class():
    labels = np.repeat(np.arange(50), [100_000, *[2] * 49])
    rows = novelty.reference_rows(labels, seed=0)
    kept = novelty.as_references(torch.ones(len(rows), 4096))
    assert len(rows) <= 1500 and kept.numel() * kept.element_size() <= 3e6
    assert len(set(labels[rows[: len(kept)]])) == 50


def test_other_preprocessing_voids_the_cuts(calibrated, foreign):
    model = headrace.load_model(calibrated.path, image_size=24)
    assert model.classify(foreign)[0].status == "ok"
    with pytest.raises(headrace.HeadraceError, match="own preprocessing"):
        model.classify(foreign, 0.95)


def test_an_old_checkpoint_classifies_and_says_what_it_lacks(foreign):
    model = headrace.load_model(TESTS / "saved/v2/probed")
    assert model.classify(foreign)[0][1:] == (model.predict(foreign).max(), "ok")
    for call in (lambda: model.novelty(foreign), lambda: model.classify(foreign, 0.9)):
        with pytest.raises(headrace.HeadraceError, match="--resume --calibrate"):
            call()


@pytest.mark.slow
def test_a_finished_run_is_calibrated_only_on_request(photos, cli):
    headrace.fit(**quick(photos, calibrate=False))
    before = read("run")["model"]
    cli("train", "--run-dir", "run", "--resume")
    assert "calibration" not in read("run", "best")
    cli("train", "--run-dir", "run", "--resume", "--calibrate")
    assert read("run", "best")["calibration"]["levels"][-1]["answered"] == 21
    torch.testing.assert_close(read("run")["model"], before, atol=0, rtol=0)


@pytest.mark.slow
def test_a_probe_counts_its_out_of_fold_answers_even_after_a_resume(photos):
    """With no learning rate to speak of, the probe's weights stay the best."""
    settings = {"linear_probe": True, "lr": 1e-30, "frozen_batchnorm": True, "epochs": 1}
    headrace.fit(**quick(photos, "whole", **settings), callbacks=[StopAt(0)])
    for resume in (False, True):
        headrace.fit(**quick(photos, **settings), callbacks=[StopAt(3)], resume=resume)
    assert_same_run("run", "whole")
    found, whole = (read(run, "best")["calibration"] for run in ("run", "whole"))
    assert found["levels"] == whole["levels"] and found["levels"][-1]["answered"] == 48 + 21


def test_a_backbone_that_was_trained_here_has_no_out_of_fold_answers(calibrated, blurred):
    headrace.fit(**quick(blurred, weights=calibrated.path, linear_probe=True, epochs=0))
    assert read("run", "best")["calibration"]["levels"][-1]["answered"] == 120


@pytest.mark.parametrize(("is_published", "held_out"), [(True, 48 + 21), (False, 21)])
def test_the_backbone_of_a_probe_is_as_trained_as_it_was(photos, is_published, held_out):
    start = None if is_published else headrace.fit(**quick(photos, epochs=1, run_dir="0")).path
    for run in ("1", "2"):
        settings = quick(photos, weights=start, linear_probe=True, epochs=0, run_dir=run)
        start = headrace.fit(**settings).path
    assert read("2", "best")["calibration"]["levels"][-1]["answered"] == held_out


class Squashed(Net):
    def forward(self, x):
        return 3 * super().forward(x).tanh()


def test_a_model_that_does_not_end_in_its_head_keeps_its_outputs(photos):
    settings = {**quick(photos, epochs=1), "model": Squashed(3)}
    stored = read(headrace.fit(**settings).path, "best")["calibration"]
    assert stored["temperature"] == 1 and stored["levels"] and stored["unknown_above"]


def test_each_class_of_a_multi_label_model_gets_its_best_threshold(cli):
    random, rows = np.random.default_rng(0), ["file,red,green,rare"]
    for number in range(150):
        flags = random.random(3) < (0.5, 0.35, 0.06)
        shade = np.asarray(picture(number, (16, 16))) * 0.7 + 25 * flags
        write(Path(f"set/{number}.png"), encode(Image.fromarray(shade.astype(np.uint8)), "PNG"))
        rows.append(f"{number}.png,{','.join(map(str, flags.astype(int)))}")
    write(Path("set/labels.csv"), "\n".join(rows))
    run = headrace.fit(**quick("set", holdout=0.5, optimizer="adam", lr=0.01))
    model, source = headrace.load_model("run"), headrace.open_dataset("set", "val", holdout=0.5)
    probabilities = model.predict(source)
    found = f1_score(source.labels, probabilities >= model.threshold, average=None)
    for label in (model.classes.index("red"), model.classes.index("green")):
        p, r, _ = precision_recall_curve(source.labels[:, label], probabilities[:, label])
        assert found[label] == pytest.approx((2 * p * r / (p + r + 1e-12)).max())
    assert model.threshold[model.classes.index("rare")] == 0.5
    assert run.summary["best"]["macro_f1"] == model.evaluate()["macro_f1"]
    assert run.summary["best"]["macro_f1"] == pytest.approx(found.mean())
    records = cli("predict", "--checkpoint", "run", "--split", "val", "--json").json["predictions"]
    for record, row in zip(records, probabilities >= model.threshold):
        expected = {model.classes[label] for label in np.flatnonzero(row)}
        assert {*record["labels"]} == {each["class"] for each in record["top"]} == expected
    assert headrace.load_model("run", threshold=0.5).evaluate()["threshold"] == 0.5


def test_a_regression_has_novelty_and_no_classes(measured, foreign, cli):
    headrace.fit(**quick(measured, task="regression", label_column="price"))
    model = headrace.load_model("run")
    assert model.novelty(foreign) > model.novelty(measured.parent / "3.png")
    with pytest.raises(headrace.HeadraceError, match="predicts numbers"):
        model.classify(foreign)
    out = cli("predict", "--checkpoint", "run", foreign, "--wide").out
    (row,) = csv.DictReader(io.StringIO(out))
    assert float(row["price"]) == pytest.approx(model.predict(foreign).item(), rel=1e-5)


def test_predict_gives_classifys_statuses_in_each_form(calibrated, model, blurred, foreign, cli):
    files = [*map(str, sorted(blurred.glob("validation/*/*"))[::4]), str(foreign), "bad.jpg"]
    write(Path("bad.jpg"), "text")
    answers = model.classify(files, 0.95)
    assert {each.status for each in answers} == {"ok", "uncertain", "unknown", "unreadable"}
    command = "predict", "--checkpoint", calibrated.path, *files, "--min-precision", 0.95
    tables = (cli(*command, *form, status=1).out for form in (["--wide"], ["--csv", "--top-k", 1]))
    wide, long = (list(csv.DictReader(io.StringIO(text))) for text in tables)
    for rows in (wide, long, cli(*command, "--json", status=1).json["predictions"]):
        assert [(r["file"], r["status"]) for r in rows] == [
            (file, each.status) for file, each in zip(files, answers)
        ]
    assert [row["label"] or None for row in wide] == [each.label for each in answers]
    found = [[float(row[f"p({name})"]) for name in model.classes] for row in wide[:-1]]
    np.testing.assert_allclose(found, model.predict(files[:-1]), atol=1e-6)
    assert "unreadable" in cli(*command, status=1).out


def test_sorting_copies_and_stays_inside_its_folder(calibrated, model, blurred, foreign, cli):
    content = read(calibrated.path, "best")
    torch.save({**content, "classes": ["../x", "Unknown", "/tmp/x"]}, "odd.pt")
    originals = sorted(blurred.glob("validation/*/*"))[::4]
    files = [write(Path(f"in/{n}/same.png"), f.read_bytes()) for n, f in enumerate(originals)]
    files += [write(Path("in/far.png"), foreign.read_bytes()), write(Path("in/bad.jpg"), "text")]
    mine = write(Path("sorted/out/unknown/far.png"), "mine")
    folders = dict(zip(model.classes, ("__x", "Unknown (class 1)", "_tmp_x")))
    expected = [(mine.parent.name, b"mine")] + [
        (folders[each.label] if each.status == "ok" else each.status, file.read_bytes())
        for file, each in zip(files, model.classify(files, 0.95))
    ]
    for _ in range(2):
        flags = "--sort-into", "sorted/out", "--min-precision", 0.95
        cli("predict", "--checkpoint", "odd.pt", "in", *flags, status=1)
        found = [(each.parent.name, each.read_bytes()) for each in Path("sorted").glob("*/*/*")]
        assert sorted(found) == sorted(expected) and mine.read_text() == "mine"
    assert os.listdir("sorted") == ["out"] and all(file.exists() for file in files)
    assert {*folders.values()} <= {*os.listdir("sorted/out")}
