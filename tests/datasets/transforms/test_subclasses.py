"""What a subclass of a step or a pipeline overrides is what a loader runs."""

import numpy as np
import pytest
import torch
from datasets_for_tests import picture
from PIL import ImageOps

import headrace
from headrace import transforms as T


class Inverting:
    def __call__(self, sample):
        return ImageOps.invert(super().__call__(sample))


class InvertingResize(Inverting, T.Resize):
    pass


class InvertingJitter(Inverting, T.ColorJitter):
    pass


class InvertingInPlace(T.ColorJitter):
    def apply(self, images, rng):
        images[:] = 255 - images


class InvertingByte(T.ToByte):
    def __call__(self, sample):
        return 255 - super().__call__(sample) + (len(set(sample.tobytes())) == 256)


class InvertingPipeline(T.Pipeline):
    def __call__(self, sample):
        return 255 - super().__call__(sample)


class InvertingViews(T.MultiCropPipeline):
    def __call__(self, sample):
        return 255 - super().__call__(sample)[0]


RESIZE, BYTES = T.Resize((16, 16)), T.ToByte()
PIPELINES = {
    "geometry": T.Compose([InvertingResize((16, 16)), BYTES]),
    "colour": T.Compose([RESIZE, InvertingJitter(), BYTES]),
    "apply": T.Compose([RESIZE, InvertingInPlace(), BYTES]),
    "conversion": T.Compose([RESIZE, InvertingByte()]),
    "pipeline": InvertingPipeline([RESIZE, BYTES]),
    "views": InvertingViews([T.Compose([RESIZE, BYTES])]),
}


@pytest.mark.parametrize("kernel", ["on", "off"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_subclass_is_not_bypassed(name, kernel, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL", kernel)
    image = picture(0, (16, 16))
    images, _ = next(iter(headrace.Loader([(image, 0)], PIPELINES[name], 1, workers=0)))
    assert torch.equal(images[0], torch.tensor(255 - np.array(image)).permute(2, 0, 1))
