"""An export's predict.py sees the pixels that Headrace does, and its statuses are verified."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import TESTS, deep_png, encode, picture, write
from PIL import Image
from runs_for_tests import quick, run_predict_py

import headrace
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.decode.pillow import decode
from headrace.datasets.transforms.presets import describe_validation, make_pipeline
from headrace.errors import CorruptImage

pytest.importorskip("onnxscript", reason="needs the export extra")
from headrace.export import standalone, trials

ONLY = "--measure-time", 0.01, "--batch-sizes", 1, "--threads", 1, "--candidates"


@pytest.fixture(autouse=True)
def pillows_own_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture(scope="module")
def files():
    def tiff(values, **options):
        pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), values, **options)
        return file.getvalue()

    photo, random = picture(0, (12, 9)), np.random.default_rng(0)
    deep = random.integers(0, 5000, (9, 12, 5)).astype(np.uint16)
    clear = Image.fromarray(random.integers(0, 256, (9, 12, 4), np.uint8))
    found = {mode: encode(photo.convert(mode), "PNG") for mode in ("1", "L", "P", "RGB")}
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = turn
        found.update({f"{f} {turn}": encode(photo, f, exif=exif) for f in ("JPEG", "PNG", "TIFF")})
    return {
        **found,
        "CMYK": encode(photo.convert("CMYK")),
        "GIF": encode(photo.convert("P"), "GIF", transparency=3),
        "keyed": encode(photo, "PNG", transparency=photo.getpixel((0, 0))),
        "LA": encode(clear.convert("LA"), "PNG"),
        **{f"RGBA {f}": encode(clear, f) for f in ("PNG", "WEBP", "TIFF")},
        "mask": encode(photo.convert("L").point(lambda level: level > 128), "PNG"),
        "grey 16": encode(Image.fromarray(deep[..., 0]), "PNG"),
        "float": encode(Image.fromarray(deep[..., 0] / np.float32(5000)), "TIFF"),
        **{f"PNG 16 of {n}": deep_png(deep[..., :n]) for n in (2, 3, 4)},
        "TIFF 16": tiff(deep[..., :3], photometric="rgb"),
        "TIFF planes": tiff(deep.T[:3], photometric="rgb", planarconfig="separate"),
        "TIFF floats": tiff(deep[..., :3] / np.float32(5000), photometric="rgb"),
        "TIFF bands": tiff(deep, photometric="minisblack", planarconfig="contig"),
        "TIFF stack": tiff(deep.T, photometric="minisblack"),
        "cut short": encode(picture(0))[:900],
        "text": b"text",
    }


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"exif_rotation": False, "background": "none", "pixel_range": "dtype"},
        {"background": "#102030", "pixel_range": (100, 4095)},
        {"pixel_range": (20, 200)},
        {"pixel_range": (0, 1)},
        {"bands": (3, 2, 1)},
        {"bands": (4,), "pixel_range": (0, 4095)},
        {"bands": (1,)},
    ],
    ids=str,
)
def test_each_kind_of_file_decodes_as_in_headrace(files, settings):
    def pixels(decoding, data, options, error):
        try:
            return np.asarray(decoding(data, options)).tolist()
        except error:
            return None

    spec = PixelSpec(**settings)
    steps = json.loads(json.dumps(vars(spec)))
    assert not [
        name
        for name, data in files.items()
        if pixels(standalone.decode, data, steps, Exception)
        != pixels(decode, data, spec, CorruptImage)
    ]


@pytest.mark.parametrize("image_size", [16, (12, 21)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"crop_ratio": 1.0, "interpolation": "bicubic"},
        {"resize_mode": "squash"},
        {"resize_mode": "pad", "interpolation": "bicubic"},
        {"crop_mode": "squash"},
        {"crop_mode": "border"},
    ],
    ids=str,
)
def test_each_resize_mode_gives_the_loaders_pixels(image_size, settings):
    spec = PreprocessingSpec(image_size=image_size, **settings)
    pictures = [picture(0, size) for size in ((97, 61), (58, 83), (9, 7), (200, 3), (5, 160))]
    loader = headrace.Loader([(p, 0) for p in pictures], make_pipeline(spec, False), 5, workers=0)
    found = [standalone.resize(each, describe_validation(spec)) for each in pictures]
    np.testing.assert_array_equal(np.transpose(found, (0, 3, 1, 2)), next(iter(loader))[0])


@pytest.mark.slow
def test_int8_keeps_the_statuses_and_a_candidate_that_changes_them_is_rejected(
    cli, calibrated, blurred, foreign, monkeypatch
):
    def spoil_the_baseline(job, limit):
        result = run_isolated(job, limit)
        for batch in result.answers if job.candidate.name == "eager" else ():
            batch[1] = batch[1] + 0.1
        return result

    def int8_if_verified(rows):
        return next(row["name"] for row in reversed(rows) if row["verified"])

    run_isolated = trials.run_isolated
    monkeypatch.setattr(trials, "run_isolated", spoil_the_baseline)
    monkeypatch.setattr(trials, "_choose", int8_if_verified)
    shutil.copytree(TESTS / "saved/v2/export", "out")
    flags = "--checkpoint", calibrated.path, "--output", "out", "--metric-drop", 0.05, "--json"
    report = cli("export", *flags, *ONLY, "onnxruntime-int8").json
    eager, int8 = report["candidates"]
    assert "novelty is off by 0.1" in eager["reason"] and eager["status_agreement"] < 0.1
    assert int8["verified"] and int8["status_agreement"] > 0.9
    images = [*sorted(blurred.glob("validation/*/*")), foreign]
    found = run_predict_py("out", *images, "--min-precision", 0.95)
    answers = headrace.load_model("out").classify(images, 0.95)
    assert [(each["label"], each["status"]) for each in found] == [each[::2] for each in answers]
    assert {each.status for each in answers} == {"ok", "uncertain", "unknown"}


@pytest.mark.slow
def test_a_regression_stands_alone_and_a_users_script_is_not_overwritten(cli, measured, foreign):
    headrace.fit(**quick(measured, task="regression", label_column="price"))
    shutil.copytree(TESTS / "saved/v2/export", "out")
    command = "export", "--checkpoint", "run", "--output", "out", *ONLY, "eager"
    mine = write(Path("out/predict.py"), "mine")
    assert "your own" in cli(*command, status=1).err and mine.read_text() == "mine"
    mine.unlink()
    cli(*command)
    (found,), model = run_predict_py("out", foreign), headrace.load_model("run")
    assert found["values"]["price"] == pytest.approx(model.predict(foreign).item(), rel=1e-4)
    assert found["novelty"] == pytest.approx(model.novelty(foreign).item(), abs=1e-4)
    assert headrace.load_model("out").novelty(foreign) == pytest.approx(found["novelty"], abs=1e-4)
