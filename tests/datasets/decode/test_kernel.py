"""The kernel's pixels, against Pillow's."""

import io
import shutil
import subprocess

import numpy as np
import PIL
import pytest
import torch
from datasets_for_tests import SHARED, encode, needs_shared, picture, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

import headrace
from headrace.datasets import order
from headrace.datasets.decode import native
from headrace.datasets.decode.seek_store import keep_seek_points
from headrace.datasets.sources.formats.synthetic import photo_like_jpeg
from headrace.datasets.transforms import geometry

FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]
FORMS = 0, 1, 2
"""Portable, the widest that this processor has, and without AVX-512."""
# Before 13, Pillow takes the two passes in another order for some shapes.
SAME_PASS_ORDER = int(PIL.__version__.split(".")[0]) >= 13


def render(jpeg, placement, size, bicubic=0, reduce=False, simd=True):
    """None if the kernel declines the image."""
    out = np.full((1, size[1], size[0], 3), 7, np.uint8)
    rows = np.array(placement, np.int32)
    done = native.kernel().render([jpeg], rows, [out], bytes([bicubic]), True, reduce, simd)
    return out[0] if done[0] else None


def upright(jpeg):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).convert("RGB")


def by_pillow(jpeg, placement, size, bicubic=0):
    x, y, w, h, new_w, new_h, left, top, flip = placement
    image = upright(jpeg).crop((x, y, x + w, y + h))
    if not SAME_PASS_ORDER and h - new_h > max(0, 2 * (w - new_w)):
        image = image.resize((w, new_h), FILTERS[bicubic])
    image = image.resize((new_w, new_h), FILTERS[bicubic])
    image = image.crop((left, top, left + size[0], top + size[1]))
    return np.asarray(ImageOps.mirror(image) if flip else image)


def oriented(image, orientation, **options):
    exif = Image.Exif()
    exif[0x112] = orientation
    return encode(image, exif=exif, **options)


@st.composite
def jobs(draw):
    stored = draw(st.integers(1, 130)), draw(st.integers(1, 130))
    image = picture(draw(st.integers(0, 99)), stored)
    orientation = draw(st.integers(1, 8))
    jpeg = oriented(
        image.convert("L") if draw(st.integers(0, 7)) == 0 else image,
        orientation,
        quality=draw(st.sampled_from([5, 50, 90, 100])),
        subsampling=draw(st.integers(0, 2)),
        progressive=draw(st.integers(0, 3)) == 0,
        optimize=draw(st.booleans()),
        restart_marker_blocks=draw(st.sampled_from([0, 0, 1, 3, 50])),
    )
    return (jpeg, *draw(crops_of(*(stored[::-1] if orientation >= 5 else stored))))


@st.composite
def crops_of(draw, width, height):
    """A placement, the output's size, and a filter."""
    x, y = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    crop = x, y, draw(st.integers(1, width - x)), draw(st.integers(1, height - y))
    resized, size = (draw(st.tuples(st.integers(1, 70), st.integers(1, 70))) for _ in range(2))
    corner = [draw(st.integers(-3, side)) for side in resized]
    return [*crop, *resized, *corner, draw(st.integers(0, 1))], size, draw(st.integers(0, 1))


def test_the_kernel_is_built():
    assert native.kernel(), "install a C compiler and libjpeg-turbo's headers, then reinstall"


@settings(max_examples=500)
@given(jobs())
def test_any_crop_of_any_jpeg_has_pillows_bytes_in_every_form(job):
    jpeg, *rest = job
    expected = by_pillow(*job)
    for simd in FORMS:
        np.testing.assert_array_equal(render(*job, simd=simd), expected)
    np.testing.assert_array_equal(render(native.kernel().tile(jpeg, 32), *rest), expected)
    np.testing.assert_array_equal(render(np.asarray(upright(jpeg)), *rest), expected)


def test_wide_outputs_at_any_scale_have_pillows_bytes_in_every_form():
    """Noise of black and white overshoots under bicubic, and fills a scan with stuffed bytes."""
    random = np.random.default_rng(0)
    noise = random.integers(2, size=(120, 400, 3), dtype=np.uint8) * 255
    jpeg = encode(Image.fromarray(noise), quality=100, subsampling=0)
    for trial in range(100):
        w, h, new_h = random.integers(1, (400, 120, 60)).tolist()
        new_w = max(round(w / 2 ** random.uniform(-1, 3.2)), 1)
        job = jpeg, [1, 1, w, h, new_w, new_h, 0, 0, trial % 2], (new_w, new_h), trial // 2 % 2
        for simd in FORMS:
            np.testing.assert_array_equal(render(*job, simd=simd), by_pillow(*job))


