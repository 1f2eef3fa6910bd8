"""The rows of report.json, which docs/export.md describes."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from headrace.export.isolation import Result
from headrace.export.latency import Latency
from headrace.export.machine import processor_name
from headrace.export.runtimes import BASELINE, CANDIDATES
from headrace.export.verification.judge import Verdict

log = logging.getLogger(__name__)

UNSTEADY = 0.25
"""The width of an interval, over its median, that deserves a warning."""
PACKAGES = ("torch", "onnxruntime", "openvino", "apache-tvm", "tensorrt")


def row(
    name: str,
    result: Result,
    verdict: Verdict | None = None,
    batch_sizes: Sequence[int] = (),
    size: int | None = None,
) -> dict[str, Any]:
    status = "rejected" if verdict and verdict.reason else "verified" if verdict else result.status
    return {
        "name": name,
        "verified": status == "verified",
        "status": status,
        **(verdict or Verdict(result.reason))._asdict(),
        "speedup": None,
        "bytes": size,
        "timings": [_timing(*pair) for pair in zip(batch_sizes, result.latencies)],
    }


def add_speedups(rows: Sequence[dict[str, Any]]) -> None:
    """There are none if the baseline itself did not run."""
    baseline = next(each["timings"] for each in rows if each["name"] == BASELINE)
    for each in rows:
        for timing, eager in zip(each["timings"], baseline):
            timing["speedup"] = eager["latency_ms"] / timing["latency_ms"]
        each["speedup"] = each["timings"][0]["speedup"] if each["timings"] else None


def warn_of_weak_evidence(report: dict[str, Any]) -> None:
    chosen, count = report["chosen"], report["verification_samples"]
    drop = min(report["metric_drop"].values())
    if CANDIDATES[chosen].reduced and 0 < count * drop < 1:
        log.warning(
            f"{chosen} was verified on {count} samples, too few to show a drop as small as "
            f"{drop:g}. Give more data."
        )
    compared = [each for each in report["candidates"] if each["name"] in (BASELINE, chosen)]
    unsteady = [each["name"] for each in compared if not all(map(_is_steady, each["timings"][:1]))]
    if unsteady:
        log.warning(
            f"The latency of {' and '.join(unsteady)} did not settle, so the speed-up is rough. "
            "Export on a quieter machine, or raise the measure time."
        )


def _is_steady(timing: dict[str, Any]) -> bool:
    low, high = timing["interval_ms"] or (0, math.inf)
    return high - low <= UNSTEADY * timing["latency_ms"]


def machine(threads: int) -> dict[str, Any]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"processor": processor_name(), "threads": threads, "versions": versions}


def _timing(batch_size: int, latency: Latency) -> dict[str, Any]:
    return {
        "batch_size": batch_size,
        "latency_ms": 1000 * latency.seconds,
        "interval_ms": [1000 * end for end in latency.interval] if latency.interval else None,
        "calls": latency.calls,
        "images_per_second": batch_size / latency.seconds,
        "speedup": None,
    }
