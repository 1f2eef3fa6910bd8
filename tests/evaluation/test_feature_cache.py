"""The feature cache changes the time, and never the result."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import encode, picture, write, write_folder
from runs_for_tests import MODELS, assert_same_run, quick, read

import headrace
from headrace.config.launch import has_bfloat16


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))


def probe(data, run_dir="run", **settings):
    return headrace.fit(**quick(data, run_dir, epochs=0, linear_probe=True, **settings))


@contextlib.contextmanager
def whole_batches(interrupt_after=None):
    """The type in which the model computes each batch of eight."""
    seen = []

    def record(module, inputs, outputs):
        if getattr(module, "in_channels", 0) == 3 and len(outputs) == 8:
            if len(seen) == interrupt_after:
                raise KeyboardInterrupt
            seen.append(outputs.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield seen


def entries():
    return [file for file in Path("cache").rglob("*") if len(file.name) == 32]


def test_only_changed_images_are_computed_again_and_the_run_is_the_same(photos):
    shutil.copytree(photos, "set")
    probe("set", "first")
    ants = sorted(Path("set/train/ant").iterdir())
    Path("set/train/wasp").mkdir()
    for file in ants[:4]:
        file.rename(Path("set/train/wasp", file.name))
    ants[4].write_bytes(encode(picture(900)))
    ants[5].write_bytes(b"not an image")
    with whole_batches() as seen:
        probe("set", "cached")
    assert len(seen) == 1
    count = len(entries())
    probe("set", "plain", feature_cache=False)
    assert_same_run("cached", "plain")
    assert len(entries()) == count == 48 + 21 + 1


def test_an_interrupted_probe_keeps_its_batches_and_embed_shares_them(cli, photos):
    with whole_batches(interrupt_after=4), pytest.raises(KeyboardInterrupt):
        probe(photos)
    with whole_batches() as seen:
        probe(photos, "again")
        assert len(seen) == (6 - 4) + 3
        cli("embed", "--checkpoint", "again", "--split", "train", "--output", "train.npy")
        assert len(seen) == 5
    model = headrace.load_model("again")
    images = torch.stack([model.pipeline(image) for image, _ in headrace.open_dataset(photos)])
    expected = model.module.blocks(model.module.stem(images)).mean((2, 3)).detach()
    np.testing.assert_allclose(np.load("train.npy"), expected, atol=1e-5)


def test_other_weights_code_or_preprocessing_get_their_own_features(photos):
    probe(photos)
    images = sorted(photos.rglob("*.jpg"))[:8]

    def squared(model):
        model.module.blocks.register_forward_hook(lambda _, __, outputs: outputs.square())

    def shifted(model):
        model.module.stem.bias.data += 1e-3

    changes = [{"image_size": 24}, {"mean": [0.1] * 3}, {"bands": "3 2 1"}, {"crop_ratio": 0.5}]
    for settings, change in [
        *((each, id) for each in ({}, *changes)),
        ({}, squared),
        ({}, shifted),
    ]:
        found = []
        for is_cached in (True, False):
            model = headrace.load_model("run", feature_cache=is_cached, **settings)
            change(model)
            found.append(model.embed(images))
        np.testing.assert_array_equal(*found)


@pytest.mark.slow
def test_a_damaged_or_full_cache_changes_nothing(photos):
    probe(photos, cache_size="100KB")
    assert 0 < len(entries()) * 4096 <= 100_000
    entries()[0].write_bytes(b"")
    entries()[1].write_bytes(bytes(os.path.getsize(entries()[1])))
    probe(photos, "again", cache_size="100KB")
    assert_same_run("again", "run")


@pytest.mark.slow
def test_a_probe_is_scored_on_what_follows_its_last_layer(cli, photos):
    code = MODELS.read_text().replace("(x)).mean((2, 3)))", "(x)).mean((2, 3))) * 3", 1)
    write(Path("scaled.py"), code.encode())
    run = probe(photos, model="scaled.py:plain")
    assert cli("validate", "--checkpoint", "run", "--json").json == run.summary["validation"]


@pytest.mark.slow
@pytest.mark.skipif(not has_bfloat16(), reason="needs a processor with bfloat16")
def test_bfloat16_is_used_only_where_it_keeps_the_images_apart():
    write_folder(Path("set"), train=104, validation=24)
    with whole_batches() as seen:
        run = probe("set")
    assert set(seen) == {torch.bfloat16}
    exact = headrace.load_model("run").evaluate()
    assert run.summary["best"]["per_class"] == exact["per_class"]
    assert run.summary["best"]["loss"] == pytest.approx(exact["loss"], abs=0.01)

    with whole_batches() as seen:
        probe("set", "faint", std=[1000] * 3)  # the images hardly move the features
        settings = read("run")["settings"]
        del settings["probe_amp"]
        assert not headrace.config.recipes.from_stored(settings).probe_amp
        probe("set", "off", probe_amp=False)
    assert set(seen) == {torch.float32}