def test_every_chroma_is_converted_as_pillow_does_it():
    """Flat blocks keep their levels through the best quality."""
    luma = np.random.default_rng(0).integers(256, size=(256, 256))
    levels = np.stack([luma, *np.indices((256, 256))], -1).astype(np.uint8)
    image = Image.frombytes("YCbCr", (256, 256), levels.tobytes())
    jpeg = encode(image.resize((2048, 2048), Image.Resampling.NEAREST), quality=100, subsampling=0)
    job = jpeg, [0, 0, 2048, 2048, 2048, 2048, 0, 0, 0], (2048, 2048)
    for simd in FORMS:
        np.testing.assert_array_equal(render(*job, simd=simd), by_pillow(*job))


@pytest.mark.skipif(not shutil.which("cjpeg"), reason="needs libjpeg-turbo's cjpeg")
@pytest.mark.parametrize(
    "sampling", ["1x2", "4x1", "1x4", "4x2", "3x1", "2x2,2x1,1x1", "1x1,2x2,2x2"]
)
def test_rare_chroma_layouts(sampling):
    source = encode(picture(0, (101, 83)), "PPM")
    jpeg = subprocess.run(["cjpeg", "-sample", sampling], input=source, capture_output=True).stdout
    random = np.random.default_rng(0)
    for x, y in random.integers(0, (101, 83), (40, 2)).tolist():
        w, h = random.integers(1, (102 - x, 84 - y)).tolist()
        job = jpeg, [x, y, w, h, w, h, 0, 0, 0], (w, h)
        for simd in FORMS:
            np.testing.assert_array_equal(render(*job, simd=simd), by_pillow(*job))


def test_tiling_keeps_a_standard_jpeg_with_its_metadata_and_trailer():
    jpeg = oriented(picture(1, (200, 90)), 6, icc_profile=b"profile") + b"video"
    tiled = native.kernel().tile(jpeg, 32)
    assert b"\xff\xdd" in tiled and b"\xff\xd7" in tiled and tiled.endswith(b"\xff\xd9video")
    assert Image.open(io.BytesIO(tiled)).info["icc_profile"] == b"profile"
    assert upright(tiled).tobytes() == upright(jpeg).tobytes()


def test_a_tiled_file_is_not_decoded_outside_the_crop():
    tiled = native.kernel().tile(encode(picture(1, (256, 256)), subsampling=0), 32)
    start = tiled.index(b"\xff\xd0", tiled.index(b"\xff\xda")) + 2
    emptied = tiled[:start] + tiled[tiled.index(b"\xff\xd1", start) :]
    corner = [200, 200, 40, 40, 40, 40, 0, 0, 0]
    np.testing.assert_array_equal(
        render(emptied, corner, (40, 40)), by_pillow(tiled, corner, (40, 40))
    )
    assert render(emptied, [0, 0, 64, 64, 40, 40, 0, 0, 0], (40, 40)) is None


@pytest.mark.parametrize("subsampling", [0, 1, 2, "grey"])
def test_later_crops_start_from_seek_points_and_have_pillows_bytes(
    subsampling, monkeypatch, tmp_path
):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    photo = Image.open(io.BytesIO(photo_like_jpeg(0, (403, 301))))
    options = {"quality": 98, "subsampling": 0 if subsampling == "grey" else subsampling}
    jpeg = encode(photo.convert("L") if subsampling == "grey" else photo, **options)
    keep_seek_points(limit=1)  # so that they stay in memory
    native.kernel().forget()
    random, pixels = np.random.default_rng(0), np.asarray(upright(jpeg))
    for y in [0, 40, 20, 200, *random.integers(301, size=60).tolist()]:
        x = int(random.integers(403))
        w, h = random.integers(1, (404 - x, min(302 - y, 60))).tolist()
        found = render(jpeg, [x, y, w, h, w, h, 0, 0, 0], (w, h), simd=x % 3)
        np.testing.assert_array_equal(found, pixels[y : y + h, x : x + w])
    assert 0 < native.kernel().forget() < len(jpeg) / 25


def test_a_file_that_changed_in_place_gets_none_of_its_old_seek_points():
    photo = Image.open(io.BytesIO(photo_like_jpeg(0, (403, 301))))
    files = [encode(each, quality=95) for each in (photo, ImageOps.flip(photo))]
    stored, corner = bytearray(max(map(len, files))), [200, 200, 90, 90, 90, 90, 0, 0, 0]
    for file in files * 2:
        stored[:] = file.ljust(len(stored), b"\0")
        np.testing.assert_array_equal(
            render(stored, corner, (90, 90)), by_pillow(file, corner, (90, 90))
        )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_file_cut_below_the_crop_is_still_declined(options):
    jpeg = encode(picture(2, (90, 200)), **options)
    assert render(jpeg[:-40], [0, 0, 8, 8, 8, 8, 0, 0, 0], (8, 8)) is None


