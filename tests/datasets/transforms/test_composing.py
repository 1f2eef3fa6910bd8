"""Pipelines that users compose from headrace.transforms."""

import numpy as np
import pytest
import torch
from datasets_for_tests import picture
from PIL import Image

import headrace
from headrace import transforms as T
from headrace.datasets.transforms.plan import Plan
from headrace.errors import SettingsError

IMAGE = picture(0, (40, 30))
PIXELS = np.asarray(IMAGE)


def test_on_array_gets_an_array_and_a_plain_callable_a_pil_image():
    seen = []

    def note(image):
        seen.append(image)
        return image

    found = T.Compose([note, T.OnArray(lambda a: note(a)[::-1]), note, T.ToByte()])(IMAGE)
    assert [isinstance(each, Image.Image) for each in seen] == [True, False, True]
    assert seen[1].shape == (30, 40, 3) and seen[1].flags.writeable
    assert (found.permute(1, 2, 0).numpy() == PIXELS[::-1]).all()


def test_floats_from_on_array_become_a_tensor_and_are_never_rounded_to_black():
    scale = T.OnArray(lambda pixels: pixels / 255)
    found = T.Compose([scale, T.Normalize(0.5, 0.5)])(IMAGE)
    torch.testing.assert_close(found, torch.tensor(PIXELS).permute(2, 0, 1) / 127.5 - 1)
    with pytest.raises(SettingsError, match="floats in 0"):
        T.Compose([scale, T.ToTensor()])(IMAGE)


def test_albumentations_is_seeded_for_each_sample():
    albumentations = pytest.importorskip("albumentations")
    step = T.OnArray(albumentations.Compose([albumentations.RandomCrop(8, 8)]))
    crops = []
    for seed in [*range(9), 0]:
        torch.manual_seed(seed)
        crops.append(step(IMAGE).tobytes())
    assert crops[0] == crops[-1] and len(set(crops)) > 6


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([T.Resize((8, 8)), T.OnArray(np.flipud), T.ToByte()], "no step OnArray(flipud)"),
        ([T.ColorJitter(0.1), T.CenterCrop(8), T.ToByte()], "run CenterCrop(8) after ColorJ"),
        ([T.CenterCrop(8), T.Resize(8), T.ToByte()], "run Resize(8) after CenterCrop(8)"),
        ([T.Resize(8), T.ToByte()], "the same size"),
        ([T.CenterCrop(8)], "conversion"),
    ],
)
def test_a_plan_names_what_keeps_it_off_the_native_path(steps, reason):
    plan = Plan(T.Compose(steps))
    assert reason in plan.obstacle and not plan.views


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Compose([T.ToTensor]), r"Write ToTensor\(\)"),
        (lambda: T.Compose(T.ToTensor()), "list of steps"),
        (lambda: T.Resize(0), "Resize's size"),
        (lambda: T.ColorJitter(hue=0.6), "hue"),
        (lambda: T.RandomGrayscale(50), "probability"),
        (lambda: T.Normalize((0, 0), 1), "mean"),
        (lambda: T.AutoAugment("v0"), "policy"),
        (lambda: T.OnArray(lambda pixels: {"image": pixels})(IMAGE), "not dict"),
        (lambda: T.RandomQuarterTurn()(IMAGE), "square images, not 30x40"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(SettingsError, match=message):
        make()


def test_a_loader_gives_rectangles(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        IMAGE.save(tmp_path / name / "0.jpg")
    pipeline = T.Compose([T.Letterbox((16, 48)), T.ToTensor()])
    ((images, _),) = headrace.Loader(headrace.open_dataset(tmp_path), pipeline, 2, workers=0)
    expected = pipeline(Image.open(tmp_path / "a" / "0.jpg"))
    torch.testing.assert_close(images[0], expected, atol=1.1 / 255, rtol=0)
