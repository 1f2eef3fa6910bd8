"""What the audit calls a copy, and what its page and its CSV say."""

import collections
import csv
import html
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from datasets_for_tests import encode, picture, write
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from runs_for_tests import StopAt, assert_same_run, quick, read

import headrace


def scan(patient, depth=0):
    """One patient's slices share their coarse anatomy, and differ in their fine detail."""

    def texture(seed, side):
        levels = np.random.default_rng(seed).normal(size=(side, side)).astype(np.float32)
        return np.asarray(Image.fromarray(levels).resize((128, 128), Image.Resampling.BICUBIC))

    levels = 110 + 30 * texture(patient, 14) + 14 * texture([patient, depth + 1], 56)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def write_scans(**others):
    for n in range(12):
        write(Path(f"set/train/{'ab'[n % 2]}/{n}.png"), encode(scan(n), "PNG"))
    for name, image in others.items():
        write(Path("set", *name.split("_")).with_suffix(".jpg"), encode(image, quality=85))


def found(**settings):
    return {each["kind"]: each["count"] for each in headrace.check("set", **settings)["findings"]}


def sizes(**settings):
    return [len(headrace.open_dataset("set", split, **settings)) for split in ("train", "val")]


def text_of(page):
    return html.unescape(re.sub("<[^>]*>", "", page.partition("</style>")[2]))


def commands_in(page):
    return [html.unescape(each) for each in re.findall("(?s)<pre>(.*?)</pre>", page)]


