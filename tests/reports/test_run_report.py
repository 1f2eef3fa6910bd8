"""What the run's report says of its examples and its settings."""

import html
import re
from pathlib import Path

import pytest
from datasets_for_tests import encode, picture, write
from runs_for_tests import StopAt, losses_as_trained, quick

import headrace
from headrace.reports.run.suspects import in_summary


def section(title, path="run/report.html"):
    return Path(path).read_text().partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]


def captions(title):
    found = re.findall("<figcaption>(.*?)</figcaption>", section(title))
    return [html.unescape(re.sub("<[^>]*>", "|", each)) for each in found]


def fit_noise(count, label, **settings):
    """Labels that the images say nothing of, so that there are mistakes and suspects."""
    rows = ["image,label,split"]
    for n in range(2 * count):
        write(Path(f"set/{n}.jpg"), encode(picture(n, (16, 16))))
        rows.append(f"{n}.jpg,{label(n)},{'train' if n < count else 'val'}")
    write(Path("set/labels.csv"), "\n".join(rows))
    return headrace.fit(**quick("set", epochs=0, linear_probe=True, **settings))


@pytest.mark.parametrize(
    ("task", "label", "key"),
    [
        ("classification", lambda n: n % 3, r"loss ([\d.]+)"),
        ("multilabel", lambda n: f"a{n % 2};b{n % 3}", r"loss ([\d.]+)"),
        ("ordinal", lambda n: n % 4, r"(\d) grades? off"),
        ("regression", lambda n: 900 if n == 5 else n % 7, r"off by ([\d.]+)"),
    ],
)
def test_mistakes_and_suspects_show_their_paths_and_what_ranks_them(task, label, key):
    run = fit_noise(15, label, **({"task": task} if task in ("ordinal", "regression") else {}))
    worst = captions("Worst mistakes") or captions("Largest errors")
    for texts, pattern in ((worst, key), (captions("Suspect labels"), r"doubt ([\d.]+)")):
        keys = [float(re.search(pattern, text)[1]) for text in texts]
        assert keys and keys == sorted(keys, reverse=True)
        assert all(Path(text.split("|")[-2]).is_file() for text in texts)
    assert len(in_summary(run.summary)) == len(texts)
    assert "summary.json" not in section("Suspect labels")
    if task == "classification":
        file = Path(worst[0].split("|")[-2])
        probabilities = headrace.load_model("run").predict([file])
        (expected,) = losses_as_trained("run", probabilities, [label(int(file.stem))])
        loss = float(re.search(key, worst[0])[1])
        assert loss == pytest.approx(expected, abs=0.01)


def test_the_report_says_how_many_more_suspects_and_confused_pairs_there_are():
    more = len(in_summary(fit_noise(90, lambda n: f"c{n % 15}").summary)) - 30
    assert f"summary.json lists {more} more" in section("Suspect labels")
    assert re.search(r"The 12 commonest of \d\d", section("Most confused pairs"))


def test_the_settings_that_the_user_gave_stand_apart_even_after_a_resume(photos):
    def names(title, *path):
        return set(re.findall(r"<tr><td[^>]*>(\w+)</td>", section(title, *path)))

    given = quick(photos, seed=headrace.load_config().seed, pretrained=False)
    headrace.fit("quickstart", **given, callbacks=[StopAt(3)])
    headrace.fit(run_dir="run", resume=True)
    assert {*given} <= names("Settings that you gave") and "lr" not in names(
        "Settings that you gave"
    )
    assert "lr" in names("Set by the recipe, or automatically")
    headrace.load_model("run").evaluate(report="page.html")
    changed = names("Settings that differ from the default", "page.html")
    assert {"lr", "image_size"} <= changed and "seed" not in changed
