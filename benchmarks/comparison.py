"""Taking turns, and reporting ratios."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Row:
    job: str
    rival: str
    ours: Sequence[float]
    theirs: Sequence[float]
    target: float | None = None

    HEADING = (
        "| Job | Against | Images/s | Theirs | Ratio (range) | Target |\n|---|---|--:|--:|--:|--:|"
    )

    @property
    def ratios(self) -> list[float]:
        """Within each round, so that a noisy minute affects both sides."""
        return [a / b for a, b in zip(self.ours, self.theirs)]

    def __str__(self) -> str:
        ours, theirs, ratio = map(statistics.median, (self.ours, self.theirs, self.ratios))
        target = f"{self.target:g}{' (missed)' * (ratio < self.target)}" if self.target else ""
        spread = f"{min(self.ratios):.2f} to {max(self.ratios):.2f}"
        cells = (
            self.job,
            self.rival,
            f"{ours:,.0f}",
            f"{theirs:,.0f}",
            f"**{ratio:.2f}** ({spread})",
        )
        return f"| {' | '.join(cells)} | {target} |"


def in_turn(rates: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {name: [] for name in rates}
    for number in range(rounds):
        for name in list(rates)[:: -1 if number % 2 else 1]:
            found[name].append(rates[name]())
    return found


def find_photos(folder: Path) -> list[Path]:
    photos = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise SystemExit(f"{folder} holds no JPEG files.")
    return photos


def write_cifar(folder: Path, count: int) -> Path:
    """Noise, in CIFAR-10's binary layout."""
    chance, batches = np.random.default_rng(0), folder / "cifar-10-batches-bin"
    batches.mkdir(parents=True)
    (batches / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        rows = chance.integers(256, size=(count // 5, 3073), dtype=np.uint8)
        rows[:, 0] %= 10
        rows.tofile(batches / f"{name}.bin")
    return folder


def copy_photos(photos: Sequence[Path], folder: Path, count: int) -> Path:
    """As `link_photos`, but each has a comment of its own, so that no cache takes two for one."""
    for i in range(count):
        (folder / str(i % 10)).mkdir(parents=True, exist_ok=True)
        jpeg = photos[i % len(photos)].read_bytes()
        comment = b"\xff\xfe\x00\x0a%08d" % i
        (folder / str(i % 10) / f"{i}.jpg").write_bytes(jpeg[:2] + comment + jpeg[2:])
    return folder


def link_photos(photos: Sequence[Path], folder: Path, count: int) -> Path:
    """Ten class folders of links to the photos, repeated as often as it takes."""
    for i in range(count):
        (folder / str(i % 10)).mkdir(parents=True, exist_ok=True)
        photo = photos[i % len(photos)]
        (folder / str(i % 10) / f"{i}{photo.suffix.lower()}").symlink_to(photo.resolve())
    return folder


def draw_chart(rows: Sequence[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.rival not in ("one worker", "no delay")]
    figure = Figure((8.5, 0.38 * len(rows) + 0.8), layout="constrained")
    axes = figure.add_subplot()
    for place, row in enumerate(rows):
        ratio = statistics.median(row.ratios)
        axes.barh(place, ratio, 0.65, color="#1769aa")
        axes.plot([min(row.ratios), max(row.ratios)], [place, place], color="#1d2733", linewidth=1)
        axes.annotate(
            f"{ratio:.1f}×", (max(row.ratios), place), (4, -3), textcoords="offset points"
        )
    axes.axvline(1, color="#d9730d", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(rows)), [f"{row.job}, against {row.rival}" for row in rows])
    axes.set(xlabel="Headrace's speed over theirs: median and range", ylim=(len(rows) - 0.5, -0.5))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
