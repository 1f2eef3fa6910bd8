"""Subsets, a user's own datasets, and fingerprints."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import CLASSES, contents, encode, expected_contents, picture, write_folder
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from headrace import HeadraceError, open_dataset
from headrace.datasets.factory import Dataset, data_spec
from headrace.datasets.sources.base import Source, relabelled
from headrace.datasets.sources.fingerprints import differences, run_fingerprint
from headrace.datasets.sources.map_style import as_source
from headrace.errors import CorruptImage


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "set")


@pytest.mark.parametrize("kind", [list, iter, np.array, torch.tensor])
def test_a_subset_keeps_order_and_repeats(root, kind):
    part = open_dataset(root).subset(kind([11, 0, 0, -6]))
    assert contents(part) == [expected_contents()[i] for i in (11, 0, 0, 6)]
    assert part.id(0) == "train/cat/train0011.jpg" and part.classes == list(CLASSES)


@pytest.mark.parametrize("indices", [[12], [-13], [0.5], 3, [[1]], [True], "ab"])
def test_a_subset_of_samples_that_are_not_there_is_an_error(root, indices):
    with pytest.raises(HeadraceError, match=r"no sample|whole numbers"):
        open_dataset(root).subset(indices)


def test_a_test_split_is_apart_from_validation_or_says_that_it_stands_in(tmp_path):
    write_folder(tmp_path / "three", train=12, val=6, test=7)
    assert contents(open_dataset(tmp_path / "three", "test")) == expected_contents("test", 7)
    assert not Dataset(data_spec(tmp_path / "three", {})).test_is_validation
    two = Dataset(data_spec(write_folder(tmp_path / "two", train=12, test=7), {}))
    assert two.test_is_validation and two.split("validation") is two.split("test")


def test_open_dataset_takes_only_data_settings(root):
    with pytest.raises(HeadraceError, match="epochs is not a data setting"):
        open_dataset(root, epochs=3)
    with pytest.raises(HeadraceError, match="Did you mean 'holdout'"):
        open_dataset(root, holdot=0.1)


class Tagged(Source):
    classes = ("red", "round")
    labels = ((1, 0), (1, 1), (0, 0))

    def read(self, indices):
        return [encode(picture(i)) for i in indices]


def test_a_subclass_needs_only_classes_labels_and_read():
    source = as_source(Tagged())
    assert source.multi_label and source.label_counts().tolist() == [2, 1]
    assert source[1][1].tolist() == [1, 1] and source.id(2) == "2" and "Tagged" in repr(source)
    moved = relabelled(source, ["round", "tall", "red"], [2, 0])
    assert moved.labels.tolist() == [[0, 0, 1], [1, 0, 1], [0, 0, 0]]
    assert moved.fingerprint()["labels"] != source.fingerprint()["labels"]


def test_an_image_folder_gives_labels_and_files_without_decoding(root, monkeypatch):
    folder = Subset(Subset(ImageFolder(str(root / "train")), range(2, 12)), [9, 0])
    monkeypatch.setattr(Image, "open", None)
    source = pickle.loads(pickle.dumps(as_source(folder)))
    assert source.classes == list(CLASSES)
    assert contents(source) == [expected_contents()[i] for i in (11, 2)]


def test_labels_are_those_that_the_dataset_gives(root):
    class Reversed(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 2 - label

    assert as_source(Reversed(str(root / "train"))).label_counts().tolist() == [2, 4, 6]


def test_each_kind_of_image_gives_the_same_pixels(tmp_path):
    image = picture(0)
    image.save(tmp_path / "a.png")
    kinds = [image, image.convert("RGBA"), np.asarray(image), encode(image, "PNG")]
    source = as_source([(each, 0) for each in (*kinds, tmp_path / "a.png", f"{tmp_path}/a.png")])
    assert all(source[i][0].tobytes() == image.tobytes() for i in range(6))


def test_a_users_exception_is_not_a_corrupt_image():
    class Failing:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            raise OSError("the database is down")

    with pytest.raises(OSError, match="database"):
        as_source(Failing()).read(np.array([0]))
    assert isinstance(as_source([("absent.jpg", 0)]).read(np.array([0]))[0], CorruptImage)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("photos", "open_dataset"),
        ([], "no samples"),
        ([b"x"], "pair"),
        ([(b"x", "cat")], "class numbers"),
        ([(b"x", -1)], "class numbers"),
        ([(b"x", [0, 1]), (b"x", [1])], "of one length"),
        ([(torch.zeros(3, 4, 4), 0)], "move any transform"),
    ],
)
def test_a_dataset_of_another_shape_is_explained(dataset, message):
    with pytest.raises(HeadraceError, match=message):
        as_source(dataset)[0]


def test_restoring_a_corrupt_image_keeps_the_fingerprint_and_replacing_a_sound_one_does_not(root):
    first, second = sorted(Path(root, "train/ant").iterdir())[:2]
    sound = first.read_bytes()
    first.write_bytes(sound[:-200])
    then = run_fingerprint(open_dataset(root))
    first.write_bytes(sound)
    assert differences(then, run_fingerprint(open_dataset(root))) == []
    second.write_bytes(sound)
    assert differences(then, run_fingerprint(open_dataset(root))) == ["images"]
