"""DICOM, against pydicom's own rescaling and windows."""

import io
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import dicom, picture, write
from runs_for_tests import quick

import headrace
from headrace import open_dataset

pydicom = pytest.importorskip("pydicom", "3")

STORED = np.arange(4096, dtype=np.uint16).reshape(64, 64)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": [40, 600], "WindowWidth": [400, 2800]}


def shown(*files, **settings):
    for number, data in enumerate(files * 2):
        write(Path(f"set/c{number // len(files)}/{number}.dcm"), data)
    source = open_dataset("set", **settings)
    return [np.asarray(source[n][0], int) for n in range(len(files))]


def is_close(image, shares):
    return np.abs(image - 255 * np.atleast_3d(shares).clip(0, 1)).max() <= 1


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_first_window_applies_after_rescaling_and_before_inverting(function):
    files = [
        dicom(STORED, kind, **CT, **WINDOW, VOILUTFunction=function)
        for kind in ("MONOCHROME2", "MONOCHROME1")
    ]
    file = pydicom.dcmread(io.BytesIO(files[0]))
    units = pydicom.pixels.apply_modality_lut(file.pixel_array, file)
    shares = (pydicom.pixels.apply_voi_lut(units, file) + 1024) / (2 * 4095)
    plain, inverted, windowless = shown(*files, dicom(STORED // 2))
    assert is_close(plain, shares) and is_close(inverted, 1 - shares)
    assert is_close(windowless, STORED // 2 / 2047)


def test_without_windows_one_range_serves_the_dataset():
    signed = (STORED // 2).astype(np.int16) - 2000
    same = dicom(signed, bits=16, RescaleSlope=1, RescaleIntercept=2000)
    whole, half, rescaled, inverted = shown(
        dicom(STORED), dicom(STORED // 2), same, dicom(4095 - STORED, "MONOCHROME1")
    )
    assert is_close(whole, STORED / 4095) and is_close(half, STORED // 2 / 4095)
    assert np.array_equal(rescaled, half) and np.array_equal(inverted, whole)


def test_pixel_range_is_a_window_in_the_modalitys_units():
    (image,) = shown(dicom(STORED, **CT, **WINDOW), pixel_range=(-1000, 200))
    assert is_close(image, (2.0 * STORED - 24) / 1200)


def test_colour_bytes_frames_and_compression():
    colour, grey = np.asarray(picture(0)), np.asarray(picture(0).convert("L"))
    found = shown(
        dicom(colour, "RGB", 8),
        dicom(255 - grey, "MONOCHROME1", 8),
        dicom(np.stack([grey, grey // 2]), bits=8),
        dicom(grey, bits=8, syntax=pydicom.uid.RLELossless),
        dicom(grey, bits=8, syntax=pydicom.uid.DeflatedExplicitVRLittleEndian),
    )
    assert np.array_equal(found[0], colour)
    assert all(np.array_equal(each[..., 0], grey) for each in found[1:])


@pytest.mark.slow
def test_every_route_reads_it_as_training_does(cli):
    for n in range(18):
        levels = np.asarray(picture(n, (32, 32)).convert("L"))
        window = {
            "WindowCenter": 128,
            "WindowWidth": 256,
            "RescaleSlope": 0.25,
            "RescaleIntercept": 0,
        }
        write(
            Path(f"deep/{n % 2}/{n}.dcm"),
            dicom((255 - levels).astype("u2") * 4, "MONOCHROME1", **window),
        )
        picture(n, (32, 32)).convert("L").save(write(Path(f"plain/{n % 2}/{n}.png"), b""))
    headrace.pack("deep", "packed")
    runs = [headrace.fit(**quick(p, f"runs/{p}", epochs=1)) for p in ("plain", "deep", "packed")]
    file = Path("deep/0/0.dcm")
    expected = headrace.load_model(runs[0].path).predict(["plain/0/0.png"])
    for run, image in zip(runs[1:], (file, file.read_bytes())):
        assert np.array_equal(headrace.load_model(run.path).predict([image]), expected)
    answers = headrace.load_model(runs[1].path).classify([file, "plain/0/0.png"])
    assert answers[0] == answers[1]
    printed = [
        cli("predict", "--checkpoint", run.path, image, "--json").json["predictions"][0]
        for run, image in zip(runs, ("plain/0/0.png", file))
    ]
    assert {**printed[0], "file": "", "id": ""} == {**printed[1], "file": "", "id": ""}
