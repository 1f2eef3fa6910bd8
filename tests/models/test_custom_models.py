"""Users' own models, and runs that start from another run's weights."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets_for_tests import write, write_folder
from runs_for_tests import MODELS, flat, read, tiny

from headrace import HeadraceError, load_config
from headrace.models.factory import create_model

STILL = ["--lr", "1e-12", "--epochs", "1"]


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("a/json.py", "def make(num_classes): ...", "Python takes the name json for"),
        ("cut_short.py", "def make(", "cut_short.py, line 1"),
        ("two_arguments.py", "def make(num_classes, width): ...", "'width'"),
        ("failing.py", "def make(num_classes):\n    return 1 / 0", "failing.py, line 2"),
    ],
)
def test_code_that_gives_no_model_is_named(cli, photos, file, code, message):
    write(Path(file), code)
    assert message in cli("train", *tiny(photos), "--model", f"{file}:make", status=1).err


def test_lazy_layers_train_and_reopen(cli, photos):
    score = cli("train", *tiny(photos, model="lazy"), "--json").json["validation"]
    found = cli("validate", "--checkpoint", "run/checkpoints/last.pt", "--json").json
    assert flat(found) == pytest.approx(flat(score))


def test_the_head_is_replaced_wherever_it_is_declared(cli, photos):
    cli("train", *tiny(photos, "first", "HeadFirst"))
    shutil.copytree(photos / "train", "other")
    shutil.rmtree("other/cat")
    cli("train", *tiny("other", model="HeadFirst"), "--weights", "first", *STILL)
    before, after = read("first", "best")["model"], read("run")["model"]
    torch.testing.assert_close(after["body.weight"], before["body.weight"])
    assert after["head.weight"].shape == (2, 8)


def test_dropout_that_could_not_reach_the_model_is_refused_or_displaced():
    with pytest.raises(HeadraceError, match="dropout is for timm's models"):
        load_config(model=f"{MODELS}:plain", dropout=0.5)
    recipe = write(Path("a.yaml"), "model: resnet18\ndropout: 0.5")
    assert load_config(recipe, model=f"{MODELS}:plain").dropout is None


@pytest.mark.parametrize("given", ["flags", "file"])
def test_a_checkpoints_weights_compute_what_they_did(cli, photos, given):
    unusual = "--norm-type group --norm-num-groups 1 --norm-eps 0.1 --normalization-location none"
    cli("train", *tiny(photos, "first"), *unusual.split())
    write(Path("a.yaml"), "base: finetune\nweights: first")
    start = ["--config", "a.yaml"] if given == "file" else ["--weights", "first"]
    score = cli("train", *tiny(photos), *start, *STILL, "--json").json["validation"]
    assert flat(score) == pytest.approx(flat(read("first", "best")["validation"]), abs=1e-5)
    shutil.rmtree("first")
    assert cli("train", "--run-dir", "run", "--resume", "--json").json["validation"] == score


def test_held_out_images_that_the_weights_may_have_seen_are_mentioned(cli, tmp_path):
    write_folder(tmp_path / "set", train=48)
    cli("train", *tiny("set", "first"), "--holdout", 0.25)
    again = "--holdout", 0.25, "--weights", "first", *STILL
    assert "another selection" not in cli("train", *tiny("set", "same"), *again).err
    shutil.copy("set/train/ant/train0000.jpg", "set/train/ant/a.jpg")
    assert "another selection" not in cli("train", *tiny("set", "more"), *again).err
    shifted = cli("train", *tiny("set", "shifted"), *again, "--holdout-by", "position")
    assert "another selection" in shifted.err


def test_validates_flags_take_effect_or_are_refused(cli, photos):
    cli("train", *tiny(photos))

    def loss(*flags):
        return cli("validate", "--checkpoint", "run", "--json", *flags).json["loss"]

    raw = loss("--normalization-location", "none")
    assert raw == pytest.approx(loss("--mean", 0, 0, 0, "--std", *[1 / 255] * 3), rel=1e-4)
    assert raw > 2 * loss()
    assert loss("--normalization-location", "host") == pytest.approx(loss(), rel=1e-4)
    error = cli("validate", "--checkpoint", "run", "--norm-type", "group", status=1).err
    assert "Leave out --norm-type" in error


def test_the_named_file_is_the_one_that_runs():
    code = "import torch\ndef make(n):\n    return torch.nn.Linear({}, n)"
    for width in (3, 5, 3, 7):
        file = write(Path(f"v{width}/same_name.py"), code.format(width))
        assert create_model(load_config(model=f"{file}:make"), 2).in_features == width
