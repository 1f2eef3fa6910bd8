"""From a folder with no labels to a model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from browser_for_tests import cards_of, open_page
from datasets_for_tests import CLASSES, encode, picture, write
from runs_for_tests import MODELS

import headrace
from headrace.evaluation.selection import choose

SMALL = {"model": f"{MODELS}:plain", "pretrained": False, "image_size": 16, "micro_batch_size": 8}
FLAGS = ["--model", SMALL["model"], "--no-pretrained", "--image-size", 16, "--micro-batch-size", 8]


@pytest.fixture
def pool():
    """By path inside the folder, each image's class. Two share a name, and one is corrupt."""
    names = ["1.jpg", "day 2/1.jpg", "=SUM(1).jpg", *(f"day 2/{n}.jpg" for n in range(3, 36))]
    for number, name in enumerate(names):
        write(Path("pool", name), encode(picture(number, (24, 24), tint=number % 3)))
    write(Path("pool/corrupt.jpg"), b"not an image")
    return {name: CLASSES[number % 3] for number, name in enumerate(names)}


def test_typical_images_of_every_cluster_come_first_and_then_uncertain_ones():
    chance, sizes = np.random.default_rng(0), [200, 100, 30, 20]
    cluster = np.repeat(range(4), sizes)
    noise = chance.normal(size=(350, 8))
    features, valid = torch.tensor(12 * np.eye(8)[cluster] + noise).float(), np.ones(350, bool)
    first = choose(features, valid, [], None, 4, seed=0)
    assert cluster[first].tolist() == [0, 1, 2, 3]
    assert np.linalg.norm(noise[first], axis=1).max() < np.median(np.linalg.norm(noise, axis=1))
    assert sorted(cluster[choose(features, valid, first[:2], None, 2, seed=0)]) == [2, 3]

    logits = torch.tensor([9.0, 0.0]).repeat(350, 1)
    unsure = [*range(10, 16), 250, 251]
    logits[unsure, 0] = 0.1
    second = choose(features, valid, first, logits, 2, seed=0)
    assert {*second} < {*unsure} and cluster[second].tolist() == [0, 1]


def test_a_folder_with_no_labels_is_told_of_suggest(cli):
    write(Path("my photos/1.jpg"), encode(picture(0)))
    assert "headrace suggest" in cli("train", "--data-path", "my photos", status=1).err
    assert headrace.suggest("my photos", **SMALL) == ["my photos/1.jpg"]


def test_labelled_images_are_not_suggested_again_and_teach_the_proposals(cli, pool):
    first = headrace.suggest("pool", 9, **SMALL)
    assert {pool[path[5:]] for path in first} == {*CLASSES} and not Path("review.html").exists()
    rows = {"1.jpg": "", **{path[5:]: pool[path[5:]].upper() for path in first}}
    write(Path("done.csv"), "Image;Label\n" + "".join(f"{k};{v}\n" for k, v in rows.items()))
    given = "--labels", "done.csv", "--classes", *CLASSES, "--count", 99
    rest = cli("suggest", "pool", *given, *FLAGS, "--json").json["images"]
    assert sorted(path[5:] for path in rest) == sorted(pool.keys() - rows)
    cards = cards_of("review.html")
    assert np.mean([card["proposal"] == [pool[card["image"]]] for card in cards]) > 0.9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"count": 0}, "count must be"),
        ({"labels": "absent.csv"}, "labels is .*no such file"),
        ({"labels": "other.csv"}, "names images that pool lacks: 'nowhere.jpg'"),
        ({"output": "pool"}, "is a folder"),
    ],
)
def test_a_mistake_is_named(pool, given, message):
    write(Path("other.csv"), "image,label\nnowhere.jpg,ant\n")
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.suggest("pool", **given, **SMALL)


@pytest.mark.slow
def test_two_rounds_in_a_browser_give_a_table_that_trains(cli, pool):
    names = dict(zip(CLASSES, ["=ant", "<b>bee</b>", 'a "cat", é']))
    labelled = {}
    for given in (["--classes", "=ant", "wasp"], ["--labels", "labels.csv"]):
        cli("suggest", "pool", "--count", 12, "--zero-shot-model", "none", *given, *FLAGS)
        with open_page("review.html") as (page, _):
            for _ in range(12):
                image = page.inner_text("#name")
                labelled[image] = names[pool[image]]
                page.keyboard.type(f"n{labelled[image]}\n")
            with page.expect_download() as download:
                page.keyboard.press("s")
            download.value.save_as("labels.csv")
    found = headrace.open_dataset("pool", labels="labels.csv")
    assert {found.key(n): found.classes[found.labels[n]] for n in range(len(found))} == labelled
    run = headrace.fit("probe", data_path="pool", labels="labels.csv", holdout=0.25, **SMALL)
    assert len(labelled) == 24 and run.summary["best"]["top1"] > 0.8
