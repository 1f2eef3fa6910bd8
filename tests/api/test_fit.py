"""Training and predicting from Python."""

import json
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import small_models
import torch
from datasets_for_tests import ROOT, SHARED, needs_shared
from PIL import Image
from runs_for_tests import (
    TORCHRUN,
    StopAt,
    assert_same_run,
    finish,
    launch,
    losses_as_trained,
    quick,
    read,
    tiny,
)
from torchvision import datasets, transforms

import headrace
from headrace.datasets import factory
from headrace.models import checkpoint

EXAMPLES = ROOT / "examples"


def test_fit_ends_with_the_commands_bits_and_leaves_the_process_alone(cli, photos):
    cli("train", *tiny(photos, "command"))
    before = signal.getsignal(signal.SIGINT), random.getstate(), torch.get_rng_state().tolist()
    run = headrace.fit(**quick(photos))
    assert before == (
        signal.getsignal(signal.SIGINT),
        random.getstate(),
        torch.get_rng_state().tolist(),
    )
    assert_same_run(run.path, "command")
    assert run.summary == json.loads(Path("run/summary.json").read_text())
    assert [line["step"] for line in run.metrics] == [6, 10, 12]


@pytest.mark.parametrize(
    "settings",
    [
        {"ema_decay": 0.8, "clip_grad": 0.1, "momentum": 0.9},
        {"freeze": 1, "layer_decay": 0.5, "optimizer": "adamw", "linear_probe": True},
        {"class_balance": "sampler", "aug_repeats": 2, "shuffle_window": 16},
        {
            "early_stopping": 1,
            "best_metric": "loss",
            "lr": 0,
            "frozen_batchnorm": True,
            "epochs": 5,
        },
        {"initial_image_size": 8, "class_balance": "loss"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_run_that_a_callback_stops_resumes_exactly(photos, settings):
    whole = headrace.fit(**quick(photos, "whole", **settings))
    assert headrace.fit(**quick(photos, **settings), callbacks=[StopAt(8)]).summary["stopped"]
    counter = StopAt(0)
    headrace.fit(**quick(photos, **settings), callbacks=[counter], resume=True)
    assert_same_run("run", "whole")
    assert counter.seen == list(range(1, 13)) and whole.summary["steps"] == 12


def test_ema_clipping_and_layer_decay_do_what_they_say(photos):
    class Watch(headrace.Callback):
        def on_start(self, state):
            self.weights = []
            self.on_step(state, {})

        def on_step(self, state, metrics):
            self.weights.append({k: v.detach().clone() for k, v in state.model.named_parameters()})

    def first_update(run_dir, **settings):
        watch = Watch()
        constant = {"lr_schedule": "constant", "weight_decay": 0, "lr": 1, "epochs": 1}
        headrace.fit(**quick(photos, run_dir, **constant, **settings), callbacks=[watch])
        return {k: v - watch.weights[0][k] for k, v in watch.weights[1].items()}, watch.weights

    plain, weights = first_update("plain", ema_decay=0.5)
    shares = 0.5 ** torch.arange(5.0, -1, -1)
    expected = sum(s * w["head.bias"] for s, w in zip(shares / shares.sum(), weights[1:]))
    torch.testing.assert_close(read("plain")["model"]["head.bias"], expected)
    clipped = first_update("clipped", clip_grad=0.01)[0]
    assert torch.cat([v.flatten() for v in clipped.values()]).norm() == pytest.approx(
        0.01, rel=1e-3
    )
    decayed = first_update("decayed", layer_decay=0.5)[0]
    factors = {"head.weight": 1, "blocks.2.conv.weight": 0.5, "blocks.1.conv.weight": 0.25}
    for name, factor in {**factors, "stem.weight": 0.0625}.items():
        assert decayed[name].norm() / plain[name].norm() == pytest.approx(factor, rel=1e-3)
    frozen = first_update("frozen", freeze=1)[0]
    assert {name.rsplit(".", 2)[0] for name in frozen if frozen[name].any()} == {
        "blocks.1",
        "blocks.2",
        "head",
    }


def test_ones_own_module_dataset_loss_and_pipeline(photos):
    def fit(run_dir, **more):
        torch.manual_seed(1)
        steps = [
            transforms.RandomResizedCrop(16),
            transforms.ToTensor(),
            transforms.Normalize(0.4, 0.3),
        ]
        return headrace.fit(
            model=small_models.plain(3),
            train_set=torch.utils.data.Subset(
                datasets.ImageFolder(photos / "train"), range(0, 48, 2)
            ),
            validation_set=datasets.ImageFolder(photos / "validation"),
            loss=torch.nn.MultiMarginLoss(),
            pipeline=transforms.Compose(steps),
            run_dir=run_dir,
            epochs=2,
            micro_batch_size=8,
            device="cpu",
            workers=0,
            **more,
        )

    run = fit("whole")
    fit("run", callbacks=[StopAt(4)])
    with pytest.raises(headrace.HeadraceError, match="began with loss="):
        headrace.fit(run_dir="run", resume=True)
    fit("run", resume=True)
    assert_same_run("run", "whole")
    model = headrace.load_model(run.path)
    assert model.classes == ["ant", "bee", "cat"] and isinstance(model.module, small_models.Net)
    assert model.evaluate(photos)["loss"] == pytest.approx(run.summary["best"]["loss"])


def test_predictions_and_embeddings_agree_with_validate(cli, photos):
    model = headrace.load_model(headrace.fit(**quick(photos, lr=0.1)).path)
    files = sorted((photos / "validation").glob("*/*.jpg"))
    labels = [model.classes.index(file.parent.name) for file in files]
    probabilities, score = (
        model.predict(files),
        cli("validate", "--checkpoint", "run", "--json").json,
    )
    assert losses_as_trained("run", probabilities, labels).mean() == pytest.approx(
        score["loss"], rel=1e-5
    )
    assert model.evaluate(photos) == score
    with torch.no_grad():
        by_hand = model.module(torch.stack([model.pipeline(Image.open(file)) for file in files]))
        from_features = model.module.head(torch.from_numpy(model.embed(files)))
    for logits in (by_hand, from_features):
        np.testing.assert_allclose(logits.softmax(1), probabilities, atol=1e-5)
    cli("embed", "--checkpoint", "run", *files)
    np.testing.assert_allclose(
        np.load("embeddings.npz")["embeddings"], model.embed(files), atol=1e-6
    )


def test_a_launch_detects_its_dataset_once_and_reads_its_weights_once(cli, photos, monkeypatch):
    cli("train", *tiny(photos, "first"))
    calls, detect, read_file = [], factory.detect, checkpoint.read_file
    monkeypatch.setattr(factory, "detect", lambda *a: calls.append("detect") or detect(*a))
    monkeypatch.setattr(
        checkpoint, "read_file", lambda p: calls.append(p.parts[-3]) or read_file(p)
    )
    cli("train", *tiny(photos), "--weights", "first")
    assert (calls.count("detect"), calls.count("first")) == (1, 1)


def test_an_interrupt_saves_and_is_raised(photos):
    class Interrupt(headrace.Callback):
        def on_step(self, state, metrics):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        headrace.fit(**quick(photos), callbacks=[Interrupt()])
    assert read("run")["step"] == 1


def test_compare_shows_what_differs_and_which_scores_do_not_compare(cli, photos):
    runs = [headrace.fit(**quick(photos, name, lr=lr)) for name, lr in (("a", 0.1), ("b", 0.2))]
    found = cli("compare", "a", "b", "--json").json
    assert [each["settings"] for each in found["runs"]] == [{"lr": 0.1}, {"lr": 0.2}]
    assert found["runs"][1]["validation"]["top1"] == runs[1].summary["best"]["top1"]
    headrace.fit(**quick(photos / "train", "c", holdout=0.3))
    outcome = cli("compare", "a", "c")
    assert "do not compare" in outcome.err and "balanced accuracy" in outcome.out
    assert not found["warnings"]


def test_the_dino_example_resumes_exactly(photos, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import dino

    settings = {
        "model": "test_resnet",
        "size": 32,
        "epochs": 2,
        "micro_batch_size": 16,
        "device": "cpu",
    }
    dino.train(photos, run_dir="whole", **settings)
    dino.train(photos, run_dir="run", callbacks=[StopAt(2)], **settings)
    dino.train(photos, run_dir="run", resume=True, **settings)
    assert_same_run("run", "whole")
    kept = [read(run)["training"]["objective"] for run in ("run", "whole")]
    torch.testing.assert_close(*kept, atol=0, rtol=0)
    assert kept[0]["centre"].any() and "teacher.fc.weight" in kept[0]


@pytest.mark.slow
def test_the_lightning_example_sees_each_image_once_in_a_new_order(photos):
    pytest.importorskip("lightning")
    out, _ = finish(launch([sys.executable, EXAMPLES / "with_lightning.py", photos]))
    epochs = [
        json.loads(line.partition("labels")[2]) for line in out.splitlines() if "saw the" in line
    ]
    assert [np.bincount(each).tolist() for each in epochs] == [[24, 16, 8]] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.slow
def test_fit_under_torchrun_takes_one_processs_updates(photos):
    settings = quick(str(photos), replicas=2, frozen_batchnorm=True, linear_probe=True)
    Path("script.py").write_text(
        f"import headrace; print(headrace.fit(**{settings!r}).summary['steps'])"
    )
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node", 2]
    assert finish(launch([*torchrun, "script.py"]))[0].count("6") == 2
    headrace.fit(**{**settings, "run_dir": "alone"})
    torch.testing.assert_close(read("run")["model"], read("alone")["model"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@needs_shared
def test_fit_in_a_jupyter_kernel_ends_with_the_commands_bits(cli):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    flowers = str(SHARED / "data/flowers")
    code = f"import headrace, torch; torch.set_num_threads({torch.get_num_threads()})\n"
    cell = nbformat.v4.new_code_cell(f"{code}headrace.fit(**{quick(flowers)!r})")
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=200).execute()
    cli("train", *tiny(flowers, "command"))
    assert_same_run("run", "command")
    assert any("widget" in kind for output in cell.outputs for kind in output.get("data", ()))


def test_a_sources_own_task_attribute_and_a_callbacks_own_finish_flag(photos):
    class Species(headrace.Source):
        def __init__(self, inner):
            self.classes, self.labels, self.read = inner.classes, inner.labels, inner.read
            self.task = "species"

    class Finish(headrace.Callback):
        def on_step(self, state, metrics):
            state.finish_requested = state.finish_requested or state.step == 2

    source = Species(headrace.open_dataset(photos))
    run = headrace.fit(train_set=source, validation_set=source, callbacks=[Finish()], **quick(None))
    assert (run.summary["steps"], source.task) == (2, "species")
    assert headrace.load_model(run.path).task == "classification"
