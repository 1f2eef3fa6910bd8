from html.parser import HTMLParser
from pathlib import Path

import pytest
from browser_for_tests import check_page
from markupsafe import Markup
from PIL import Image

from headrace import pages
from headrace.pages.charts import line_chart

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