def listed(path="audit.findings.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_another_slice_is_similar_and_only_copies_are_dropped():
    write_scans(
        val_a_smaller=scan(0).resize((96, 96)),
        val_a_mirrored=ImageOps.mirror(scan(2)),
        val_a_darker=ImageEnhance.Brightness(scan(4)).enhance(0.8),
        val_a_trimmed=scan(6).crop((4, 3, 128, 126)),
        val_b_slice=scan(1, 1),
        train_b_slice=scan(3, 1),
        train_a_otherlabel=scan(5, 1),
    )
    assert found() == {"leak": 4, "similar": 1}
    similar = headrace.check("set")["findings"][1]
    assert Path(similar["examples"][0]).name == "slice.jpg"
    assert Path(similar["matches"][0][0]).name == "1.png"
    assert sizes(drop_duplicates=True) == [14 - 4, 5]
    assert found(drop_duplicates=True) == {"similar": 1}


def test_a_part_with_a_small_defect_is_no_copy_of_the_sound_one():
    sound = picture(0, (16, 16)).resize((512, 512), Image.Resampling.BICUBIC)
    flawed = sound.copy()
    ImageDraw.Draw(flawed).rectangle((250, 250, 259, 259), "white")
    write_scans(train_a_sound=sound, train_b_flawed=flawed, val_a_other=scan(20))
    assert found() == {} and sizes(drop_duplicates=True) == [14, 1]


def test_the_same_pattern_under_other_lighting_is_no_copy():
    light = np.linspace(0.85, 1.15, 128)
    write_scans(val_a_sister=Image.fromarray((scan(0) * light).clip(0, 255).astype(np.uint8)))
    assert found() == {"similar": 1}


def test_a_released_run_goes_on_without_its_similar_images(cli):
    write_scans(train_b_slice=scan(3, 1), train_a_slice=scan(4, 1))
    settings = {"drop_duplicates": True, "holdout": 0.3, "micro_batch_size": 2}
    headrace.fit(**quick("set", "whole", duplicate_match="similar", **settings))
    headrace.fit(**quick("set", duplicate_match="similar", **settings), callbacks=[StopAt(5)])
    for name in ("last", "best"):
        content = read("run", name)
        del content["settings"]["duplicate_match"]
        torch.save(content, f"run/checkpoints/{name}.pt")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["duplicate_match"]
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    score = cli("validate", "--checkpoint", "run", "--json").json
    assert score["samples"] + read("run")["dataset"]["number of images"] == 12
    assert headrace.load_config("run/config.yaml").duplicate_match == "similar"
    cli("train", "--config", "run/config.yaml", "--resume")
    assert_same_run("run", "whole")


def write_leaks(root="set", classes=("ant", "bee", "cat")):
    """Of 45 test images, 40 are in training: 30 of the first class, and 5 of each other."""
    for n in range(45):
        name, data = classes[(n >= 30) + (n >= 35)], encode(picture(n, (32, 32)))
        write(Path(root, "test", name, f"{n}.jpg"), data)
        if n < 40:
            write(Path(root, "train", name, f"{n}.jpg"), data)


def test_the_page_leads_with_a_verdict_and_links_each_finding(cli):
    write_leaks()
    assert "will be too high" in cli("check", "set", "--report").out.splitlines()[-1]
    page = Path("audit.html").read_text()
    lead = text_of(page.partition("<img")[0])
    assert re.search(r"(?s)too high: 1 finding.*40 of 45 test images.*No file is changed", lead)
    assert "problem" not in lead and 'href="#leak"' in page and 'id="leak"' in page


def test_a_clean_page_does_not_claim_an_audit_that_was_skipped(photos):
    for audit in (True, False):
        headrace.check(photos, audit=audit, report="audit.html")
        text = text_of(Path("audit.html").read_text())
        assert ("found no leaks" in text, "skipped" in text) == (audit, not audit)


def test_the_command_on_the_page_cures_the_dataset_as_it_was_checked(cli):
    root = Path("it's $(my) <set>").absolute()
    write_leaks(root, ("ant", "bee", "-c a't"))
    headrace.check(root.name, report="audit.html", exclude_classes=["-c a't"])
    (command,) = commands_in(Path("audit.html").read_text())
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    words = printed.splitlines()
    assert words == shlex.split(command) and words[:4] == [
        "headrace",
        "train",
        "--config",
        "finetune",
    ]
    assert words[4:] == ["--data-path", str(root), "--exclude-classes=-c a't", "--drop-duplicates"]


def test_examples_are_announced_and_spread_and_the_csv_has_them_all():
    write_leaks()
    (leak,) = headrace.check("set", report="audit.html")["findings"]
    assert list(leak) == ["kind", "count", "message", "examples", "matches"]
    assert {Path(name).parent.name for name in leak["examples"]} == {"ant", "bee", "cat"}
    section = Path("audit.html").read_text().partition('id="leak"')[2].partition("</section>")[0]
    assert "Showing 12 of 40 pairs" in section and 'href="audit.findings.csv"' in section
    shown = collections.Counter(re.findall(r"<b>(\w+)</b>, test", section))
    assert shown == {"ant": 4, "bee": 4, "cat": 4}
    rows = listed()
    assert len(rows) == 80 and all(Path(row["file"]).is_file() for row in rows)
    assert len({(row["set"], Path(row["file"]).name) for row in rows}) == 40
    headrace.check("set", report="audit.html", exclude_classes=["ant"], drop_duplicates=True)
    assert "leak" not in {row["finding"] for row in listed()}


def test_problems_that_the_page_leaves_out_are_in_the_csv_and_no_cell_is_a_formula():
    write_leaks(classes=("=1+1", "@bee", "cat"))
    for n in range(35):
        write(Path(f"set/train/cat/bad{n}.jpg"), b"not an image")
    headrace.check("set", report="audit.html")
    text = text_of(Path("audit.html").read_text())
    assert "Not ready for training: 35 problems" in text and "first 30 of 35" in text
    assert sum(row["finding"] == "problem" for row in listed()) == 35
    assert {row["label"] for row in listed()} == {"", "'=1+1", "'@bee", "cat"}


@pytest.mark.parametrize("folder", ["set", "set/train"])
def test_a_csv_inside_the_dataset_is_not_taken_for_its_labels(folder):
    write_leaks()
    before = headrace.check("set", report=f"{folder}/labels.html")
    assert listed(f"{folder}/labels.findings.csv") and headrace.check("set") == before