def test_one_files_tables_are_not_lent_to_the_next():
    jpeg, whole = encode(picture(3)), [0, 0, 61, 47, 9, 9, 0, 0, 0]
    assert render(jpeg, whole, (9, 9)) is not None
    assert render(jpeg.replace(b"\xff\xdb", b"\xff\xfe"), whole, (9, 9)) is None


def test_orientation_stated_only_in_xmp_is_applied_as_pillow_applies_it():
    note = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    plain = encode(picture(4))
    jpeg = plain[:2] + b"\xff\xe1" + (len(note) + 2).to_bytes(2, "big") + note + plain[2:]
    turned = np.asarray(upright(plain).transpose(Image.Transpose.ROTATE_270))
    np.testing.assert_array_equal(render(jpeg, [0, 0, 47, 61, 47, 61, 0, 0, 0], (47, 61)), turned)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_reduced_decoding_stays_within_its_stated_tolerance(orientation, subsampling):
    photo = Image.open(io.BytesIO(photo_like_jpeg(0, (1403, 1201))))
    jpeg = oriented(photo, orientation, quality=92, subsampling=subsampling)
    for side in (277, 590, 1111):
        job = jpeg, [13, 29, side, side + 7, 64, 64, 0, 0, 1], (64, 64), 1
        error = np.abs(render(*job, reduce=True).astype(int) - by_pillow(*job))
        assert 0 < error.mean() < 2


def load_all(path, pipeline, split="train", **options):
    loader = headrace.Loader(headrace.open_dataset(path, split, **options), pipeline, 50)
    return torch.cat([images for images, _ in loader]).numpy().astype(int)


def test_exif_rotation_can_be_turned_off(tmp_path):
    write(tmp_path / "a/1.jpg", oriented(picture(5), 6))
    write(tmp_path / "a/2.png", oriented(picture(5), 6, format="PNG"))
    pipeline = headrace.get_preprocessing_pipeline(False, 32, eightbit=True)
    files = [Image.open(file) for file in sorted(tmp_path.glob("a/*"))]
    for rotate, images in ((True, map(ImageOps.exif_transpose, files)), (False, files)):
        expected = np.stack([pipeline(image) for image in images])
        np.testing.assert_array_equal(load_all(tmp_path, pipeline, exif_rotation=rotate), expected)


@pytest.mark.parametrize("form", ["off", "portable"])
def test_batches_are_the_same_without_the_kernel_or_its_vector_code(photos, form, monkeypatch):
    pipeline = headrace.get_preprocessing_pipeline(True, 24, eightbit=True, interpolation="bicubic")
    expected = load_all(photos, pipeline)
    monkeypatch.setenv("HEADRACE_KERNEL", form)
    np.testing.assert_array_equal(load_all(photos, pipeline), expected)


@pytest.mark.parametrize("form", ["on", "off"])
def test_a_sliver_of_an_image_takes_no_gigabytes(tmp_path, form, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", form)
    sliver = Image.new("L", (65000, 1))
    sliver.paste(200, (32400, 0, 32600, 1))
    write(tmp_path / "a/1.png", encode(sliver, "PNG"))
    images = load_all(tmp_path, headrace.get_preprocessing_pipeline(False, eightbit=True))
    assert images.shape == (1, 3, 224, 224) and np.unique(images).tolist() == [200]


@needs_shared
def test_real_photos_in_every_subsampling_and_orientation(tmp_path):
    originals = sorted(SHARED.glob("data/imagenet-photos/*/*/*"))
    for i, file in enumerate(originals):
        write(tmp_path / f"a/{i:03d}.jpg", file.read_bytes())
    for i, file in enumerate(originals[:48]):
        image = Image.open(file).convert("RGB")
        write(tmp_path / f"b/{i:03d}.jpg", oriented(image, i % 8 + 1, subsampling=i % 3))
    jpegs = [file.read_bytes() for file in sorted(tmp_path.glob("*/*"))]
    assert len(jpegs) == 248

    plain = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    centres = np.stack([plain(upright(jpeg)) for jpeg in jpegs])
    sizes = np.array([upright(jpeg).size for jpeg in jpegs])
    draws = order.SampleRng(order.keys_for(np.arange(len(jpegs)), "sample", 0, 0))
    boxes = geometry.random_crops(sizes, (0.08, 1), (3 / 4, 4 / 3), draws).tolist()
    placements = [[*box, 224, 224, 0, 0, flip] for box, flip in zip(boxes, draws.uniform() < 0.5)]
    crops = np.stack([by_pillow(j, p, (224, 224)) for j, p in zip(jpegs, placements)])
    for train, expected in ((False, centres), (True, crops)):
        found = load_all(tmp_path, headrace.get_preprocessing_pipeline(train, eightbit=True))
        error = np.abs(found.transpose(0, 2, 3, 1) - expected)
        assert error.max() <= (0 if SAME_PASS_ORDER else 2) and error.mean() <= 0.3
