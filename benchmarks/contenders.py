"""Each loader, set up as its own documentation suggests, as a function that runs one epoch.

All but TurboLoader make 8-bit batches of 50, and decode every image afresh in every epoch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import ImageFilter
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

from headrace import Loader, get_multicrop_pipeline, get_preprocessing_pipeline, open_dataset

BATCH = 50
# Size, area, chance of blur and chance of solarising, for each of DINO's views.
VIEWS = [
    (224, (0.4, 1.0), 1.0, 0.0),
    (224, (0.4, 1.0), 0.1, 0.2),
    *[(96, (0.05, 0.4), 0.5, 0.0)] * 8,
]


def ours(
    path: Path, job: str, workers: int, reduced_decode: bool = False, first_epoch: int = 0
) -> Callable[[], int]:
    pipeline: Any = get_preprocessing_pipeline(job == "train", eightbit=True)
    if job == "multicrop":
        pipeline = get_multicrop_pipeline(eightbit=True)
    source = open_dataset(path)
    loader = Loader(source, pipeline, BATCH, True, 0, workers, reduced_decode=reduced_decode)
    return _epochs(loader, lambda batch: len(batch[1]), first_epoch)


def _torch_epoch(dataset: Any, workers: int) -> Callable[[], int]:
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, True, num_workers=workers, persistent_workers=True
    )
    return lambda: sum(len(labels) for _, labels in loader)


def _pillow_view(size: int, area: tuple[float, float], blur: float, solarize: float) -> Any:
    def blurred(image: Any) -> Any:
        return image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * torch.rand(()).item()))

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(
                size, area, interpolation=transforms.InterpolationMode.BICUBIC
            ),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([blurred], blur),
            transforms.RandomSolarize(128, solarize),
            transforms.PILToTensor(),
        ]
    )


def torchvision_pillow(path: Path, job: str, workers: int) -> Callable[[], int]:
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    views = [_pillow_view(*view) for view in VIEWS]
    transform = {
        "train": transforms.Compose([*crop, transforms.PILToTensor()]),
        "multicrop": lambda image: [view(image) for view in views],
    }[job]
    return _torch_epoch(datasets.ImageFolder(str(path), transform), workers)


def torchvision_best(path: Path, workers: int) -> Callable[[], int]:
    return _tensor_epoch(
        path, workers, lambda file: io.decode_image(io.read_file(file), io.ImageReadMode.RGB)
    )


def torchcodec(path: Path, workers: int) -> Callable[[], int]:
    from torchcodec.decoders import decode_jpeg

    return _tensor_epoch(path, workers, lambda file: decode_jpeg(file, mode="RGB"))


def turboloader(archive: Path, workers: int) -> Callable[[], int]:
    """It reads only a tar, makes only floats, and uses every core whatever `workers` is."""
    import turboloader

    options = {"image_size": 224, "output_format": "numpy", "train_aug": True, "antialias": True}
    loader = turboloader.DataLoader(str(archive), BATCH, workers, shuffle=True, **options)
    return _epochs(loader, lambda batch: len(batch[0]))


def _epochs(loader: Any, count: Callable[[Any], int], first: int = 0) -> Callable[[], int]:
    numbers = itertools.count(first)

    def epoch() -> int:
        loader.set_epoch(next(numbers))
        return sum(map(count, loader))

    return epoch


def _tensor_epoch(path: Path, workers: int, decode: Callable[[str], Any]) -> Callable[[], int]:
    transform = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    return _torch_epoch(datasets.ImageFolder(str(path), transform, loader=decode), workers)


def dali(path: Path, job: str, workers: int) -> Callable[[], int]:
    from nvidia.dali import fn, pipeline_def, types

    shape = {"random_aspect_ratio": [3 / 4, 4 / 3], "num_attempts": 10}

    def view(image: Any, size: int, area: Any, blur: float, solarize: float) -> Any:
        image = fn.random_resized_crop(
            image, size=size, random_area=area, interp_type=types.INTERP_CUBIC, **shape
        )
        image = fn.flip(image, horizontal=fn.random.coin_flip())
        if fn.random.coin_flip(probability=0.8):
            ranges = {
                "brightness": (0.6, 1.4),
                "contrast": (0.6, 1.4),
                "saturation": (0.8, 1.2),
                "hue": (-36.0, 36.0),
            }
            amounts = {name: fn.random.uniform(range=each) for name, each in ranges.items()}
            image = fn.color_twist(image, **amounts)
        if fn.random.coin_flip(probability=0.2):
            image = fn.saturation(image, saturation=0)
        if fn.random.coin_flip(probability=blur):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=(0.1, 2.0)))
        if fn.random.coin_flip(probability=solarize):
            table = {"keys": list(range(256)), "values": [min(v, 255.0 - v) for v in range(256)]}
            image = fn.lookup_table(image, dtype=types.UINT8, **table)
        return image

    @pipeline_def(
        batch_size=BATCH,
        num_threads=workers,
        device_id=None,
        enable_conditionals=job == "multicrop",
    )
    def graph() -> Any:
        jpegs, _ = fn.readers.file(file_root=str(path), shuffle_after_epoch=True, name="files")
        if job == "train":
            image = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1.0], **shape)
            return fn.flip(fn.resize(image, size=[224, 224]), horizontal=fn.random.coin_flip())
        image = fn.decoders.image(jpegs)
        if job == "validation":
            return fn.crop(fn.resize(image, resize_shorter=256), crop=[224, 224])
        return tuple([view(image, *each) for each in VIEWS])

    pipeline = graph()
    pipeline.build()
    return lambda: sum(len(pipeline.run()[0]) for _ in range(pipeline.epoch_size("files") // BATCH))
