"""No held-out image comes back to training as an unlabelled one."""

import shutil
from pathlib import Path

import pytest
from datasets_for_tests import encode, marked, table, write
from runs_for_tests import identify, quick, rows_for, watching

import headrace

TRAIN, HELD, NEW = set(range(12)), set(range(12, 18)), {18, 19}


def save(number, path):
    return write(Path(path), encode(marked(number), "PNG"))


def write_set(root):
    for n in TRAIN | HELD:
        save(n, f"{root}/{'train' if n in TRAIN else 'val'}/{'abc'[n % 3]}/{n}.png")
    return root


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    root = tmp_path_factory.mktemp("teacher")
    return headrace.fit(**quick(write_set(root / "set"), root / "run", epochs=1)).path


@pytest.fixture
def student_sees(teacher):
    def train(data="set", unlabelled="extra", **settings):
        own = {"teacher": teacher, "unlabeled_path": unlabelled, "epochs": 1, "micro_batch_size": 1}
        with watching(training=True) as seen:
            run = headrace.fit(**quick(data, **own, **settings))
        files = [save(n, f"all/{n}.png") for n in range(20)]
        return set(identify(seen, rows_for(headrace.load_model(run.path), files)))

    for n in NEW:
        save(n, f"extra/{n}.png")
    return train


def test_a_dropped_leak(student_sees):
    write_set("set")
    save(12, "set/train/a/leak.png")
    assert student_sees(unlabelled="set", drop_duplicates=True) == TRAIN


@pytest.mark.parametrize("mode", ["during", "none"])
def test_copies_under_other_names_and_sizes(student_sees, mode):
    shutil.copytree(Path(write_set("set"), "val"), "extra/copies")
    marked(13).resize((96, 80)).save("extra/larger.png")
    assert student_sees(validation_mode=mode) == TRAIN | NEW


@pytest.mark.parametrize("steps", [[], ["Resize(32)", "CenterCrop(20)"]], ids=["plain", "cropped"])
def test_the_originals_of_a_pack(student_sees, steps):
    headrace.pack(write_set("extra/set"), "pack", validation_steps=steps)
    assert student_sees("pack") == TRAIN | NEW


def test_an_excluded_class(student_sees):
    found = student_sees(write_set("extra/set"), exclude_classes="c")
    assert found == {n for n in TRAIN if n % 3 != 2} | NEW


def test_validation_files_that_include_leaves_out(student_sees):
    Path(write_set("extra/set"), "val/a/12.png").rename("extra/set/val/a/old.png")
    assert student_sees("extra/set", include="[0-9]*") == TRAIN | NEW


@pytest.mark.parametrize("how", ["blank", "excluded", "not included"])
def test_other_members_of_a_held_out_group(student_sees, how):
    rows = [("image", "patient", "label")]
    for n in range(18):
        label = "ab"[n % 2] if n < 12 else {"blank": "", "excluded": "c"}.get(how, "a")
        rows.append((save(n, f"extra/{'xy'[n >= 12]}{n}.png").name, f"p{n % 6}", label))
    write(Path("extra/t.csv"), table(rows))
    settings = {"group_column": "patient", "holdout": 0.3}
    settings.update(
        {"excluded": {"exclude_classes": "c"}, "not included": {"include": "x*"}}.get(how, {})
    )
    held = headrace.open_dataset("extra", "validation", **settings)
    patients = {int(Path(held.name(n)).stem[1:]) % 6 for n in range(len(held))}
    others = {n for n in range(12 if how == "excluded" else 18) if n % 6 not in patients}
    assert student_sees("extra", **settings) == others | NEW
