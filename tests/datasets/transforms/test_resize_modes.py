"""Rectangular sizes, the three resize modes, and turning images."""

import io

import numpy as np
import pytest
import torch
from datasets_for_tests import picture
from PIL import Image, ImageOps
from torchvision.transforms import functional

import headrace
from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.datasets.order import keys_for
from headrace.datasets.transforms.presets import describe_validation, make_plan
from headrace.errors import SettingsError

SHAPES = [(200, 40), (40, 200), (64, 64), (13, 7), (301, 97)]


def render(images, augment=False, **settings):
    """Through the plan, as a loader does it."""
    plan = make_plan(PreprocessingSpec(**settings), augment)
    (view,) = plan.views
    out = np.empty((len(images), view.height, view.width, 3), np.uint8)
    stored = [each if isinstance(each, bytes) else np.asarray(each) for each in images]
    assert not plan.render(stored, [], keys_for(np.arange(len(images)), 0), PixelSpec(), [out])
    return out


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *[(text, (128, 384)) for text in ("128x384", "128 X 384", "128×384", "[128, 384]")],
        ([128, 384], (128, 384)),
        (("128", "384"), (128, 384)),
        *[(square, 96) for square in (96, "96", 96.0, "96x96", [96, 96])],
    ],
)
def test_image_size_is_a_side_or_height_by_width(given, size):
    config = headrace.load_config(image_size=given)
    assert config.image_size == size
    assert headrace.load_config(image_size=config.as_dict()["image_size"]).image_size == size


@pytest.mark.parametrize("given", ["3x224x224", "x224", "big", "12.5", "4x64", "9000", "inf", []])
def test_a_wrong_image_size_is_named(given):
    with pytest.raises(SettingsError, match="image_size must be"):
        headrace.load_config(image_size=given)


def padded(image):
    inside = ImageOps.contain(image, (48, 24), Image.Resampling.BILINEAR)
    return functional.center_crop(inside, [24, 48])


def cropped(image):
    scale = max(64 / image.width, 32 / image.height)
    size = [int(side * scale + 1e-9) for side in (image.height, image.width)]
    return functional.center_crop(functional.resize(image, size), [24, 48])


@pytest.mark.parametrize("form", ["simd", "off"])
@pytest.mark.parametrize(
    ("mode", "oracle"),
    [
        ("squash", lambda image: functional.resize(image, [24, 48])),
        ("pad", padded),
        ("crop", cropped),
        ("auto", cropped),
    ],
)
def test_each_mode_gives_torchvisions_pixels(mode, oracle, form, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", form)
    files = [io.BytesIO() for _ in SHAPES]
    for file, shape in zip(files, SHAPES):
        picture(0, shape).save(file, "JPEG")
    settings = {"image_size": (24, 48), "resize_mode": mode, "crop_ratio": 0.75}
    pipeline = make_plan(PreprocessingSpec(**settings), False).transform
    for file, found in zip(files, render([file.getvalue() for file in files], **settings)):
        image = Image.open(file)
        # Pillow's order of the two passes depends on its version, and each pass rounds.
        np.testing.assert_allclose(found, np.asarray(oracle(image), int), atol=1)
        np.testing.assert_allclose(found, pipeline(image).permute(1, 2, 0).int(), atol=1)


@pytest.mark.parametrize("train_crop", ["resized", "shifted"])
@pytest.mark.parametrize("mode", ["squash", "pad"])
def test_training_on_whole_images_keeps_a_mark_in_each_corner(mode, train_crop):
    image = np.zeros((120, 600, 3), np.uint8)
    image[2:14, 10:22] = image[-14:-2, 10:22] = image[2:14, -22:-10] = image[-14:-2, -22:-10] = 255
    found = render([image] * 200, True, image_size=96, resize_mode=mode, train_crop=train_crop)
    assert (found.reshape(200, 2, 48, 2, 48, 3).max(axis=(2, 4, 5)) > 128).all()
    assert len({each.tobytes() for each in found}) > 50


def test_a_policy_leaves_whole_images_where_they_are():
    image = np.full((32, 32, 3), 100, np.uint8)
    settings = {"train_crop": "center", "horizontal_flip": False, "auto_augment": "trivial"}
    found = render([image] * 200, True, image_size=32, resize_mode="squash", **settings)
    assert (found == found[:, :1, :1]).all()  # moving the image would bring in black
    assert len({each.tobytes() for each in found}) > 10


@pytest.mark.parametrize("shape", [(600, 600), (1, 50), (50, 1)])
def test_rectangular_random_crops_are_hardly_distorted(shape):
    y, x = np.mgrid[: shape[1], : shape[0]]
    ramps = np.dstack([x * 255 // 600, y * 255 // 600, x * 0]).astype(np.uint8)
    found = render([ramps] * 100, True, image_size=(20, 60)).astype(int)
    if shape == (600, 600):
        aspects = np.ptp(found[..., 0], axis=(1, 2)) / np.ptp(found[..., 1], axis=(1, 2))
        assert 3 * 0.7 < aspects.min() < 2.6 and 3.6 < aspects.max() < 3 * 1.45


@pytest.mark.parametrize(
    ("settings", "turns"),
    [
        ({"vertical_flip": True}, [np.copy, np.flipud]),
        ({"quarter_turns": True}, [lambda pixels, k=k: np.rot90(pixels, k) for k in range(4)]),
    ],
)
def test_flips_and_turns_are_equally_likely(settings, turns):
    image = np.asarray(picture(1, (19, 19)))
    plain = {"image_size": 19, "crop_ratio": 1, "train_crop": "center", "horizontal_flip": False}
    found = render([image] * 600, True, **plain, **settings)
    shares = [(found == turn(image)).all(axis=(1, 2, 3)).mean() for turn in turns]
    assert sum(shares) == pytest.approx(1) and min(shares) > 0.8 / len(turns)
    assert (render([image] * 9, False, **plain, **settings) == image).all()


def test_quarter_turns_need_a_square():
    with pytest.raises(SettingsError, match="square image_size, not 16x32"):
        make_plan(PreprocessingSpec(image_size=(16, 32), quarter_turns=True), True)


@pytest.mark.parametrize(("size", "mode"), [(28, "crop"), (28, "squash"), ((16, 40), "squash")])
def test_the_description_is_enough_to_rebuild_validation_with_torchvision(size, mode):
    spec = PreprocessingSpec(
        image_size=size, resize_mode=mode, eight_bit_io=False, normalization_location="host"
    )
    told, image = describe_validation(spec), picture(2, (90, 60))
    rebuilt = functional.center_crop(functional.resize(image, told["resize"]), told["crop"])
    rebuilt = functional.normalize(functional.to_tensor(rebuilt), told["mean"], told["std"])
    torch.testing.assert_close(make_plan(spec, False).transform(image), rebuilt)


@pytest.mark.parametrize(
    ("given", "step"),
    [
        ("0.4", "ColorJitter(0.4, 0.4, 0.4, 0.0, 1.0)"),
        ("0.1,0.2,0.3,0.05", "ColorJitter(0.1, 0.2, 0.3, 0.05, 1.0)"),
    ],
)
def test_color_jitter_is_read_as_timm_reads_it(given, step):
    spec = headrace.load_config(color_jitter=given).spec(PreprocessingSpec)
    assert step in str(make_plan(spec, True)) and "ColorJitter" not in str(make_plan(spec, False))
