"""What a device is given: views, labels and a validity mask."""

import numpy as np
import pytest
import torch
from datasets_for_tests import write_folder

import headrace
from headrace.config.sections.loading import LoadingSpec
from headrace.datasets.loading.updates import make_loader, make_stream
from headrace.datasets.sources.base import Selection
from headrace.datasets.transforms.plan import Plan
from headrace.errors import CorruptImage

CENTRE = headrace.get_preprocessing_pipeline(False, 16, eightbit=True)
VIEWS = headrace.get_multicrop_pipeline(global_size=16, local_size=8, local_crops=1)
IN_PYTHON = lambda image: CENTRE(image)  # noqa: E731


def micro_batches(source, pipeline, train, **settings):
    spec = LoadingSpec(micro_batch_size=4, gradient_accumulation=3, workers=0, **settings)
    stream = make_stream(spec, source, Plan(pipeline), train)
    return make_loader(spec, stream, 0, 1, drop_last=False).micro_batches(0)


@pytest.mark.parametrize("pipeline", [VIEWS, lambda image: [CENTRE(image), torch.rand(2)]])
def test_micro_batches_of_several_views_are_the_loaders_batches(photos, pipeline):
    source = headrace.open_dataset(photos)
    found = list(micro_batches(source, pipeline, train=True))
    assert [batch.position for batch in found] == list(range(0, 48, 4))
    for batch, (views, labels) in zip(found, headrace.Loader(source, pipeline, 4, True, workers=0)):
        torch.testing.assert_close([batch.images, batch.labels], [views, labels], atol=0, rtol=0)


@pytest.mark.parametrize("pipeline", [CENTRE, IN_PYTHON])
def test_a_row_of_classes_follows_its_image_and_a_corrupt_one_is_masked(tmp_path, pipeline):
    write_folder(tmp_path, train=30)
    (tmp_path / "train/ant/train0003.jpg").write_bytes(b"")
    source = Selection(headrace.open_dataset(tmp_path), np.arange(30))
    source.labels = np.eye(30, dtype=np.uint8)
    _, _, labels, valid = zip(*micro_batches(source, pipeline, train=False))
    labels, valid = torch.cat(labels), torch.cat(valid)
    assert valid.tolist() == [index != 3 for index in range(30)]
    assert torch.equal(labels[valid], torch.eye(30)[valid]) and labels.dtype == torch.float32
    for _, images, labels, valid in micro_batches(source, pipeline, train=True):
        assert valid.all()
        for image, index in zip(images, labels.argmax(1).tolist()):
            stored = headrace.open_dataset(tmp_path)[index][0]
            assert torch.equal(image, CENTRE(stored))


@pytest.mark.parametrize("pipeline", [CENTRE, IN_PYTHON])
def test_passing_max_damaged_raises_before_its_micro_batch(tmp_path, pipeline):
    write_folder(tmp_path, train=30)
    source = headrace.open_dataset(tmp_path)
    with open(source.name(14), "wb"):
        pass
    seen = []
    with pytest.raises(CorruptImage):
        seen.extend(micro_batches(source, pipeline, train=False, max_damaged=0))
    assert [batch.position for batch in seen] == [0, 4, 8]


def test_a_recipe_balances_and_repeats_its_training_images_only(tmp_path):
    write_folder(tmp_path, train=40, validation=9)
    for file in sorted(tmp_path.glob("train/ant/*"))[1:]:
        file.unlink()
    settings = {"data_path": tmp_path, "image_size": 16, "micro_batch_size": 21, "workers": 0}
    ((_, labels),) = headrace.get_data(headrace.load_config(**settings, class_balance="sampler"))
    assert labels.bincount().tolist() == [7, 7, 7]
    config = headrace.load_config(**settings, aug_repeats=3)
    ((images, labels),) = headrace.get_data(config)
    assert torch.equal(labels, labels[::3].repeat_interleave(3))
    assert len(images.unique(dim=0)) == 21
    ((_, labels),) = headrace.get_data(config, train=False, return_remaining=True)
    assert labels.tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2]


def test_pinned_batches_are_decoded_in_place_and_never_over_one_that_is_held(photos, monkeypatch):
    """Pinning needs a GPU, so ordinary tensors stand in for the pinned ones."""
    empty, blocks = torch.empty, []

    def pretend(*shape, pin_memory, **options):
        blocks.append(empty(*shape, **options))
        return blocks[-1]

    spec = LoadingSpec(micro_batch_size=4, workers=0)
    plan = Plan(headrace.get_preprocessing_pipeline(False, 224, eightbit=True))
    source = headrace.open_dataset(photos)
    expected = [batch.images for batch in micro_batches(source, plan.transform, train=False)]
    loader = make_loader(spec, make_stream(spec, source, plan, False), 0, 1, drop_last=False)
    loader.pin_memory()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", pretend)
        held = [batch.images for batch in loader.micro_batches(0)]
        assert [each.data_ptr() for each in held] == [each.data_ptr() for each in blocks]
        assert torch.equal(torch.cat(held), torch.cat(expected))
        del held
        assert sum(1 for _ in loader.micro_batches(0)) == 12 == len(blocks)
