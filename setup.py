"""Builds the extension. Everything else about the package is in pyproject.toml."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CSRC = Path("csrc")
LAYERS = ("hdf5", "io", "codec", "checkpoint", "resolve", "python")
FLAGS_FILE = Path("cmake/flags.cmake")
FLAGS = dict(re.findall(r"(?m)^set\(portackpt_(\w+) (.+)\)", FLAGS_FILE.read_text()))
IS_MSVC = sysconfig.get_platform().startswith("win")


def is_stale(object_file, source):
    """Whether a file that the compiler read for this object has changed since."""
    rule = Path(object_file).with_suffix(".d")
    try:
        built = Path(object_file).stat().st_mtime
        listed = re.findall(r"(?:\\ |[^\s\\])+", rule.read_text().partition(": ")[2])
        inputs = [__file__, FLAGS_FILE, source, *(name.replace("\\ ", " ") for name in listed)]
        return any(Path(name).stat().st_mtime >= built for name in inputs)
    except FileNotFoundError:
        return True


class BuildExtension(build_ext):
    def finalize_options(self):
        super().finalize_options()
        # An editable install would compile in a new temporary folder each time.
        self.build_temp = f"build/{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


class BuildPackage(build_py):
    """Adds the C++ library as sources, which suit any compiler, ABI and target."""

    def run(self):
        super().run()
        if self.editable_mode:
            return
        native = Path(self.build_lib, "portackpt", "_native")
        shutil.rmtree(native, ignore_errors=True)
        shutil.copytree(CSRC, native / CSRC, ignore=shutil.ignore_patterns("python", "tests"))
        shutil.copytree("cmake", native / "cmake")
        shutil.copy("CMakeLists.txt", native)


def raise_macos_target():
    """pybind11, Python's own build and conda may each ask for one that is too old."""
    name = "MACOSX_DEPLOYMENT_TARGET"
    given = os.environ.get(name) or str(sysconfig.get_config_var(name) or 0)
    os.environ[name] = max(given, FLAGS["oldest_macos"], key=lambda v: [*map(int, v.split("."))])


if sys.platform == "darwin":
    raise_macos_target()
ParallelCompile("PORTACKPT_BUILD_JOBS", needs_recompile=is_stale).install()
setup(
    version=re.search(r'"(.+)"', (CSRC / "include/portackpt/version.hpp").read_text())[1],
    cmdclass={"build_ext": BuildExtension, "build_py": BuildPackage},
    ext_modules=[
        Pybind11Extension(
            "portackpt._core",
            sorted(path.as_posix() for layer in LAYERS for path in (CSRC / layer).glob("*.cpp")),
            depends=sorted(path.as_posix() for path in CSRC.rglob("*.hpp")),
            include_dirs=[str(CSRC), str(CSRC / "include")],
            cxx_std=int(FLAGS["cxx_standard"]),
            extra_compile_args=[
                *(f"-D{definition}" for definition in FLAGS["definitions"].split()),
                *([] if IS_MSVC else ["-O2", "-pthread", "-MD"]),
            ],
            extra_link_args=[] if IS_MSVC else ["-pthread"],
        )
    ],
)
