"""The two parts of the build that setup.cfg cannot state: the optional kernel and the recipes."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError

# Without one, Pillow decodes that format: PNG for the first, and WebP for the second.
OPTIONAL_LIBRARIES = [
    ("deflate", "libdeflate.h", "libdeflate_zlib_decompress"),
    ("webp", "webp/decode.h", "WebPDecode"),
]


def find_libjpeg_turbo() -> "tuple[list[Path], Path] | None":
    """Its headers and its library's folder. conda may have another libjpeg, which will not do."""
    places = [os.environ.get("HEADRACE_JPEG_PREFIX"), sys.base_prefix]
    places += ["/opt/homebrew/opt/jpeg-turbo", "/usr/local/opt/jpeg-turbo", "/usr/local", "/usr"]
    machine = sysconfig.get_config_var("MULTIARCH") or f"{platform.machine()}-linux-gnu"
    for prefix in map(Path, filter(None, places)):
        main = prefix / "include/jpeglib.h"
        folders = [prefix / name for name in (f"lib/{machine}", "lib64", "lib")]
        libraries = [folder for folder in folders if any(folder.glob("libjpeg.*"))]
        if main.exists() and b"JCS_EXTENSIONS" in main.read_bytes() and libraries:
            headers = [f for part in ("", machine) for f in (main.parent / part).glob("j*.h")]
            return headers, libraries[0]
    return None


class BuildKernel(build_ext):
    def build_extension(self, extension: Extension) -> None:
        found = find_libjpeg_turbo()
        if found:
            # Copied, because no flag puts /usr/include ahead of the folders that conda adds.
            include = Path(self.build_temp, "libjpeg")
            include.mkdir(parents=True, exist_ok=True)
            for header in found[0]:
                shutil.copy(header, include)
            extension.include_dirs, extension.library_dirs = [str(include)], [str(found[1])]
        # A bundled copy gets a name of its own, and needs none of this.
        by_path = sys.platform == "linux" and not os.environ.get("HEADRACE_BUNDLING")
        library = self.shared_libjpeg(extension) if by_path else None
        if library:
            # torchvision 0.15 loads an ancient libjpeg under the system's name, and the dynamic
            # linker would give us that one. Linking to an empty library that is named with the
            # real one's path makes the kernel ask for that file instead.
            source = Path(self.build_temp, "stand_in.c")
            source.parent.mkdir(parents=True, exist_ok=True)
            source.write_text("int headrace_stand_in;\n")
            stand_in = str(source.with_suffix(".so"))
            objects = self.compiler.compile([str(source)], self.build_temp)
            naming = [f"-Wl,-soname,{library}"]
            self.compiler.link_shared_object(objects, stand_in, extra_postargs=naming)
            extension.libraries = ["m"]
            extension.extra_link_args = ["-Wl,--no-as-needed", stand_in]
        for name, header, symbol in OPTIONAL_LIBRARIES:
            if self.has_library(name, header, symbol):
                extension.libraries.append(name)
                extension.define_macros.append((f"HAVE_LIB{name.upper()}", None))
        super().build_extension(extension)

    def has_library(self, name: str, header: str, symbol: str) -> bool:
        source = Path(self.build_temp, f"has_{name}.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(f"#include <{header}>\nvoid *used = (void *){symbol};\n")
        try:
            objects = self.compiler.compile([str(source)], self.build_temp)
            target = str(source.with_suffix(".so"))
            self.compiler.link_shared_object(objects, target, libraries=[name])
        except CCompilerError:
            return False
        return True

    def shared_libjpeg(self, extension: Extension) -> "Path | None":
        """The library's path under its major version, which outlasts updates."""
        if extension.library_dirs:
            link = Path(extension.library_dirs[0], "libjpeg.so")
        else:
            question = [self.compiler.compiler_so[0], "-print-file-name=libjpeg.so"]
            try:
                link = Path(subprocess.check_output(question, text=True).strip())
            except (OSError, subprocess.CalledProcessError):
                return None
        real = link.resolve()
        major = real.with_name(".".join(real.name.split(".")[:3]))
        return major if link.is_absolute() and major.exists() else None


class BuildWithRecipes(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "headrace", "config", "shipped")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree("configs", target)


# Fused multiply-adds round differently, and batches must not depend on the processor.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-trapping-math"]
if sys.version_info >= (3, 9):
    FLAGS.append("-fvisibility=hidden")

KERNEL = Extension(
    "headrace.datasets.decode._kernel",
    sources=sorted(glob("headrace/datasets/decode/kernel/*.c")),
    depends=glob("headrace/datasets/decode/kernel/*.h"),
    libraries=["jpeg", "m"],
    extra_compile_args=FLAGS,
    optional=not os.environ.get("HEADRACE_REQUIRE_KERNEL"),
)

setup(ext_modules=[KERNEL], cmdclass={"build_ext": BuildKernel, "build_py": BuildWithRecipes})
