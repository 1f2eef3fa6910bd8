"""`headrace export`, and the folder that it writes."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import CLASSES, TESTS, encode, picture, write, write_folder
from PIL import Image
from runs_for_tests import read, run_predict_py

import headrace
from headrace.evaluation.trained import load_trained
from headrace.export import classifier, folder, trials
from headrace.export.runtimes.onnxruntime import import_quietly

pytest.importorskip("onnxscript", reason="needs the export extra")

SAVED = TESTS / "saved" / "export_v1"
QUICK = ("--measure-time", 0.05, "--threads", 1)


def train(cli, data, run, *more):
    model = f"{TESTS}/small_models.py:plain"
    cli(
        *("train", "--model", model, "--data-path", data, "--run-dir", run, "--image-size", 32),
        *("--micro-batch-size", 8, "--epochs", 4, "--lr", 0.05, "--device", "cpu", *more),
    )
    return run


@pytest.fixture(scope="module")
def run(cli, photos, tmp_path_factory):
    return train(cli, photos, tmp_path_factory.mktemp("run"), "--interpolation", "bicubic")


@pytest.fixture(scope="module")
def exported(cli, run, tmp_path_factory):
    target = tmp_path_factory.mktemp("export")
    report = cli("export", "--checkpoint", run, "--output", target, "--json", *QUICK).json
    return target, report


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def test_the_fastest_verified_candidate_is_chosen(exported):
    target, report = exported
    rows = {row["name"]: row for row in report["candidates"]}
    installed = ["openvino"] if importlib.util.find_spec("openvino") else []
    for name in ("eager", "onnxruntime", *installed):
        assert rows[name]["verified"], rows[name]["reason"]
        assert rows[name]["top1"] == report["original_top1"]
        assert [timing["batch_size"] for timing in rows[name]["timings"]] == [1, 8]
    assert rows["onnxruntime-int8"]["max_error"] > rows["onnxruntime"]["max_error"]
    assert rows["eager"]["speedup"] == 1
    assert rows["tvm"]["status"] == rows["aotinductor"]["status"] == "skipped"
    best = max(row["speedup"] for row in rows.values() if row["verified"])
    assert rows[report["chosen"]]["verified"] and rows[report["chosen"]]["speedup"] == best
    assert {"output": str(target), **json.loads((target / "report.json").read_text())} == report


def test_the_table_has_each_candidate_and_its_reason(exported, cli, run, monkeypatch):
    report = exported[1]
    monkeypatch.setattr(classifier, "export_classifier", lambda *arguments: report)
    out = cli("export", "--checkpoint", run, "--output", "out").out
    for row in report["candidates"]:
        assert re.search(rf"(?m)^{row['name']} +{row['status']}", out)
        assert row["verified"] or f"{row['name']}: {row['reason']}." in out
    assert f"Chose {report['chosen']}." in out


def test_plain_onnx_runtime_gives_the_same_logits_alone_and_in_a_batch_of_five(exported, run):
    session = import_quietly().InferenceSession(exported[0] / "model.onnx")
    (given,) = session.get_inputs()
    assert (given.name, given.type, given.shape) == (
        "images",
        "tensor(uint8)",
        ["batch", 3, 32, 32],
    )
    images = np.stack([np.asarray(picture(i, (32, 32))).transpose(2, 0, 1) for i in range(5)])
    (together,) = session.run(["logits"], {"images": images})
    alone = np.concatenate([session.run(None, {"images": image[None]})[0] for image in images])
    np.testing.assert_allclose(alone, together, atol=1e-6)
    original = load_trained(run).classifier(torch.from_numpy(images)).detach()
    np.testing.assert_allclose(together, original, atol=1e-4)
    assert str(TESTS).encode() not in (exported[0] / "model.onnx").read_bytes()


def test_predict_py_agrees_with_classify_without_torch_or_headrace(exported, photos):
    exif = Image.Exif()
    exif[0x112] = 6
    files = [write(Path("photo.jpg"), encode(picture(3, (90, 50)), exif=exif))]
    files += [*sorted(photos.glob("validation/*/*")), write(Path("empty.jpg"), b"")]
    found = run_predict_py(exported[0], *files, "--min-precision", 0.5, status=1)
    answers = headrace.load_model(exported[0]).classify(files, 0.5)
    assert [(each["label"], each["status"]) for each in found] == [each[::2] for each in answers]
    confidences = [each["confidence"] for each in found]
    assert confidences == pytest.approx([each.confidence for each in answers], abs=1e-4)


def test_the_onnx_file_carries_its_classes_calibration_and_novelty(exported, run):
    session = import_quietly().InferenceSession(exported[0] / "model.onnx")
    metadata, model = session.get_modelmeta().custom_metadata_map, headrace.load_model(run)
    assert json.loads(metadata["classes"]) == list(CLASSES)
    stored = read(run, "best")["calibration"]
    assert json.loads(metadata["calibration"]) == {k: stored[k] for k in {*stored} - {"references"}}
    assert [each.name for each in session.get_outputs()] == ["logits", "novelty"]
    pictures = [picture(i, (40, 40)) for i in range(5)]
    images = torch.stack([headrace.load_model(exported[0]).pipeline(each) for each in pictures])
    (novelty,) = session.run(["novelty"], {"images": images.numpy()})
    np.testing.assert_allclose(novelty, model.novelty(pictures), atol=1e-5)
    assert headrace.load_optimized(exported[0])(images).shape == (5, 3)
    assert all(row["status_agreement"] == 1 for row in exported[1]["candidates"][:2])


def test_validate_and_predict_take_the_export(exported, cli, photos):
    target, report = exported
    chosen = next(row for row in report["candidates"] if row["name"] == report["chosen"])
    score = cli("validate", "--checkpoint", target, "--json").json
    assert (score["samples"], score["top1"]) == (21, chosen["top1"])
    found = cli("predict", "--checkpoint", target, photos / "validation", "--json").json
    right = [Path(p["file"]).parent.name == p["top"][0]["class"] for p in found["predictions"]]
    assert sum(right) == score["top1_correct"]


@pytest.mark.parametrize("flag", [("--image-size", 64), ("--device", "cuda")])
def test_what_an_export_has_fixed_cannot_be_changed(cli, photos, flag):
    error = cli("validate", "--checkpoint", SAVED, "--data-path", photos, *flag, status=1).err
    assert f"Leave out {flag[0]}" in error


class Stop(Exception):
    pass


@pytest.fixture
def data_for(cli, monkeypatch):
    """The images that an export with these arguments would use."""

    def stop(trained, data, *rest):
        raise Stop(data)

    def data_for(*arguments):
        with pytest.raises(Stop) as stopped:
            cli("export", "--output", "out", "--checkpoint", *arguments)
        return stopped.value.args[0]

    monkeypatch.setattr(classifier, "export_classifier", stop)
    return data_for


def images_of(samples):
    return {image.tobytes() for image in samples.inputs[0]}


def test_training_images_calibrate_and_others_verify(data_for, run):
    calibration, verification = map(images_of, data_for(run))
    assert (len(calibration), len(verification)) == (48, 21) and not calibration & verification


@pytest.mark.parametrize(("part", "sizes"), [("train", (16, 32)), ("train/ant", (8, 16))])
def test_a_single_split_or_loose_images_are_divided(data_for, run, photos, part, sizes):
    data = data_for(run, "--data-path", photos / part)
    calibration, verification = map(images_of, data)
    assert (len(calibration), len(verification)) == sizes and not calibration & verification
    assert (data.verification.labels is None) == (part == "train/ant")


def test_a_moved_dataset_is_found_again_with_the_images_that_were_held_out(cli, data_for):
    train(cli, write_folder(Path("here"), train=24) / "train", "run", "--holdout", 0.25)
    before = data_for("run")
    Path("here").rename("there")
    assert "--data-path" in cli("export", "--checkpoint", "run", "--output", "out", status=1).err
    after = data_for("run", "--data-path", "there/train")
    assert after.verification.size == before.verification.size == 5
    assert [*map(images_of, after)] == [*map(images_of, before)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--candidates", "openvimo"), "Did you mean 'openvino'?"),
        (("--metric-drop", 1), "is a fraction"),
        (("--time-limit", 0), "seconds above 0"),
        (("--output", "mine"), "is not an export"),
        (("--output", "mine/notes.txt/out"), "is a file"),
        (("--checkpoint", SAVED), "already an export"),
    ],
)
def test_mistakes_are_named_and_touch_nothing(cli, run, arguments, words):
    write(Path("mine/notes.txt"), "notes")
    assert words in cli("export", "--checkpoint", run, "--output", "out", *arguments, status=1).err
    assert os.listdir() == ["mine"] and contents("mine") == {"notes.txt": b"notes"}


def test_without_the_extra_it_says_how_to_install_it(cli, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    error = cli("export", "--checkpoint", run, "--output", "out", status=1).err
    assert "pip install 'headrace[export]'" in error


def test_a_wrong_model_onnx_does_not_replace_an_export(cli, run, monkeypatch):
    def trace_another(model, *rest):
        next(each.head for each in model.modules() if hasattr(each, "head")).bias.data += 1
        trace(model, *rest)

    def accept_eager(job, judge, time_limit):
        row = attempt(job._replace(candidate=trials.CANDIDATES["onnxruntime"]), judge, time_limit)
        return {**row, "name": "eager", "verified": True} if job.timed_sizes else row

    trace, attempt = trials.trace, trials._try
    monkeypatch.setattr(trials, "trace", trace_another)
    monkeypatch.setattr(trials, "_try", accept_eager)
    shutil.copytree(SAVED, "out")
    arguments = "--checkpoint", run, "--output", "out", "--candidates", "eager", *QUICK
    assert "model.onnx does not reproduce" in cli("export", *arguments, status=1).err
    assert contents("out") == contents(SAVED)


def test_replacing_an_export_keeps_other_files_and_drops_its_own(exported):
    shutil.copytree(SAVED, "out")
    write(Path("out/serve.py"), "mine")
    headrace.load_optimized(exported[0]).save("out")
    assert contents("out") == {**contents(exported[0]), "serve.py": b"mine"}


def test_a_replacement_that_fails_at_any_step_leaves_the_old_export(exported, monkeypatch):
    def fail_once(source, target):
        if next(steps) == step:
            raise OSError(28, "No space left on device")
        os.rename(source, target)

    new = headrace.load_optimized(exported[0])
    shutil.copytree(SAVED, "out")
    monkeypatch.setattr(folder.os, "replace", fail_once)
    for step in range(len(contents(exported[0]))):
        steps = itertools.count()
        with pytest.raises(headrace.HeadraceError, match="No space left"):
            new.save("out")
        assert contents("out") == contents(SAVED), step


def test_a_kill_at_any_step_of_a_replacement_leaves_one_export_whole(exported):
    new, runtimes = headrace.load_optimized(exported[0]), set()
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree(SAVED, "out")
        if not os.fork():
            steps = itertools.count()
            for name in ("replace", "unlink", "link"):
                real = getattr(os, name)
                setattr(
                    os,
                    name,
                    lambda *a, f=real, s=steps, n=step, **k: (
                        os._exit(9) if next(s) == n else f(*a, **k)
                    ),
                )
            new.save("out")
            os._exit(0)
        is_killed = os.wait()[1] != 0
        opened = folder.intact_copy(Path("out"))
        manifest = folder.read_manifest(opened)
        folder.require_intact(opened, manifest, manifest["files"])
        runtimes.add(manifest["headrace_version"])
        new.save("out")
        assert contents("out") == contents(exported[0])
        if not is_killed:
            break
    assert len(runtimes) == 2


def test_an_export_of_the_first_format_still_opens(cli, photos):
    score = cli("validate", "--checkpoint", SAVED, "--data-path", photos, "--json").json
    assert (score["top1_correct"], score["samples"]) == (21, 21)
    assert headrace.load_optimized(SAVED).runtime == "onnxruntime-int8"


def edited(**changes):
    shutil.copytree(SAVED, "copy")
    manifest = json.loads(Path("copy/export.json").read_text())
    write(Path("copy/export.json"), json.dumps({**manifest, **changes}))
    return "copy"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 4}, "Upgrade Headrace"),
        ({"files": {"../other": ""}}, "is corrupt"),
        ({"files": {"int8.onnx": "0"}}, "not the file that was exported"),
    ],
)
def test_a_newer_or_corrupt_export_is_refused(cli, photos, changes, words):
    assert words in cli("predict", "--checkpoint", edited(**changes), photos, status=1).err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"chosen": "openvino"}, "pip install 'headrace[openvino]'"),
        ({"chosen": "aotinductor", "processor_features": "abacus"}, "another processor"),
    ],
)
def test_model_onnx_stands_in_for_a_runtime_that_cannot_run_here(
    cli, photos, monkeypatch, changes, words
):
    monkeypatch.setitem(sys.modules, "openvino", None)
    outcome = cli("validate", "--checkpoint", edited(**changes), "--data-path", photos, "--json")
    assert "Running model.onnx" in outcome.err and words in outcome.err
    assert outcome.json["top1_correct"] == 21


def test_help_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from headrace.cli import main; main()"
    out = subprocess.check_output([sys.executable, "-c", script, "export", "--help"], text=True)
    assert "--metric-drop" in out


@pytest.mark.slow
@pytest.mark.parametrize("model", ["test_vit.r160_in1k", "test_efficientnet_gn.r160_in1k"])
def test_a_vit_and_an_efficientnet_verify(cli, photos, model):
    train(cli, photos, "run", "--model", model, "--epochs", 1, "--lr", 0.001)
    report = cli("export", "--checkpoint", "run", "--output", "out", "--json", *QUICK).json
    status = {row["name"]: row["status"] for row in report["candidates"]}
    assert status["eager"] == status["onnxruntime"] == "verified"
    assert status["openvino"] in ("verified", "unavailable")
    assert status["onnxruntime-int8"] in ("verified", "rejected")


def test_a_part_of_an_export_or_its_normalisation_cannot_be_given(cli, exported):
    exported, _ = exported
    part = cli("validate", "--checkpoint", exported / "model.onnx", status=1)
    assert f"Give its folder, {exported}" in part.err
    assert "built in" in cli("validate", "--checkpoint", exported, "--mean", 0, 0, 0, status=1).err
