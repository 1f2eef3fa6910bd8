"""PNG and WebP in the kernel, against Pillow."""

import struct
import zlib

import numpy as np
import pytest
from datasets_for_tests import encode, picture, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from test_kernel import by_pillow, crops_of, load_all, oriented, render

import headrace
from headrace.datasets.decode import native

WHOLE = [0, 0, 61, 47, 61, 47, 0, 0, 0], (61, 47)


def is_taken(file):
    return render(file, [0, 0, 1, 1, 1, 1, 0, 0, 0], (1, 1)) is not None


pytestmark = pytest.mark.skipif(
    not native.kernel() or native.kernel().formats() != "JPEG, PNG, WebP",
    reason="the kernel was built without libdeflate or libwebp",
)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_of_noise(seed, size, colour_type, extra=b""):
    """Any bytes are valid once filtered, so this has every filter. Pillow's writer has not."""
    random, channels = np.random.default_rng(seed), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type]
    rows = random.integers(256, size=(size[1], 1 + channels * size[0]), dtype=np.uint8)
    rows[:, 0] %= 5
    stream, header = zlib.compress(rows), struct.pack(">IIBB3x", *size, 8, colour_type)
    palette = chunk(b"PLTE", random.bytes(768)) + chunk(b"tRNS", random.bytes(99))
    parts = [chunk(b"IHDR", header), palette * (colour_type == 3), extra]
    parts += [chunk(b"IDAT", stream[at : at + 500]) for at in range(0, len(stream), 500)]
    return b"".join([b"\x89PNG\r\n\x1a\n", *parts, chunk(b"IEND", b"")])


@st.composite
def jobs(draw):
    seed, size = draw(st.integers(0, 99)), (draw(st.integers(1, 90)), draw(st.integers(1, 90)))
    if draw(st.booleans()):
        file = png_of_noise(seed, size, draw(st.sampled_from([0, 2, 3, 4, 6])))
    else:
        image = picture(seed, size)
        if draw(st.booleans()):
            image.putalpha(picture(seed + 1, size).convert("L"))
        quality = draw(st.sampled_from([5, 75, 100]))
        file = encode(image, "WEBP", lossless=draw(st.booleans()), quality=quality, method=0)
    return (file, *draw(crops_of(*size)))


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@settings(max_examples=300)
@given(jobs())
def test_any_crop_has_pillows_bytes(job):
    np.testing.assert_array_equal(render(*job), by_pillow(*job))


def test_low_crops_of_a_webp_whose_alpha_is_filtered(tmp_path, monkeypatch):
    filters = set()
    for seed in range(8):
        image, random = picture(seed, (160, 160)), np.random.default_rng(seed)
        alpha = Image.fromarray(random.integers(256, size=(4, 4), dtype=np.uint8))
        image.putalpha(alpha.resize(image.size, Image.Resampling.BICUBIC).point(lambda v: v & ~7))
        file = write(tmp_path / f"a/{seed}.webp", encode(image, "WEBP")).read_bytes()
        filters.add(file[file.index(b"ALPH") + 8] >> 2 & 3)
    assert 1 in filters  # horizontal
    steps = [headrace.transforms.CenterCrop(40), headrace.transforms.ToByte()]
    found = load_all(tmp_path, headrace.transforms.Compose(steps))
    monkeypatch.setenv("HEADRACE_KERNEL", "off")
    np.testing.assert_array_equal(found, load_all(tmp_path, headrace.transforms.Compose(steps)))


@pytest.mark.parametrize("background", ["white", "black", "#0a80f3", "none"])
def test_every_level_and_opacity_is_flattened_as_pillow_does_it(tmp_path, background, monkeypatch):
    level, alpha = np.mgrid[:256, :256].astype(np.uint8)
    image = Image.fromarray(np.dstack([level, level, level, alpha]))
    files = [encode(image, "PNG"), encode(image.convert("LA"), "PNG"), encode(image, "WEBP")]
    files += [encode(image, "WEBP", lossless=True), png_of_noise(0, (256, 256), 3)]
    for number, file in enumerate(files):
        write(tmp_path / f"a/{number}.png", file)
    assert all(map(is_taken, files))
    pipeline = headrace.transforms.Compose(
        [headrace.transforms.CenterCrop(256), headrace.transforms.ToByte()]
    )
    found = load_all(tmp_path, pipeline, background=background)
    monkeypatch.setenv("HEADRACE_KERNEL", "off")
    np.testing.assert_array_equal(found, load_all(tmp_path, pipeline, background=background))


def test_a_png_with_an_editors_usual_chunks_is_taken():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "an editor")
    file = encode(picture(0), "PNG", pnginfo=notes, dpi=(72, 72), icc_profile=b"profile")
    np.testing.assert_array_equal(render(file, *WHOLE), picture(0))


def changed(file, at):
    return file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :]


PNG, WEBP = encode(picture(0), "PNG"), encode(picture(0), "WEBP")
ANIMATED = {"save_all": True, "append_images": [picture(1)]}
DECLINED = {
    "cut png": PNG[:-40],
    "wrong pixels": changed(PNG, len(PNG) - 40),
    "wrong header checksum": changed(PNG, 30),
    "huge profile": png_of_noise(
        0, (9, 9), 2, chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(2 << 20)))
    ),
    "late orientation": PNG[:-12] + chunk(b"eXIf", b"MM\0*") + PNG[-12:],
    "colour key": encode(picture(0), "PNG", transparency=(1, 2, 3)),
    "16 bits": encode(Image.new("I;16", (9, 9)), "PNG"),
    "animated png": encode(picture(0), "PNG", **ANIMATED),
    "cut webp": WEBP[:-40],
    "turned webp": oriented(picture(0), 6, format="WEBP"),
    "animated webp": encode(picture(0), "WEBP", **ANIMATED),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_pillow_must_judge_is_declined_whatever_the_crop(name):
    assert is_taken(PNG) and is_taken(WEBP) and not is_taken(DECLINED[name])
