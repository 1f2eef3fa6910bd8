"""An original file is seen in one way, whichever route the pixel settings have taken."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import deep_png, encode, picture, write
from PIL import Image
from runs_for_tests import quick, read
from torch.utils.data import Subset

import headrace

SIDE = 16
LOW, HIGH = 30000, 32550
PLAIN = {"crop_ratio": 1, "epochs": 1, "workers": 0}
CASES = [
    "bands",
    "deep",
    *(pytest.param(k, marks=pytest.mark.slow) for k in ("background", "unturned")),
]
STEPS = {"train_steps": [f"Resize({SIDE})"]}


def png(pixels, **options):
    return encode(Image.fromarray(np.ascontiguousarray(pixels)), "PNG", **options)


def sideways(pixels):
    exif = Image.Exif()
    exif[0x112] = 6
    return png(pixels, exif=exif)


def transparent(pixels):
    """Its first rows are black, on a black background."""
    alpha = np.full((SIDE, SIDE, 1), 255, np.uint8)
    alpha[:4] = 0
    return png(np.dstack([np.where(alpha, pixels, 200).astype(np.uint8), alpha]))


KINDS = {
    "bands": ({"bands": (3, 2, 1)}, lambda pixels: png(pixels[..., ::-1])),
    "deep": ({"pixel_range": (LOW, HIGH)}, lambda pixels: deep_png(LOW + 10 * pixels.astype(int))),
    "background": ({"background": "black"}, transparent),
    "unturned": ({"exif_rotation": False}, sideways),
    "turned": ({}, lambda pixels: sideways(np.rot90(pixels))),
}


def dataset(kind):
    """Writes `set`. Returns its settings, its first file, and the pixels that this stands for."""
    settings, store = KINDS[kind]
    for number in reversed(range(8)):
        pixels = np.array(picture(number, (SIDE, SIDE), tint=number % 2))
        pixels[:4] = 0
        file = write(Path(f"set/train/{'ab'[number % 2]}/{number}.png"), store(pixels))
    return settings, file, pixels


def train(data="set", run="run", **settings):
    return headrace.load_model(headrace.fit(**quick(data, run, **PLAIN, **settings)).path)


def expected(model, pixels):
    with torch.no_grad():
        return model.classifier(torch.tensor(pixels).permute(2, 0, 1)[None]).softmax(1).numpy()


def assert_sees(model, image, pixels):
    np.testing.assert_array_equal(model.heat_map(image).image, pixels)
    np.testing.assert_allclose(model.predict(image), expected(model, pixels), atol=1e-6)


@pytest.mark.parametrize("format", ["webdataset", "tfrecord"])
@pytest.mark.parametrize("kind", CASES)
def test_a_run_on_a_pack_of_a_pack_with_steps_knows_the_originals(kind, format):
    settings, file, pixels = dataset(kind)
    headrace.pack("set", "first", format=format, **STEPS, **settings)
    headrace.pack("first", "second")
    model = train("second")
    assert_sees(model, file, pixels)
    for packed in (headrace.open_dataset("first", **settings), headrace.open_dataset("second")):
        np.testing.assert_array_equal(packed[0][0], pixels)
        np.testing.assert_allclose(model.predict(packed)[:1], expected(model, pixels), atol=1e-6)


def test_a_pack_refuses_other_settings_than_those_that_it_has_had():
    headrace.pack("set", "packed", **STEPS, **dataset("bands")[0])
    with pytest.raises(headrace.HeadraceError, match=r"already had bands 3 2 1.*bands 2 1 3"):
        headrace.open_dataset("packed", bands=(2, 1, 3))


def test_a_pack_without_steps_keeps_exif_rotation():
    settings, file, pixels = dataset("unturned")
    headrace.pack("set", "packed", **settings)
    assert_sees(train("packed"), file, pixels)


@pytest.mark.parametrize("kind", KINDS)
def test_a_models_pipeline_sees_what_predict_sees(kind):
    settings, file, pixels = dataset(kind)
    model = train(**settings)
    loaded, decoded = Image.open(file), headrace.open_dataset("set", **settings)[0][0]
    loaded.load()
    for image in (Image.open(file), Image.open(io.BytesIO(file.read_bytes())), loaded, decoded):
        found = model.module(model.pipeline(image)[None]).softmax(1).detach()
        np.testing.assert_allclose(found, expected(model, pixels), atol=1e-6)
        assert_sees(model, image, pixels)
    images, _ = next(iter(headrace.Loader(headrace.open_dataset("set"), model.pipeline, 1)))
    torch.testing.assert_close(images[0], model.pipeline(Image.open(file)))


def test_an_edited_image_is_not_read_again_from_its_file():
    settings, file, pixels = dataset("bands")
    image = Image.open(file)
    image.paste((0, 0, 255), (0, 0, 4, 4))
    pixels[:4, :4] = 255, 0, 0
    assert_sees(train(**settings), image, pixels)


@pytest.mark.parametrize("kind", CASES)
def test_starting_weights_bring_their_pixel_settings(kind):
    settings, file, pixels = dataset(kind)
    train(**settings)
    assert_sees(train(run="named", weights="run"), file, pixels)
    opened = headrace.open_dataset("set")
    assert_sees(train(None, "opened", weights="run", train_set=opened), file, pixels)
    config = headrace.load_config(**quick("set", "config", weights="run", **PLAIN))
    assert_sees(headrace.load_model(headrace.fit(config).path), file, pixels)


def test_a_stated_pixel_setting_outranks_the_weights():
    settings, file, pixels = dataset("bands")
    train(**settings)
    assert_sees(train(run="plain", weights="run", bands="none"), file, pixels[..., ::-1].copy())
    opened = headrace.open_dataset("set", bands=(1,))
    train(None, "opened", weights="run", train_set=opened)
    assert read("opened")["settings"]["bands"] == [1]


def test_a_range_that_misses_the_images_is_pointed_out(caplog):
    dataset("deep")
    headrace.open_dataset("set", pixel_range=(0, 4095))
    assert "outside pixel_range 0 4095" in caplog.text


@pytest.mark.parametrize("kind", ["bands", "deep"])
def test_a_wrapper_around_an_opened_dataset_hands_on_its_pixel_settings(kind):
    settings, file, pixels = dataset(kind)
    part = Subset(headrace.open_dataset("set", **settings), range(8))
    model = train(None, train_set=part)
    assert_sees(model, file, pixels)
    assert_sees(model, part[0][0], pixels)


@pytest.mark.slow
def test_a_student_on_a_pack_decodes_unlabelled_originals_as_its_teacher_does():
    settings, file, pixels = dataset("bands")
    train(**settings)
    headrace.pack("set", "packed", **STEPS, **settings)
    for number, original in enumerate(sorted(Path("set").rglob("*.png"))):
        write(Path(f"extra/{number}.png"), original.read_bytes())
    for data in ("set", "packed"):
        model = train(data, f"on-{data}", teacher="run", unlabeled_path="extra")
    torch.testing.assert_close(read("on-packed")["model"], read("on-set")["model"])
    assert_sees(model, file, pixels)


@pytest.mark.slow
def test_an_exports_pipeline_has_the_pixel_settings_of_a_pack(cli):
    settings, file, pixels = dataset("bands")
    headrace.pack("set", "packed", **STEPS, **settings)
    wanted = expected(train("packed"), pixels)
    cli("export", "--checkpoint", "run", "--output", "out", "--candidates", "onnxruntime")
    assert json.loads(Path("out/export.json").read_text())["preprocessing"]["bands"] == [3, 2, 1]
    model = headrace.load_model("out")
    found = model.module(model.pipeline(Image.open(file))[None]).softmax(1)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    np.testing.assert_allclose(model.predict(file), wanted, atol=1e-4)


def test_a_runs_module_brings_its_input_to_the_next_run():
    settings, file, pixels = dataset("bands")
    first = headrace.fit(**quick("set", "first", **settings, **PLAIN, mean=[0] * 3, std=[1] * 3))
    wrapped = torch.nn.Sequential(headrace.load_model(first.path).module)
    run = headrace.fit(model=wrapped, data_path="set", epochs=1, micro_batch_size=8, device="cpu")
    seen = headrace.load_model(run.path).pipeline(Image.open(file))
    np.testing.assert_allclose(255 * seen.permute(1, 2, 0), pixels, atol=1e-3)
