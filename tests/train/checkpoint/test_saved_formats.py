"""Files that a release wrote must go on opening. Add examples to saved/; never regenerate one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets_for_tests import CLASSES, TESTS
from runs_for_tests import flat, metrics_of, read

import headrace

SAVED = TESTS / "saved"


@pytest.fixture(autouse=True)
def copies():
    for name in ("packed_v1", "run_v1"):
        shutil.copytree(SAVED / name, name)


@pytest.mark.parametrize("name", ["packed_v1", "packed_tfrecord_v1"])
def test_packed_data_v1(cli, name):
    report = cli("check", SAVED / name, "--json").json
    counts = [report["splits"][split]["label_counts"] for split in ("train", "validation")]
    assert report["classes"] == list(CLASSES) and counts == [[4, 3, 1], [1, 1, 1]]
    assert headrace.open_dataset(SAVED / name).boxes(1).tolist() == [[0.5, 0.25, 0.75, 1]]


def test_settings_v1():
    config = headrace.load_config("run_v1/config.yaml")
    assert read("run_v1")["settings"].items() <= config.as_dict().items()


def scores_agree(found, released):
    """On every key that the release wrote. Later ones may add keys."""
    return {key: found[key] for key in released} == pytest.approx(released, abs=1e-4)


def test_checkpoint_v1_scores_as_it_did(cli):
    found = cli("validate", "--checkpoint", "run_v1", "--json").json
    assert scores_agree(found, read("run_v1", "best")["validation"])


def test_a_run_stopped_under_v1_ends_as_it_would_have(cli):
    cli("train", "--run-dir", "run_v1", "--resume")
    lines = (SAVED / "run_v1_finished.jsonl").read_text().splitlines()
    expected, found = [json.loads(line) for line in lines], metrics_of("run_v1")
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], abs=1e-4)
    assert scores_agree(found[-1]["validation"], expected[-1]["validation"])


def test_a_newer_checkpoint_asks_for_an_upgrade(cli):
    torch.save({**read("run_v1"), "format_version": 99}, "run_v1/checkpoints/last.pt")
    assert "Upgrade" in cli("train", "--run-dir", "run_v1", "--resume", status=1).err


@pytest.fixture
def v2():
    """Three runs stopped at step 6 of 12, a multi-label pack and an export, all with version 2 of
    the settings. Gives what that release predicted with each, and how each run ended under it."""
    shutil.copytree(SAVED / "v2", ".", dirs_exist_ok=True)
    shutil.copytree(SAVED / "photos_v1", "photos")
    return torch.load("expected.pt", weights_only=True)


@pytest.mark.parametrize("name", ["probed", "multilabel", "student", "export"])
def test_a_v2_model_predicts_as_it_did(v2, name):
    if name == "export":
        pytest.importorskip("onnxruntime")
    model = headrace.load_model(name)
    assert model.task == ("classification" if name in ("probed", "student") else "multilabel")
    found = model.predict(sorted(Path("photos").rglob("*.*"))[::5])
    torch.testing.assert_close(torch.tensor(found), v2[name]["predictions"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["probed", "multilabel", "student"])
def test_a_run_stopped_under_v2_resumes_to_the_same_weights(v2, name):
    assert read(name)["step"] == 6
    summary = flat(headrace.fit(run_dir=name, resume=True).summary)
    # Processors round differently. Another batch or another loss moves a weight by over 1e-3.
    torch.testing.assert_close(read(name)["model"], v2[name]["weights"], atol=2e-5, rtol=1e-4)
    assert scores_agree(summary, flat(v2[name]["summary"]))
