"""The kernel built for NEON and run under emulation, and built beside another libjpeg."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from datasets_for_tests import ROOT, TESTS

KERNEL = ROOT / "headrace/datasets/decode/kernel"
TOOLS = ["aarch64-linux-gnu-gcc", "qemu-aarch64"]


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")
def test_neon_gives_the_bytes_of_the_portable_form_and_of_this_processor(tmp_path):
    # No libjpeg function is reached from here, so this machine's headers will do for both.
    for pattern in ("jpeglib.h", "jmorecfg.h", "jconfig.h", "*/jconfig.h"):
        for header in Path("/usr/include").glob(pattern):
            shutil.copy(header, tmp_path)
    sources = [file for file in KERNEL.glob("*.c") if '"module.h"' not in file.read_text()]
    flags = "-O3 -ffp-contract=off -fno-trapping-math -static -ffunction-sections -Wl,--gc-sections"
    build = [
        *flags.split(),
        f"-I{KERNEL}",
        f"-I{tmp_path}",
        TESTS / "native" / "digest.c",
    ]
    outputs = []
    for compiler, runner in (("gcc", []), (TOOLS[0], TOOLS[1:])):
        subprocess.run([compiler, *build, *sources, "-lm", "-o", "digest"], check=True)
        outputs.append(subprocess.check_output([*runner, "./digest"], text=True).split())
    assert outputs[1][0] == "neon" and len({*outputs[0][1:], *outputs[1][1:]}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("stated", ["/usr", "conda"])
def test_the_kernel_builds_where_conda_puts_another_libjpeg_first(tmp_path, stated):
    Path("conda/include").mkdir(parents=True)
    Path("conda/include/jpeglib.h").write_text("#define JPEG_LIB_VERSION 90\n")
    variables = {
        "CFLAGS": f"-O0 -isystem {tmp_path}/conda/include",
        "HEADRACE_JPEG_PREFIX": str(tmp_path / stated),
        "HEADRACE_REQUIRE_KERNEL": "1",
    }
    command = [
        sys.executable,
        "setup.py",
        "-q",
        "build_ext",
        "-b",
        tmp_path,
        "-t",
        tmp_path / "objects",
    ]
    subprocess.run(command, cwd=KERNEL.parents[3], env={**os.environ, **variables}, check=True)
    assert list(tmp_path.rglob("_kernel.*.so"))
