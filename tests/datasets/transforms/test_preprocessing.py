"""Each step against torchvision's, and the stripping of steps already applied."""

import numpy as np
import pytest
import torch
from datasets_for_tests import picture
from scipy import stats
from torchvision import transforms
from torchvision.transforms import functional

import headrace
from headrace.datasets.order import SampleRng, keys_for
from headrace.datasets.transforms import colour, geometry, policies, policy_operations, steps
from headrace.datasets.transforms.pipeline import Pipeline

NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
STANDARD = transforms.Compose(
    [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), NORMALIZE]
)


def draws(count, seed=0):
    return SampleRng(keys_for(np.arange(count), seed))


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (100, 700), (256, 257), (31, 17)])
def test_validation_equals_torchvision_for_images_and_tensors(size):
    image, pipeline = picture(0, size), headrace.get_preprocessing_pipeline(False)
    tensor = functional.pil_to_tensor(image)
    for given in (image, tensor, tensor.float(), (image, None), (tensor, [0, 0, 1, 1])):
        torch.testing.assert_close(pipeline(given), STANDARD(image), atol=1e-6, rtol=0)


@pytest.mark.parametrize("anything", [None, (0.1, 0.1, 0.2, 0.3), "nonsense"])
def test_fine_tuning_ignores_boxes_and_crops_as_validation_does(anything):
    pipeline = headrace.get_preprocessing_pipeline(True, use_bbox_info=True, fine_tuning=True)
    image = picture(1, (300, 400))
    assert isinstance(pipeline.transforms[0], headrace.IgnoreBboxIfPresent)
    assert torch.equal(pipeline((image, anything)), pipeline(image))
    torch.testing.assert_close(pipeline(image), STANDARD(image), atol=1e-6, rtol=0)


@pytest.mark.parametrize("fine_tuning", [False, True])
@pytest.mark.parametrize(
    ("applied", "removed"),
    [
        (["Resize(256)"], ["Resize(256)"]),
        (["Resize(256)", "CenterCrop(224)"], ["Resize(256)", "CenterCrop(224)"]),
        (["Resize(256)", "CenterCrop(240)"], ["Resize(256)"]),
        (["Resize(256)", "CenterCrop(200)"], []),
        ([], []),
        (["CenterCrop(224)"], []),
        (["Resize(200)", "CenterCrop(224)"], []),
        (["Resize(256, bicubic)"], []),
        (["Sharpen()"], []),
    ],
)
def test_match_preprocess_removes_an_equal_start(applied, removed, fine_tuning):
    pipeline = headrace.get_preprocessing_pipeline(fine_tuning, fine_tuning=fine_tuning)
    before = [repr(step) for step in pipeline.transforms]
    matched = headrace.match_preprocess(pipeline, applied)
    assert [repr(step) for step in matched.transforms] == [s for s in before if s not in removed]
    assert [repr(step) for step in pipeline.transforms] == before
    assert headrace.match_preprocess(matched, applied) == matched


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eightbit": True, "half_precision": True}, lambda levels: levels),
        ({"normalize": False}, lambda levels: levels.float()),
        ({"normalize": False, "half_precision": True}, lambda levels: levels.half()),
        ({"half_precision": True}, lambda levels: NORMALIZE(levels / 255).half()),
        ({}, lambda levels: NORMALIZE(levels / 255)),
    ],
)
def test_output_types_directly_and_through_the_loader(photos, options, expected):
    source = headrace.open_dataset(photos)
    crop = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28)])
    wanted = expected(functional.pil_to_tensor(crop(source[0][0])))
    pipeline = headrace.get_preprocessing_pipeline(False, 28, **options)
    loaded = next(iter(headrace.Loader(source, pipeline, 4)))[0][0]
    for found in (pipeline(source[0][0]), loaded):
        torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_a_centre_crop_pads_a_small_image_as_torchvision_does():
    for size in [(9, 30), (10, 11), (25, 23)]:
        image = picture(2, size)
        assert steps.CenterCrop(20)(image).tobytes() == transforms.CenterCrop(20)(image).tobytes()


