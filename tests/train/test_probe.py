"""The linear probe, the recipes' choices, and the help in finding out why."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from datasets_for_tests import encode, picture, write
from PIL import Image
from runs_for_tests import quick, read
from sklearn.linear_model import LogisticRegression

import headrace
from headrace.models import transformers_format
from headrace.models.factory import patch_size
from headrace.reports.run.suspects import in_summary
from headrace.tasks.classification import Classification
from headrace.tasks.logistic_regression import assign_folds, fit_logistic


def test_the_regression_is_scikit_learns_at_the_strength_that_it_chose():
    chance = np.random.default_rng(0)
    labels = chance.choice(3, 150, p=[0.6, 0.3, 0.1])
    features = (chance.normal(size=(150, 20)) + np.eye(20)[labels]).astype(np.float32) * 3 + 5
    weights = torch.tensor(50 / np.bincount(labels)[labels], dtype=torch.float32)
    folds = assign_folds(labels, None, np.arange(150))
    fit = fit_logistic(torch.tensor(features), torch.tensor(labels), 3, weights, folds)
    strength = fit.strength * 150 * features.var(axis=0).mean()
    reference = LogisticRegression(
        C=1 / strength, class_weight="balanced", tol=1e-8, max_iter=5000
    ).fit(features.astype(float), labels)
    found = (torch.tensor(features) @ fit.weight.T + fit.bias).softmax(1)
    np.testing.assert_allclose(found, reference.predict_proba(features), atol=3e-3)
    assert 0.01 < fit.strength < 10


def clusters(classes, each, width, seed=0):
    chance, labels = np.random.default_rng(seed), np.arange(classes * each) % classes
    centres = np.random.default_rng(0).normal(size=(classes, width))
    return (centres[labels] + chance.normal(size=(len(labels), width))).astype(np.float32), labels


def test_many_classes_are_fitted_as_well_as_scikit_learn_fits_them():
    (features, labels), (unseen, _) = clusters(250, 10, 16), clusters(250, 10, 16, seed=1)
    folds = assign_folds(labels, None, np.arange(len(labels)))
    fit = fit_logistic(torch.tensor(features), torch.tensor(labels), 250, torch.ones(2500), folds)
    strength = fit.strength * len(labels) * features.var(axis=0).mean()
    reference = LogisticRegression(C=1 / strength, max_iter=500).fit(features, labels)
    right = ((torch.tensor(unseen) @ fit.weight.T + fit.bias).argmax(1).numpy() == labels).mean()
    assert right == pytest.approx(reference.score(unseen, labels), abs=0.01)
    assert right - 0.06 < (fit.held_out.argmax(1).numpy() == labels).mean() < right + 0.02


@pytest.mark.parametrize("flipped", [0, 20, 80])
def test_the_suspects_worth_reading_are_about_those_that_were_flipped(flipped):
    features, labels = clusters(8, 50, 12)
    labels[:flipped] = (labels[:flipped] + np.random.default_rng(1).integers(1, 8, flipped)) % 8
    task, folds = Classification(list("abcdefgh")), assign_folds(labels, None, np.arange(400))
    held_out = task.fit_probe(torch.tensor(features), labels, folds, False).held_out
    rows, doubts = zip(*task.doubts(labels, held_out))
    likely = [row for row, doubt in zip(rows, doubts) if doubt["likely"]]
    assert sum(row < flipped for row in likely) >= 0.85 * flipped
    assert len(likely) <= 1.3 * flipped + 3 and len(likely) < len(rows)


def test_a_probe_is_an_ordinary_run_and_doubts_wrong_labels(cli, photos):
    shutil.copytree(photos, "set")
    moved = [
        file.rename(Path("set", split, "bee", file.name))
        for split in ("train", "validation")
        for file in sorted(Path("set", split, "ant").iterdir())[:1]
    ]
    run = headrace.fit("probe", **quick("set", epochs=0, pretrained=False))
    assert run.summary["steps"] == 0 and run.summary["best"]["top1"] > 0.9
    assert {Path(each["id"]).name for each in in_summary(run.summary)[:4]} >= {
        file.name for file in moved
    }
    training = headrace.open_dataset("set")
    assert all(training.id(each["index"]) == each["id"] for each in run.summary["suspects"])
    assert "Suspect labels" in Path("run/report.html").read_text()
    assert cli("validate", "--checkpoint", "run", "--json").json == run.summary["validation"]


def test_a_run_that_wrecks_its_model_still_hands_out_the_probe(photos):
    run = headrace.fit(
        **quick(
            photos,
            linear_probe=True,
            lr=1,
            weight_decay=2,
            lr_schedule="constant",
            frozen_batchnorm=True,
            optimizer="adamw",
            epochs=1,
        )
    )
    assert run.summary["best"]["step"] == 0 == read("run", "best")["step"]
    assert run.summary["best"]["top1"] > run.summary["validation"]["top1"]


def test_finetune_without_the_extra_says_what_it_uses(monkeypatch, photos, caplog):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name == "transformers" else real(name, *a),
    )
    assert headrace.load_config("finetune").model == "resnet50.a1_in1k"
    build = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda *a, **k: 1 / 0 if k["pretrained"] else build(*a, **k)
    )
    with caplog.at_level("INFO"), pytest.raises(headrace.HeadraceError):
        headrace.fit("finetune", data_path=photos)
    assert (
        "The model is resnet50.a1_in1k" in caplog.text and "headrace[transformers]" in caplog.text
    )


def marked_strips(root, count, size=(256, 32)):
    """Whether there is a small mark near the left or the right edge."""
    chance, marks = np.random.default_rng(0), {}
    for number in range(count):
        image, is_marked = picture(number, size).point(lambda level: level // 3), number % 3 == 0
        x, y = chance.choice([6, size[0] - 14]), chance.integers(4, size[1] - 12)
        image.paste("white", (x, y, x + 8 * is_marked, y + 8))
        file = Path(
            root,
            "val" if number % 4 == 3 else "train",
            "marked" if is_marked else "clean",
            f"{number}.png",
        )
        marks.update({file: ((x + 4) / size[0], (y + 4) / size[1])} if is_marked else {})
        write(file, encode(image, "PNG"))
    return marks


def test_a_mark_near_the_edge_of_a_wide_image_is_learnt_and_the_heat_map_finds_it(cli):
    marks = marked_strips("set", 96)
    settings = quick(
        "set",
        epochs=10,
        lr=0.01,
        pretrained=False,
        model="test_resnet",
        min_image_size=None,
        head_lr_factor=1,
    )
    del settings["image_size"]
    run = headrace.fit("finetune", **settings)
    chosen = read("run")["settings"]
    assert chosen["resize_mode"] == "squash" and chosen["class_balance"] == "loss"
    assert chosen["image_size"] == [64, 448] and run.summary["best"]["top1"] == 1
    model = headrace.load_model("run")
    for file, (x, y) in list(marks.items())[:6]:
        heat = model.heat_map(file, "marked").heat
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        assert abs(column / 448 - x) * 256 <= 6 and abs(row / 64 - y) * 32 <= 6
    cli("predict", "--checkpoint", "run", file, "--heat-maps", "maps")
    assert [Image.open(each).size for each in Path("maps").iterdir()] == [(448, 64)]


def test_a_transformers_folder_trains_and_its_checkpoint_needs_it_no_more(photos):
    transformers = pytest.importorskip("transformers")
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    backbone = transformers.ViTModel(
        transformers.ViTConfig(**shape, image_size=32, patch_size=8)
    ).eval()
    backbone.save_pretrained("org/tiny")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("org/tiny")
    headrace.fit("probe", data_path=photos, model="org/tiny", run_dir="probe")
    tuned = headrace.fit(
        "finetune",
        data_path=photos,
        model="org/tiny",
        run_dir="tuned",
        epochs=1,
        image_size="16x32",
    )
    shutil.rmtree("org")
    model, image = headrace.load_model("probe"), picture(0)
    tokens = backbone(model.pipeline(image)[None]).last_hidden_state.detach()
    np.testing.assert_allclose(
        model.embed([image]), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-5
    )
    assert headrace.load_model("tuned").heat_map(image).heat.shape == (16, 32)
    assert headrace.fit(data_path=photos, weights="tuned", epochs=1).summary["steps"] == 1
    transformers_format._published_config.cache_clear()
    again = headrace.fit("finetune", data_path=photos, weights="tuned", epochs=1, run_dir="again")
    assert again.metrics[-1]["lr"] == tuned.metrics[-1]["lr"]
    assert tuned.metrics[0]["step"] == 0


@pytest.mark.parametrize(
    ("model", "patch"), [("test_vit", 16), ("test_convnext", None), ("test_resnet", None)]
)
def test_a_vit_is_known_by_its_layers(model, patch):
    assert patch_size(headrace.load_config(model=model), 3, None) == patch


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_published_backbones_train_and_open_offline(name, photos, monkeypatch):
    pytest.importorskip("transformers")
    run = headrace.fit(
        "finetune",
        data_path=photos,
        model=name,
        run_dir="run",
        training_steps=1,
        image_size=64,
        keep_checkpoints=1,
    )
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", None)
    assert headrace.load_model("run").evaluate()["top1"] == run.summary["best"]["top1"] > 0.8


def test_a_model_starts_at_the_size_that_timm_designed_it_for(cli):
    assert (
        cli("train", "--model", "inception_v3", "--dry-run", "--json").json["settings"][
            "image_size"
        ]
        == 299
    )


@pytest.mark.parametrize("adjusted", [False, True])
def test_a_balanced_loss_teaches_no_preference_for_the_large_class(adjusted):
    for number in range(40):
        write(
            Path("set", "rare" if number < 4 else "usual", f"{number}.png"),
            encode(picture(0), "PNG"),
        )
    plain = {"train_crop": "center", "horizontal_flip": False, "frozen_batchnorm": True}
    settings = quick(
        "set", micro_batch_size=40, epochs=30, lr=0.3, label_smoothing=0.1 * adjusted, **plain
    )
    headrace.fit(**settings, class_balance="loss", logit_adjustment=adjusted)
    assert headrace.load_model("run").predict([picture(0)])[0] == pytest.approx(
        [0.5, 0.5], abs=0.03
    )
