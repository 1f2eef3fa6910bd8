"""Self-contained HTML pages: they need no other file, and these elements run no script.

Every function escapes the strings that it is given. Only `Markup`, which they return, is HTML.
"""

from headrace.reports.pages.elements import (
    bar,
    bold,
    code,
    columns,
    details,
    facts,
    join,
    link,
    notice,
    numbered,
    page,
    paragraph,
    preformatted,
    section,
    table,
    verdict,
)
from headrace.reports.pages.pictures import gallery, picture, picture_sets

__all__ = [
    "bar",
    "bold",
    "code",
    "columns",
    "details",
    "facts",
    "gallery",
    "join",
    "link",
    "notice",
    "numbered",
    "page",
    "paragraph",
    "picture",
    "picture_sets",
    "preformatted",
    "section",
    "table",
    "verdict",
]