@pytest.mark.parametrize("size", [(500, 375), (120, 600), (2000, 3)])
def test_random_crops_follow_torchvisions_distribution(size):
    count, scale, ratio = 2500, (0.08, 1.0), (3 / 4, 4 / 3)
    ours = geometry.random_crops(np.tile(size, (count, 1)), scale, ratio, draws(count))
    torch.manual_seed(0)
    blank = torch.empty(3, size[1], size[0])
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(blank, scale, ratio) for _ in range(count)]
    )
    theirs = theirs[:, [1, 0, 3, 2]]
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    for measure in (*(lambda c, i=i: c[:, i] for i in range(4)), lambda c: c[:, 2] / c[:, 3]):
        assert stats.ks_2samp(measure(ours), measure(theirs)).pvalue > 0.001


def place(step, count, size, boxes=()):
    placements = geometry.whole_images(np.tile(size, (count, 1)))
    step.place(placements, draws(count), [np.array(boxes, np.float32).reshape(-1, 4)] * count)
    return placements


def test_box_aware_crops_cover_a_tenth_of_a_box_that_is_not_square():
    boxes = [(0.80, 0.05, 0.85, 0.45), (0.05, 0.85, 0.35, 0.90)]
    masks = np.zeros((2, 300, 400), bool)
    masks[0, 15:135, 320:340] = masks[1, 255:270, 20:140] = True

    def covered(use_boxes):
        crops = place(steps.RandomResizedCrop(8, use_boxes=use_boxes), 600, (400, 300), boxes)
        shares = [masks[:, y : y + h, x : x + w].sum((1, 2)) for x, y, w, h in crops[:, :4]]
        return np.array(shares) >= 0.1 * masks.sum((1, 2))

    blind, aware = covered(False), covered(True)
    assert blind.any(axis=1).mean() < 0.8 and aware.any(axis=1).mean() > 0.995
    assert (aware[:, 0] & ~aware[:, 1]).any() and (aware[:, 1] & ~aware[:, 0]).any()


def test_box_aware_crops_give_up_after_ten_tries():
    box, size, scale = [(0, 0, 0.2, 0.2)], (400, 400), (0.1, 0.1)

    def hits(use_boxes):
        crops = place(steps.RandomResizedCrop(8, scale, use_boxes=use_boxes), 8000, size, box)
        return ((80 - crops[:, :2]).clip(0).prod(axis=1) >= 640).mean()

    assert hits(True) == pytest.approx(1 - (1 - hits(False)) ** 10, abs=0.03)


def test_shifted_crops_and_flips_are_even():
    corners = place(steps.RandomCrop(32, 4), 4000, (32, 32))[:, geometry.CORNER]
    assert set(corners.ravel()) == set(range(-4, 5))
    assert stats.chisquare(np.bincount(corners.ravel() + 4)).pvalue > 0.001
    flips = place(steps.RandomHorizontalFlip(), 4000, (9, 9))[:, geometry.FLIP]
    assert flips.mean() == pytest.approx(0.5, abs=0.03)


def test_a_pipeline_called_directly_follows_torchs_seed():
    pipeline, image = headrace.get_preprocessing_pipeline(True, 16), picture(3)
    torch.manual_seed(1)
    first, second = pipeline(image), pipeline(image)
    torch.manual_seed(1)
    assert torch.equal(pipeline(image), first) and not torch.equal(first, second)


COLOUR_CHANGES = [
    *[(colour.BRIGHTNESS, a, functional.adjust_brightness) for a in (0.6, 1.37)],
    *[(colour.CONTRAST, a, functional.adjust_contrast) for a in (0.6, 1.37)],
    *[(colour.SATURATION, a, functional.adjust_saturation) for a in (0.81, 1.2)],
    *[(colour.HUE, a, functional.adjust_hue) for a in (-0.5, -0.1, 0.03, 0.4)],
    (colour.GREYSCALE, 0, lambda image, _: functional.rgb_to_grayscale(image, 3)),
    (colour.BLUR, 0.1, lambda image, sigma: functional.gaussian_blur(image, 3, sigma)),
    (colour.BLUR, 1.9, lambda image, sigma: functional.gaussian_blur(image, 13, sigma)),
    (colour.SOLARIZE, 128, functional.solarize),
]


