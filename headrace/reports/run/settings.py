"""The run's settings, with those that somebody chose first."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from headrace.config.recipes import to_yaml
from headrace.config.settings import FIELDS, Config
from headrace.reports import pages


def chosen_first(settings: Mapping[str, Any], stated: Collection[str]) -> str:
    """`stated` are those that the user gave, if that is known."""
    defaults = Config().as_dict()
    # A run's config.yaml states nearly every setting, and so singles out none.
    stated = stated if 2 * len(stated) < len(FIELDS) else ()
    own = [name for name in settings if name in stated and settings[name] not in (None, [])]
    changed = [name for name in settings if name not in own and settings[name] != defaults[name]]

    def listed(title: str, names: list[str]) -> str:
        rows = [[name, _text(settings[name]), _text(defaults[name])] for name in names]
        return pages.section(title, pages.table(["Setting", "Value", "Default"], rows))

    others = (
        "Set by the recipe, or automatically" if own else "Settings that differ from the default"
    )
    return pages.join(
        listed("Settings that you gave", own) if own else "",
        listed(others, changed),
        pages.details(f"All {len(settings)} settings", pages.preformatted(to_yaml(settings))),
    )


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "unset"
    return (
        "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
