"""The 63 datasets of ../shared/make_cases.py, through `check` and through the loader."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import SHARED, needs_shared
from PIL import Image

import headrace
from headrace.datasets.transforms.pipeline import Pipeline
from headrace.datasets.transforms.steps import RandomResizedCrop, ToByte

pytestmark = needs_shared
CASES = 63


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    roses = SHARED / "data/flowers/train/roses"
    subprocess.run([sys.executable, SHARED / "make_cases.py", roses, root], check=True)
    index = json.loads((root / "cases.json").read_text())
    assert len(index) == CASES
    return [(root / name, expected) for name, expected in index.items()]


def labels_loaded(path, split):
    pipeline = headrace.get_preprocessing_pipeline(split == "train", use_bbox_info=True)
    loader = headrace.Loader(headrace.open_dataset(path, split), pipeline, 5, shuffle=True)
    return np.concatenate([labels for _, labels in loader])


@pytest.mark.parametrize("number", range(CASES))
def test_case_gives_its_stated_result(cases, number, cli):
    path, expected = cases[number]
    if "error_mentions" in expected:
        outcome = cli("check", path, "--json", status=1)
        with pytest.raises(headrace.HeadraceError) as raised:
            labels_loaded(path, "train"), labels_loaded(path, "validation")
        for text in (outcome.err, " ".join(outcome.json["problems"]), str(raised.value)):
            assert all(mention in text for mention in expected["error_mentions"]), text
        return

    report = cli("check", path, "--json").json
    assert len(report["classes"]) == expected["classes"] and not report["problems"]
    for split in ("train", "validation"):
        counts = expected[f"{split}_label_counts"]
        assert report["splits"][split]["samples"] == expected[split]
        assert report["splits"][split]["label_counts"] == counts
        assert np.bincount(labels_loaded(path, split), minlength=3).tolist() == counts
    if "probe" in expected:
        check_probe(path, expected["probe"])
    if "boxes" in expected:
        source = headrace.open_dataset(path)
        found = {Path(source.name(i)).stem: source.boxes(i) for i in range(len(source))}
        assert {key for key, boxes in found.items() if len(boxes)} == set(expected["boxes"])
        for key, boxes in expected["boxes"].items():
            np.testing.assert_allclose(found[key], boxes, atol=1e-4)


class WholeImage(RandomResizedCrop):
    def place(self, placements, draws, boxes):
        placements[:, 4:6] = self.size


def check_probe(path, probe):
    for file in probe["files"]:
        source = headrace.open_dataset(path, file.split("/")[0])
        index = [source.name(i) for i in range(len(source))].index(str(path / file))
        assert list(source[index][0].size) == probe["size"]
        images, _ = next(iter(headrace.Loader(source, Pipeline([WholeImage(64), ToByte()]), 20)))
        loaded = Image.fromarray(images[index].permute(1, 2, 0).numpy())
        for image in (loaded, source[index][0]):
            colours = np.asarray(image.resize((2, 2), Image.Resampling.BOX), int).reshape(4, 3)
            assert np.abs(colours - probe["quadrant_rgb"]).max() <= probe["tolerance"]
