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
    assert texts.count(NAME) == 24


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
