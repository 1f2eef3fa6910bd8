"""The two parts of the build that setup.cfg cannot state: the optional kernel and the recipes."""

import os
import shutil
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


def jpeg_prefixes():
    """Where libjpeg-turbo may be, besides the compiler's own search path."""
    places = [os.environ.get("HEADRACE_JPEG_PREFIX"), sys.base_prefix]
    if sys.platform == "darwin":
        places += ["/opt/homebrew/opt/jpeg-turbo", "/usr/local/opt/jpeg-turbo"]
    return [place for place in places if place and Path(place, "include/jpeglib.h").exists()][:1]


class BuildWithRecipes(build_py):
    def run(self):
        super().run()
        target = Path(self.build_lib, "headrace", "config", "shipped")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree("configs", target)


libraries = [f"{prefix}/lib" for prefix in jpeg_prefixes()]
kernel = Extension(
    "headrace.datasets._kernel",
    sources=sorted(glob("headrace/datasets/kernel/*.c")),
    depends=glob("headrace/datasets/kernel/*.h"),
    include_dirs=[f"{prefix}/include" for prefix in jpeg_prefixes()],
    library_dirs=libraries,
    runtime_library_dirs=libraries,
    libraries=["jpeg", "m"],
    # Fused multiply-adds round differently, and batches must not depend on the processor.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"],
    optional=not os.environ.get("HEADRACE_REQUIRE_KERNEL"),
)
if sys.version_info < (3, 9):  # whose headers do not mark the module's entry point as visible
    kernel.extra_compile_args.remove("-fvisibility=hidden")

setup(ext_modules=[kernel], cmdclass={"build_py": BuildWithRecipes})
