"""Deep levels, bands, transparency and HEIC."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import TESTS, encode, picture, write, write_folder
from PIL import Image

import headrace
from headrace import HeadraceError, open_dataset
from headrace.config.sections.pixels import PixelSpec
from headrace.datasets.decode.pillow import decode, decode_thumbnail
from headrace.datasets.factory import Dataset, data_spec

SAVED = TESTS / "saved"
RANDOM = np.random.default_rng(0)
UNIT = np.linspace(0, 1, 40 * 32).reshape(40, 32)
DEEP = RANDOM.integers(0, 4096, (40, 32, 13)).astype("u2")
TWELVE_BITS = PixelSpec(pixel_range=(0, 4095))
CENTRE = headrace.get_preprocessing_pipeline(False, 16, eightbit=True)


def tiff(values, **options):
    file = io.BytesIO()
    pytest.importorskip("tifffile").imwrite(file, values, **options)
    return file.getvalue()


def grey(values):
    return encode(Image.fromarray(values), "PNG" if values.dtype == "u2" else "TIFF")


def folder_of(files, split="train", extension="tif"):
    for i, data in enumerate(files):
        write(Path("data", split, "ab"[i % 2], f"{i:03d}.{extension}"), data)
    return "data"


def assert_scaled(image, values, low=0, high=4095):
    exact = ((np.atleast_3d(values).astype(float) - low) * 255 / (high - low)).clip(0, 255)
    assert np.abs(np.asarray(image) - exact).max() <= 0.501


def with_pixel(values, level, rows=1):
    values = values.copy()
    values[:rows, : 1 if rows == 1 else None] = level
    return values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((UNIT * 4000).astype("u2"), (0, 4095)),
        ((UNIT * 1023).astype("u2"), (0, 1023)),
        ((UNIT * 90).astype("u2") * 257, (0, 65535)),
        ((UNIT * 1100 - 1000).astype("i4"), (-1000, 100)),
        ((UNIT * 800 + 800).astype("u2"), (800, 1600)),
        (with_pixel((UNIT * 800 + 800).astype("u2"), 65535), (800, 1600)),
        (with_pixel(UNIT.astype("f4"), 1.02), (0, 1)),
        (with_pixel(UNIT.astype("f4")[:, ::-1], np.nan), (0, 1)),
        (with_pixel(UNIT.astype("f4"), -9999, rows=4), (0, 1)),
        ((UNIT * 0.25 + 0.125).astype("f4"), (0.125, 0.375)),
    ],
)
def test_the_range_is_detected_and_applied(values, expected):
    dataset = Dataset(data_spec(folder_of([grey(values)] * 4), {}))
    assert dataset.resolved()["pixel_range"] == pytest.approx(expected, rel=2e-3)
    source = dataset.split("train")
    assert_scaled(source[0][0], np.nan_to_num(values), *source.pixels.pixel_range)
    ((images, _),) = headrace.Loader(source, CENTRE, 4)
    assert images[0].tolist() == CENTRE(source[0][0]).tolist()


def test_a_dark_image_and_a_dark_split_keep_the_training_sets_range():
    bright, dark = (UNIT * 4095).astype("u2"), (UNIT * 1000).astype("u2")
    folder_of(map(grey, [bright, dark] * 2))
    folder_of(map(grey, [dark] * 2), "val")
    assert_scaled(open_dataset("data")[3][0], dark)
    assert_scaled(open_dataset("data", "validation")[0][0], dark)
    assert_scaled(open_dataset("data", pixel_range="500, 900")[3][0], dark, 500, 900)
    assert_scaled(open_dataset("data", pixel_range="dtype")[3][0], dark, 0, 65535)


def test_a_stray_deep_image_decides_nothing_and_its_darkness_is_pointed_out(caplog):
    from headrace.datasets.decode import levels

    levels._warn_of_darkness.cache_clear()
    write_folder(Path("data"), train=24)
    write(Path("data/train/ant/train0001.jpg"), grey((UNIT * 4095).astype("u2")))
    dataset = Dataset(data_spec("data", {}))
    assert dataset.resolved() == {}
    assert_scaled(dataset.split("train")[1][0], (UNIT * 4095).astype("u2"), 0, 65535)
    assert caplog.text.count("Set pixel_range") == 1


def test_a_long_tail_is_kept_and_the_other_reading_is_named(caplog):
    values = with_pixel(UNIT * 100, np.linspace(100, 60000, 32), rows=2)[::-1].repeat(9, 0)
    values[-18:-1] = 50
    assert open_dataset(folder_of([grey(values.astype("u2"))] * 2)).pixels.pixel_range[1] > 59000
    assert "set it to 5 99" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "zlib", "predictor": True},
        {"compression": "zlib", "byteorder": ">", "tile": (16, 16)},
        {"rowsperstrip": 7, "bigtiff": True},
    ],
)
def test_deep_colour_keeps_its_low_bits_without_an_extra(options, monkeypatch):
    data = tiff(DEEP[..., :3], photometric="rgb", **options)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert_scaled(decode(data, TWELVE_BITS), DEEP[..., :3])
    released = decode(data, PixelSpec(pixel_range="dtype"))
    assert np.array_equal(released, DEEP[..., :3] >> 8)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_deep_png_keeps_its_low_bits_and_its_transparency(count):
    values = DEEP[..., :count].copy()
    colour = DEEP[..., : 1 if count == 2 else 3].copy()
    if count != 3:
        values[..., -1], values[:5, :, -1], colour[:5] = 65535, 0, 4095
    data = pytest.importorskip("imagecodecs").png_encode(values)
    assert_scaled(decode(bytes(data), TWELVE_BITS), colour)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (DEEP, {"planarconfig": "contig", "photometric": "minisblack"}),
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "minisblack"}),
        (DEEP, {}),
        (DEEP.transpose(2, 0, 1), {}),
        (DEEP.transpose(2, 0, 1), {"metadata": None}),
        (DEEP[..., :4].astype("f4"), {"photometric": "rgb"}),
        (DEEP[..., :4], {"photometric": "rgb", "extrasamples": [0]}),
        (DEEP[..., :5].astype("i2"), {"planarconfig": "contig", "compression": "zlib"}),
    ],
)
def test_bands_are_chosen_however_they_are_laid_out(values, options):
    path = folder_of([tiff(values, **options)] * 2)
    source = open_dataset(path, bands=[4, 3, 2])
    assert source.pixels.pixel_range == (0, 4095)
    assert_scaled(source[0][0], DEEP[..., [3, 2, 1]])
    assert_scaled(open_dataset(path, bands=4)[0][0], DEEP[..., 3])


@pytest.mark.parametrize("dtype", ["u2", "i2", "f2", "f8"])
def test_three_planes_of_any_type_need_no_setting(dtype):
    values = DEEP[..., :3].astype(dtype)
    data = tiff(values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert_scaled(open_dataset(folder_of([data] * 2))[0][0], values)


def test_many_bands_get_one_error_that_names_the_setting_then_the_extra(monkeypatch):
    path = folder_of([tiff(DEEP, planarconfig="contig")] * 6)
    with pytest.raises(HeadraceError, match="band 14, and it has only 13"):
        open_dataset(path, bands="14")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(HeadraceError, match=r"13 bands; choose.*`bands`"):
        open_dataset(path)
    with pytest.raises(ImportError, match=r"headrace\[tiff\]"):
        open_dataset(path, bands="4,3,2")


@pytest.mark.parametrize("pipeline", [CENTRE, lambda image: CENTRE(image)])
def test_bands_and_a_narrow_range_apply_to_jpegs_but_a_deep_range_does_not(photos, pipeline):
    def first(**settings):
        source = open_dataset(photos, **settings)
        return next(iter(headrace.Loader(source, pipeline, 1, workers=0)))[0][0].tolist()

    photo = open_dataset(photos)[0][0]
    assert first(bands=(3, 2, 1)) == CENTRE(Image.merge("RGB", photo.split()[::-1])).tolist()
    assert first(pixel_range=(0, 85)) == CENTRE(photo.point(lambda level: 3 * level)).tolist()
    assert first(pixel_range=(0, 4095)) == first(pixel_range=(0, 1)) == CENTRE(photo).tolist()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("RGBA", "TIFF")],
)
def test_transparency_shows_the_background(mode, format):
    image = picture(0).convert(mode)
    if "A" in mode:
        image.putalpha(picture(1).convert("L").point(lambda level: 3 * level - 250))
    options = {} if "A" in mode else {"transparency": image.getpixel((0, 0))}
    data = encode(image, format, **options)
    path, rgba = folder_of([data] * 2, extension=format), Image.open(io.BytesIO(data))
    colour, alpha = np.split(np.asarray(rgba.convert("RGBA"), float), [3], axis=2)
    assert alpha.min() == 0
    for settings, ground in (({}, 255), ({"background": "0, 90, 200"}, (0, 90, 200))):
        expected = (colour * alpha + np.multiply(ground, 255 - alpha)) / 255
        assert_scaled(open_dataset(path, **settings)[0][0], expected, 0, 255)
    assert np.array_equal(open_dataset(path, background="none")[0][0], colour)


def test_heic_is_read_upright_and_left_out_of_a_released_run(monkeypatch):
    file, photo = io.BytesIO(), picture(0, (64, 48))
    exif = Image.Exif()
    exif[0x112] = 6
    heif = pytest.importorskip("pillow_heif").from_pillow(photo)
    heif.save(file, quality=-1, chroma=444, exif=exif.tobytes())
    write_folder(Path("data"), train=6)
    for name in ("ant/a.HEIC", "bee/a.heic"):
        write(Path("data/train", name), file.getvalue())
    source = open_dataset("data")
    upright = np.asarray(photo.transpose(Image.Transpose.ROTATE_270), int)
    assert len(source) == 8 and np.abs(np.asarray(source[0][0]) - upright).max() <= 3

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match=r"only HEIC.*headrace\[heic\]"):
        open_dataset("data", include="*.heic")
    settings = {"data_path": "data", "micro_batch_size": 1, "holdout": 0}
    assert len(headrace.get_data(headrace.load_config(SAVED / "defaults_v1.yaml", **settings))) == 6


def test_a_thumbnail_tells_the_full_upright_size():
    exif = Image.Exif()
    exif[0x112] = 6
    image, size = decode_thumbnail(encode(picture(0, (400, 200)), exif=exif), PixelSpec(), 40)
    assert (image.size, size) == ((40, 40), (200, 400))


@pytest.mark.parametrize(
    ("name", "typed", "stored"),
    [
        ("pixel_range", "-1000..100", (-1000, 100)),
        ("pixel_range", "[0, 1.5]", (0, 1.5)),
        ("pixel_range", "0-4095", (0, 4095)),
        ("pixel_range", "Auto", None),
        ("bands", "4 3 2", (4, 3, 2)),
        ("background", "Black", "black"),
        ("background", 128, "#808080"),
    ],
)
def test_settings_are_read_as_people_type_them(name, typed, stored):
    assert getattr(headrace.load_config(**{name: typed}), name) == stored


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("pixel_range", typed) for typed in (4095, "9 9", "0 inf", "0 1 2")),
        *(("bands", typed) for typed in ("0 1 2", "1 2", "red")),
        *(("background", typed) for typed in ("whyte", "", "300")),
    ],
)
def test_a_bad_setting_is_named(name, typed):
    with pytest.raises(HeadraceError, match=f"{name} is"):
        headrace.load_config(**{name: typed})