@pytest.mark.parametrize(("code", "amount", "oracle"), COLOUR_CHANGES)
def test_each_colour_change_is_within_a_level_of_torchvisions(code, amount, oracle, monkeypatch):
    pixels = np.array(picture(4))
    pixels[:3] = np.random.default_rng(0).choice([0, 128, 255], pixels[:3].shape)
    expected = oracle(torch.tensor(pixels).permute(2, 0, 1), amount).permute(1, 2, 0).numpy()
    results = {}
    for form in ("simd", "portable", "off"):
        monkeypatch.setenv("HEADRACE_KERNEL", form)
        results[form] = pixels[None].copy()
        colour.adjust(results[form], np.array([[[code, amount]]]))
        error = np.abs(results[form][0].astype(int) - expected)
        assert error.max() <= 1 and error.mean() < 0.05
    np.testing.assert_array_equal(results["simd"], results["portable"])


def test_multicrop_draws_dinos_augmentations_at_their_rates():
    views = headrace.get_multicrop_pipeline().views
    for view, blur, solarize in ((views[0], 1, 0), (views[1], 0.1, 0.2), (views[9], 0.5, 0)):
        numbers = draws(5000)
        colours = [s for s in view.transforms if isinstance(s, colour.Colour)]
        codes, amounts = np.concatenate([s.operations(numbers) for s in colours], axis=1).T
        expected = {
            colour.BRIGHTNESS: (0.8, 0.6, 1.4),
            colour.CONTRAST: (0.8, 0.6, 1.4),
            colour.SATURATION: (0.8, 0.8, 1.2),
            colour.HUE: (0.8, -0.1, 0.1),
            colour.GREYSCALE: (0.2, 0, 0),
            colour.BLUR: (blur, 0.1, 2),
            colour.SOLARIZE: (solarize, 128, 128),
        }
        for code, (rate, low, high) in expected.items():
            chosen = amounts[codes == code]
            assert len(chosen) / 5000 == pytest.approx(rate, abs=0.02)
            assert not rate or [chosen.min(), chosen.max()] == pytest.approx([low, high], abs=0.03)
        assert len({tuple(order) for order in codes[:4].T if order.all()}) == 24
    assert [view.transforms[0].scale for view in views] == [(0.4, 1)] * 2 + [(0.05, 0.4)] * 8


@pytest.mark.parametrize("eightbit", [True, False])
def test_a_multicrop_batch_is_a_dense_tensor_per_view(photos, eightbit):
    pipeline = headrace.get_multicrop_pipeline(eightbit=eightbit, grayscale_probability=1)
    views, labels = next(iter(headrace.Loader(headrace.open_dataset(photos), pipeline, 5)))
    assert [view.shape for view in views] == [(5, 3, 224, 224)] * 2 + [(5, 3, 96, 96)] * 8
    assert {view.dtype for view in views} == {torch.uint8 if eightbit else torch.float32}
    assert all(view.is_contiguous(memory_format=torch.channels_last) for view in views)
    assert len(labels) == 5 and not torch.equal(views[2], views[3])
    assert not eightbit or all(torch.equal(view[:, 0], view[:, 2]) for view in views)


