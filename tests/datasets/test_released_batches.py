"""The batches and weights that the release gave. Never regenerate the files that these read."""

import hashlib
import json
import shutil

import pytest
import torch
from datasets_for_tests import TESTS
from runs_for_tests import metrics_of, read

import headrace

SAVED = TESTS / "saved"
PHOTOS = SAVED / "photos_v1"

PIPELINES = {
    "train": lambda: headrace.get_preprocessing_pipeline(True, 32),
    "train, bytes": lambda: headrace.get_preprocessing_pipeline(True, 32, eightbit=True),
    "train, half": lambda: headrace.get_preprocessing_pipeline(True, 32, half_precision=True),
    "train, raw": lambda: headrace.get_preprocessing_pipeline(True, 32, normalize=False),
    "train, bicubic": lambda: headrace.get_preprocessing_pipeline(
        True, 32, eightbit=True, interpolation="bicubic"
    ),
    "fine-tuning": lambda: headrace.get_preprocessing_pipeline(True, 32, fine_tuning=True),
    "validation": lambda: headrace.get_preprocessing_pipeline(False, 32),
    "validation, enlarged": lambda: headrace.get_preprocessing_pipeline(False, 96, eightbit=True),
    "multi-crop": lambda: headrace.get_multicrop_pipeline(
        global_size=32, local_size=16, local_crops=3
    ),
    "multi-crop, bytes": lambda: headrace.get_multicrop_pipeline(
        global_size=48, local_size=24, eightbit=True
    ),
}
SETTINGS = {
    **{name: {"auto_augment": name} for name in ("none", "imagenet", "cifar10", "rand", "trivial")},
    "rand, strong": {"auto_augment": "rand", "rand_augment_magnitude": 25},
    "trivial, bicubic": {"auto_augment": "trivial", "interpolation": "bicubic"},
    "shifted": {"train_crop": "shifted", "crop_ratio": 1, "auto_augment": "cifar10"},
    "center": {"train_crop": "center", "horizontal_flip": False},
    "reduced": {"reduced_decode": True, "image_size": 16, "min_crop_area": 0.5},
    "on the host": {
        "auto_augment": "trivial",
        "normalization_location": "host",
        "eight_bit_io": False,
    },
    "boxes": {"use_bbox_info": True, "data_path": SAVED / "packed_v1", "micro_batch_size": 4},
    "transparent and 16-bit": {"data_path": SAVED / "unusual_v1", "micro_batch_size": 2},
    "holdout": {"holdout": 0.25},
}


def digest(loader):
    found = hashlib.sha256()
    with loader:
        for epoch in range(6):
            loader.set_epoch(epoch)
            for images, labels in loader:
                for tensor in [*(images if isinstance(images, list) else [images]), labels]:
                    found.update(tensor.contiguous().numpy().tobytes())
    return found.hexdigest()


def pipeline_digest(name):
    source = headrace.open_dataset(PHOTOS)
    return digest(headrace.Loader(source, PIPELINES[name](), 7, shuffle=True, seed=5))


def settings_digest(name):
    """Through the release's own config.yaml, which lacks every later setting."""
    settings = {"data_path": PHOTOS, "image_size": 32, "holdout": 0, "seed": 3, **SETTINGS[name]}
    return digest(headrace.get_data(headrace.load_config(SAVED / "defaults_v1.yaml", **settings)))


def released(name):
    return json.loads((SAVED / "digests_v1.json").read_text())[name]


@pytest.mark.parametrize("name", PIPELINES)
def test_each_pipeline_gives_the_released_batches(name):
    assert pipeline_digest(name) == released(f"pipeline: {name}")


@pytest.mark.parametrize("name", SETTINGS)
def test_each_policy_and_crop_gives_the_released_batches(name):
    assert settings_digest(name) == released(f"settings: {name}")


@pytest.mark.parametrize("recipe", ["", "--config finetune --data-path photos"])
def test_a_released_run_with_a_holdout_resumes_to_the_released_weights(cli, recipe):
    shutil.copytree(PHOTOS, "photos")
    shutil.copytree(SAVED / "unusual_v1", "photos", dirs_exist_ok=True)
    shutil.copytree(SAVED / "holdout_run_v1", "run")
    assert read("run")["step"] == 6  # of four updates an epoch

    cli("train", *recipe.split(), "--run-dir", "run", "--resume")

    expected = torch.load(SAVED / "holdout_run_v1_finished.pt", weights_only=True)
    # Processors round differently. Another batch or another average moves a weight by over 1e-3.
    torch.testing.assert_close(read("run")["model"], expected["model"], atol=2e-5, rtol=1e-4)
    scores = [line["validation"]["loss"] for line in metrics_of("run") if "validation" in line]
    assert scores == pytest.approx(expected["validation_losses"], abs=1e-4)
