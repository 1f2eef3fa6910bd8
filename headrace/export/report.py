"""The rows of report.json, which docs/export.md describes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from headrace.export.isolation import Result
from headrace.export.latency import Latency
from headrace.export.machine import processor_name
from headrace.export.runtimes import BASELINE
from headrace.export.verification import Verdict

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
