"""Rewrites the tables of docs/settings.md from the settings' declarations."""

from __future__ import annotations

from pathlib import Path

from headrace.config.aliases import ALIASES
from headrace.config.settings import FIELDS, SECTIONS, names_in

PAGE = Path(__file__).parents[1] / "docs/settings.md"
MARK = "<!-- run_scripts/settings_page.py writes the rest of this page. -->\n"


def current_page() -> str:
    lines = [PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK.strip()]
    for title, spec in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [row_of(name) for name in names_in(spec)]
    lines += ["", "## Other names", "", "| Also accepted | For |", "|---|---|"]
    for name in FIELDS:
        others = [f"`{a}`" for a, target in ALIASES.items() if target == name and a != name.lower()]
        lines += [f"| {', '.join(others)} | `{name}` |"] if others else []
    return "\n".join(lines) + "\n"


def row_of(name: str) -> str:
    default, rules = FIELDS[name].default, FIELDS[name].metadata
    values = default if isinstance(default, tuple) else () if default is None else (default,)
    meaning = rules["help"].replace("|", "\\|").replace("*", "\\*")
    if not meaning.startswith("mixup") and "_" not in meaning.split()[0]:
        meaning = meaning[0].upper() + meaning[1:]
    if "choices" in rules:
        meaning += ". Choices: " + ", ".join(f"`{choice}`" for choice in rules["choices"])
    star = " *" if rules.get("free") else ""
    return f"| `{name}`{star} | {' '.join(map(str, values)).lower()} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
