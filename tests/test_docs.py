"""The docs' code runs, and their links and reference are whole."""

import re
import shutil
from pathlib import Path

import pytest

import headrace

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["docs/python.md", "docs/extending.md", "docs/preprocessing.md", "README.md"]
)
def test_the_code_runs(page, photos, monkeypatch):
    shutil.copytree(photos, "photos")
    shutil.copy(next(photos.rglob("*.jpg")), "photo.jpg")
    fit, names = headrace.fit, {}
    if page == "README.md":
        monkeypatch.setattr(
            headrace, "fit", lambda *a, **k: fit(*a, **k, epochs=1, image_size=56), raising=False
        )
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    exec("\n".join(blocks), names)
    assert names["headrace"] is headrace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ]


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/preprocessing.md").read_text()
    names = {*headrace.__all__, *headrace.transforms.__all__}
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
