"""Any two features together: an original file gets one prediction by every route, and no held-out
image or group is trained on."""

import itertools
import random
import shutil
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from datasets_for_tests import encode, marked, table, write
from PIL import Image
from runs_for_tests import identify, quick, rows_for, watching

import headrace

pytestmark = pytest.mark.slow

SEED, COUNT, FIRST_MARK, GROUP_SIZE = 23, 30, 15, 3
LABELLED = range(COUNT - 3)
STEPS = ["Resize(18)"]
"""With which validation's preprocessing begins, at 16 pixels."""
PIXELS = {"plain": {}, "bands": {"bands": [3, 2, 1]}, "deep": {}, "alpha": {"background": "white"}}


class Case(NamedTuple):
    task: str
    format: str
    pixels: str
    pack: str
    holdout: str
    duplicates: str
    teacher: str
    weights: str
    export: str

    def is_possible(self):
        return self.format != "folder" or (self.task != "multilabel" and self.holdout != "groups")

    def pairs(self):
        return set(itertools.combinations(enumerate(self), 2))


CHOICES = Case(
    task=["classification", "multilabel", "regression", "ordinal"],
    format=["folder", "table", "parquet"],
    pixels=list(PIXELS),
    pack=["", "webdataset", "tfrecord", "resized"],
    holdout=["val", "share", "folds", "groups"],
    duplicates=["", "duplicates"],
    teacher=["", "teacher"],
    weights=["", "weights"],
    export=["", "export"],
)


def covering_cases():
    """Each has the most pairs that are still wanted. Exports are slow, so they lose a tie."""
    cases = list(filter(Case.is_possible, itertools.starmap(Case, itertools.product(*CHOICES))))
    sample = sorted(random.Random(SEED).sample(cases, 1500), key=lambda case: case.export)
    pairs, chosen = {case: case.pairs() for case in sample}, []
    wanted = set().union(*pairs.values())
    while wanted:
        chosen.append(max(sample, key=lambda case: len(pairs[case] & wanted)))
        wanted -= pairs[chosen[-1]]
    return chosen


def png(number, pixels):
    image = marked(FIRST_MARK + number)
    if pixels == "alpha":
        image.putalpha(220)
    if pixels != "deep":
        return encode(image, "PNG")
    levels = (30000 + 10 * np.asarray(image, np.uint16)).astype(">u2")  # which Pillow cannot write
    chunks = (
        b"IHDR" + struct.pack(">2I5B", *image.size, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in levels)),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def write_set(case, files):
    """Patients are spelt in several ways, and a duplicate may cross any split."""
    rows = []
    for row, n in enumerate([*LABELLED, *(LABELLED[::2] if case.duplicates else ())]):
        labels = [str(n % 3), *(["3"] if case.task == "multilabel" and n % 2 else [])]
        split = "val" if case.holdout == "val" and row in LABELLED[-6:] else "train"
        patient = ("p{}", "P{}", "p-0{}")[n % GROUP_SIZE].format(n // GROUP_SIZE)
        name = f"{split}/{labels[0] if case.format == 'folder' else 'images'}/{row}.png"
        rows.append((split, name, files[n].read_bytes(), labels, patient))
    if case.format == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        Path("set").mkdir()
        for split in {row[0] for row in rows}:
            records = [
                {"image": data, "label": own if case.task == "multilabel" else own[0], "patient": p}
                for home, _, data, own, p in rows
                if home == split
            ]
            parquet.write_table(arrow.Table.from_pylist(records), f"set/{split}.parquet")
        return
    for _, name, data, _, _ in rows:
        write(Path("set", name), data)
    if case.format == "table":
        cells = [
            (name, f"[{' '.join(own)}]" if case.task == "multilabel" else own[0], p)
            for _, name, _, own, p in rows
        ]
        write(Path("set/labels.csv"), table([("image", "label", "patient"), *cells]))


def prepare(case, files):
    """The run's settings. What a pack or an earlier run should carry is not stated again."""
    write_set(case, files)
    path, pixels = "set", PIXELS[case.pixels]
    splitting = {
        "val": {},
        "share": {"holdout": 0.25},
        "folds": {"folds": 3, "fold": 1},
        "groups": {"holdout": 0.3, "group_column": "patient"},
    }[case.holdout]
    splitting = {**splitting, "drop_duplicates": bool(case.duplicates)}
    if case.pack:
        early = splitting if case.holdout == "groups" else {}  # shards do not keep groups
        steps = {"train_steps": STEPS} if case.pack == "resized" else {"format": case.pack}
        if case.pack == "resized" and case.holdout in ("val", "groups"):
            steps["validation_steps"] = STEPS
        headrace.pack("set", "pack", task=case.task, **pixels, **early, **steps)
        path, pixels, splitting = "pack", {}, {} if early else splitting
    settings = quick(path, task=case.task, epochs=1, micro_batch_size=1, lr=0.01, **splitting)
    if not (case.teacher or case.weights):
        return {**settings, **pixels}
    earlier = headrace.fit(**{**settings, **pixels, "run_dir": "earlier"}).path
    if case.weights:
        settings["weights"] = earlier
    if case.teacher:
        settings.update(teacher=earlier, unlabeled_path=shutil.copytree("originals", "extra"))
    return settings


def test_the_cases_cover_every_pair():
    cases = filter(Case.is_possible, itertools.starmap(Case, itertools.product(*CHOICES)))
    covered = set().union(*map(Case.pairs, covering_cases()))
    assert all(case.pairs() <= covered for case in cases)


@pytest.mark.parametrize("case", covering_cases(), ids=lambda case: "-".join(filter(None, case)))
def test_one_prediction_by_every_route_and_no_leak(cli, case):
    files = [write(Path(f"originals/{n}.png"), png(n, case.pixels)) for n in range(COUNT)]
    settings = prepare(case, files)
    with watching(training=True) as seen:
        run = headrace.fit(**settings)
    model = headrace.load_model(run.path)
    known, expected = rows_for(model, files), model.predict(files)
    assert identify(known, known) == list(range(COUNT))
    assert set((known[:, 0] / 100).round().tolist()) == {0 if case.pixels == "bands" else 2}

    def same_outputs(rows):
        numbers = identify(rows, known)
        torch.testing.assert_close(torch.stack(list(rows)), known[numbers], atol=1e-4, rtol=1e-4)
        return set(numbers)

    with watching(training=False) as scored:
        samples = model.evaluate()["samples"]
    held, trained = same_outputs(scored), set(identify(seen, known))
    assert len(held) == samples == run.summary["best"]["samples"]
    assert trained == set(range(COUNT) if case.teacher else LABELLED) - held
    if case.holdout == "groups":
        assert not {n // GROUP_SIZE for n in held} & {n // GROUP_SIZE for n in trained}

    for path in ["set", *(["pack"] if case.pack else [])]:
        same_outputs(rows_for(model, headrace.open_dataset(path, task=case.task)))
    with watching(training=False) as commanded:
        cli("predict", "--checkpoint", run.path, *files)
    with watching(training=False) as by_hand, torch.no_grad():
        for file in files:
            model.module(model.pipeline(Image.open(file))[None])
    assert same_outputs(commanded) == same_outputs(by_hand) == set(range(COUNT))

    if case.export:
        pytest.importorskip("onnxruntime")
        cli("export", "--checkpoint", run.path, "--output", "out", "--candidates", "onnxruntime")
        np.testing.assert_allclose(headrace.load_model("out").predict(files), expected, atol=1e-4)
