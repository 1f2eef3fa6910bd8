from html.parser import HTMLParser
from pathlib import Path

import pytest
from browser_for_tests import check_page
from datasets_for_tests import encode, picture, write
from markupsafe import Markup
from PIL import Image
from runs_for_tests import quick

import headrace
from headrace.reports import pages
from headrace.reports.pages.charts import line_chart

NAME = '<em title="x">R&D</em>' + "long" * 40


def every_element():
    picture = pages.picture(Image.new("P", (3000, 2)), NAME, pages.bold(NAME), file=NAME)
    table = pages.table([NAME, "Images", ""], [[NAME, 3, pages.bar(0.5)]], right=[1])
    return pages.page(
        NAME,
        NAME,
        pages.facts({NAME: NAME}),
        pages.notice(NAME, pages.code(NAME)),
        pages.columns(pages.section(NAME, table), line_chart(NAME, {"a": [(1, 2)]}, NAME)),
        pages.gallery([picture]),
        pages.picture_sets([[picture] * 4]),
        pages.details(NAME, pages.preformatted(NAME), pages.paragraph(NAME)),
    )


def test_a_users_text_stays_text():
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(every_element())
    assert "em" not in tags and {"table", "img", "svg"} <= set(tags)
    assert texts.count(NAME) == 29


@pytest.mark.slow
def test_long_names_fit_a_phone():
    Path("page.html").write_text(every_element(), "utf-8")
    assert NAME in check_page("page.html")


@pytest.mark.slow
def test_the_browser_sees_what_is_wrong_with_a_page():
    wrong = Markup('<div style="width: 500px">wide</div><img src="absent.png">')
    Path("page.html").write_text(pages.page("", "", wrong), "utf-8")
    with pytest.raises(AssertionError, match=r"requests .*absent.*broken image.*phone, overflows"):
        check_page("page.html")


@pytest.mark.slow
def test_the_browser_sees_a_cut_off_column_and_a_chart_that_ignores_the_theme():
    table = '<div class="scroll"><table style="width: 500px"><tr><th>F1</table></div>'
    chart = '<svg><path d="M0 0H9" style="fill: none; stroke: #000"/></svg>'
    Path("page.html").write_text(pages.page("", "", Markup(table + chart)), "utf-8")
    with pytest.raises(AssertionError, match=r"phone, cuts off F1.*dark theme, has a faint line"):
        check_page("page.html")


LABELS = {
    "clean": lambda n: f"meningioma_tumor_{n % 4}",
    "leaky": lambda n: f"meningioma_tumor_{n % 4}",
    "multi-label": lambda n: f"partly_cloudy_{n % 3};selective_logging_{n % 4}",
    "200 classes": lambda n: f"Black_footed_Albatross_{n % 200}",
    "regression": lambda n: 1_000_000 + 12_345.5 * n,
    "ordinal": lambda n: 100_000 + n % 12,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LABELS)
def test_both_pages_fit_a_phone_and_a_desktop_in_both_themes(kind):
    count, rows = 200 if kind == "200 classes" else 36, ["image,label,split"]
    for n in range(2 * count):
        seed = n % (count + 1) if kind == "leaky" else n
        write(Path(f"set/{n}.jpg"), encode(picture(seed, (32, 32))))
        rows.append(f"{n}.jpg,{LABELS[kind](n)},{'train' if n < count else 'val'}")
    write(Path("set/labels.csv"), "\n".join(rows))
    task = {"task": kind} if kind in ("regression", "ordinal") else {}
    headrace.check("set", report="audit.html", **task)
    headrace.fit(**quick("set", epochs=1, linear_probe=True, lr=1e-9, **task))
    audit, report = check_page("audit.html"), check_page("run/report.html")
    verdict = "will be too high" if kind == "leaky" else "found no leaks"
    assert verdict in "".join(audit.splitlines()[:6])
    assert "Settings that you gave" in report
    assert ("Scroll the table for all 200 rows" in report) == (count == 200)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 1000])
def test_the_report_and_the_audit_page_in_a_browser(classes):
    for number in range(max(classes, 12)):
        for split in ("train", "val"):
            name = f"class {number % classes}" if number % classes else "<b>" + "long" * 40
            write(
                Path("set", split, name, f"{number}.jpg"),
                encode(picture(number + (number % 2) * len(split), (24, 24))),
            )
    headrace.check("set", report="audit.html")
    headrace.fit(**quick("set", epochs=1, linear_probe=True))
    audit, report = check_page("audit.html"), check_page("run/report.html")
    assert all(part in audit for part in ("Leaks between splits", "What training sees", "<b>long"))
    assert all(part in report for part in ("balanced accuracy", "Heat maps", "<b>long"))
    assert ("top-5" in report.split("Settings")[0]) == (classes > 5)
