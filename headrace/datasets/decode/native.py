"""The native kernel, if it is built and gives Pillow's pixels on this machine."""

from __future__ import annotations

import functools
import io
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

log = logging.getLogger(__name__)

KERNEL_VARIABLE = "HEADRACE_KERNEL"
"""`off` loads with Pillow alone, `portable` leaves out the kernel's vector instructions, and `avx2`
those of AVX-512."""


def kernel() -> Any:
    """The extension module (see _kernel.pyi), or None."""
    return None if os.environ.get(KERNEL_VARIABLE) == "off" else _load()[0]


def use_simd() -> int:
    """For the kernel's `simd` arguments."""
    return {"portable": 0, "avx2": 2}.get(os.environ.get(KERNEL_VARIABLE, ""), 1)


def describe() -> str:
    if kernel() is None:
        return "Pillow"
    form = (use_simd() and kernel().simd()) or "portable"
    return f"native kernel, {'avx2' if (form, use_simd()) == ('avx512', 2) else form}"


@functools.lru_cache(maxsize=None)
def warn_if_missing() -> None:
    module, reason = _load()
    if module is None:
        root = Path(__file__).parents[3]
        target = f"-e {root}" if (root / "setup.cfg").exists() else "<Headrace's folder or git URL>"
        log.warning(
            f"The native kernel {reason}, so Pillow decodes images, more slowly. To build it: "
            "`apt-get install gcc python3-dev libjpeg-dev libdeflate-dev libwebp-dev` "
            "(macOS: `brew install jpeg-turbo`), "
            f"then `pip install --force-reinstall --no-deps --no-cache-dir {target}`."
        )


@functools.lru_cache(maxsize=None)
def _load() -> tuple[Any, str]:
    try:
        import headrace.datasets.decode._kernel as module
    except ModuleNotFoundError:
        return None, "is not built"
    except ImportError as error:
        return None, f"does not load ({error})"
    if not hasattr(module, "use_store"):
        return None, "was built from an earlier release"
    return (module, "") if _agrees_with_pillow(module) else (None, "does not fit this libjpeg")


def _agrees_with_pillow(module: Any) -> bool:
    """The kernel relies on three private structures of libjpeg, so try it before trusting it."""
    pixels = (np.arange(40 * 40 * 3) * 7919 % 251).astype(np.uint8).reshape(40, 40, 3)
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", subsampling=0)
    crop = np.zeros((1, 16, 16, 3), np.uint8)
    placement = np.array([20, 12, 16, 16, 16, 16, 0, 0, 0], np.int32)
    module.render([jpeg.getvalue()], placement, [crop], b"\0", False, False, True)
    expected = np.asarray(Image.open(jpeg), np.int32)[12:28, 20:36]
    return bool(np.abs(expected - crop[0]).max() <= 2)