def test_views_from_one_decode_equal_pillows_separate_crops(photos, monkeypatch):
    plain = {"jitter_probability": 0, "grayscale_probability": 0, "blur_probabilities": (0, 0, 0)}
    pipeline = headrace.get_multicrop_pipeline(global_size=30, local_size=9, **plain)
    source = headrace.open_dataset(photos)
    fused = next(iter(headrace.Loader(source, pipeline, 48)))[0]
    monkeypatch.setenv("HEADRACE_KERNEL", "off")
    assert all(map(torch.equal, fused, next(iter(headrace.Loader(source, pipeline, 48)))[0]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (policies.AutoAugment("imagenet"), transforms.AutoAugment()),
        (
            policies.AutoAugment("cifar10"),
            transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10),
        ),
        (policies.RandAugment(7), transforms.RandAugment(magnitude=7)),
        (policies.TrivialAugment(), transforms.TrivialAugmentWide()),
    ],
)
def test_policies_choose_operations_as_torchvisions_do(ours, theirs, monkeypatch):
    calls = []

    def note(image, name, magnitude, *rest, **options):
        calls.append((name, round(magnitude, 4)))
        return image

    monkeypatch.setattr(transforms.autoaugment, "_apply_op", note)
    chosen = [each.ravel().astype(int) for each in ours.choose(draws(1500).uniform(5))]
    amounts = policies.magnitudes(ours.levels, ours.is_wide, 20, 30)[tuple(chosen)]
    found = [(policies.NAMES[n], round(each, 4)) for n, each in zip(chosen[0], amounts.tolist())]
    found = [each for each in found if each[0] != "Identity" or ours.levels == 31]
    image = picture(0, (30, 20))
    torch.manual_seed(0)
    for _ in range(1500):
        theirs(image)
    assert len(found) == pytest.approx(len(calls), rel=0.06)
    assert {name for name, _ in found} == {name for name, _ in calls}
    for name in {name for name, _ in calls}:
        a, b = ([m for n, m in each if n == name] for each in (found, calls))
        assert abs(len(a) - len(b)) < 4 * (len(a) + len(b)) ** 0.5
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("kernel", ["on", "portable", "off"])
@pytest.mark.parametrize(("size", "is_wide"), [((32, 32), True), ((45, 28), False), ((2, 9), True)])
def test_every_policy_operation_gives_torchvisions_bytes(size, is_wide, kernel, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", kernel)
    for (number, level, _), amount in np.ndenumerate(policies.magnitudes(31, is_wide, *size[::-1])):
        name, image = (
            policies.NAMES[number],
            picture(level, size).point(lambda v, n=level: v * n // 30),
        )
        found = np.array(image)[None]
        policy_operations.run(
            found, np.array([[policy_operations.as_row(name, amount, *size[::-1])]])
        )
        expected = transforms.autoaugment._apply_op(
            image, name, float(amount), transforms.InterpolationMode.NEAREST, None
        )
        assert np.array_equal(found[0], expected), (name, amount)


def test_random_erasing_paints_one_rectangle_as_often_as_asked(monkeypatch):
    found = []
    for kernel in ("on", "off"):
        monkeypatch.setenv("HEADRACE_KERNEL", kernel)
        found.append(np.zeros((400, 30, 40, 3), np.uint8))
        policies.RandomErasing(0.25, (1, 0.2, 0)).apply(found[-1], draws(400))
    painted = (found[0] == (255, 51, 0)).all(axis=3)
    shares = painted.mean(axis=(1, 2))
    assert np.array_equal(*found) and 75 < (shares > 0).sum() < 125 and 0.25 < shares.max() < 0.36
    assert np.array_equal(painted, painted.any(2)[:, :, None] & painted.any(1)[:, None])


def test_policies_change_pixels_repeatably_in_threads(photos):
    source = headrace.open_dataset(photos)

    def load(*extra, workers):
        pipeline = Pipeline([steps.CenterCrop(32), *extra, steps.ToByte()])
        return next(iter(headrace.Loader(source, pipeline, 48, workers=workers)))[0]

    augmented = load(policies.RandAugment(), workers=3)
    assert torch.equal(augmented, load(policies.RandAugment(), workers=0))
    assert (augmented != load(workers=0)).flatten(1).any(dim=1).sum() > 40


@pytest.mark.parametrize(
    ("step", "message"),
    [(transforms.ToTensor(), "floats in 0..1"), (transforms.FiveCrop(16), "gives 5 images")],
)
def test_a_step_of_ones_own_cannot_spoil_the_next_in_silence(step, message):
    pipeline = headrace.get_preprocessing_pipeline(False, 32)
    pipeline.transforms.insert(2, step)
    with pytest.raises(headrace.HeadraceError, match=message):
        pipeline(picture(0))


def test_steps_of_ones_own_hand_each_other_all_that_they_make():
    own = [transforms.FiveCrop(16), lambda crops: np.stack(crops)]
    pipeline = headrace.get_preprocessing_pipeline(False, 32)
    pipeline.transforms[2:] = own
    theirs = transforms.Compose([transforms.Resize(36), transforms.CenterCrop(32), *own])
    np.testing.assert_array_equal(pipeline((picture(0), "boxes")), theirs(picture(0)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jitter", (0.4, 0.4, 0.2)),
        ("blur_probabilities", (1, 0.1)),
        ("global_scale", 0.4),
        ("jitter_probability", 8),
        ("solarize_probability", "0.2"),
        ("local_crops", 2.5),
    ],
)
def test_a_wrong_multicrop_argument_is_named(name, value):
    with pytest.raises(headrace.HeadraceError, match=name):
        headrace.get_multicrop_pipeline(**{name: value})


def test_a_numpy_size_is_a_size():
    assert headrace.get_preprocessing_pipeline(False, np.int64(32))(picture(0)).shape == (3, 32, 32)
