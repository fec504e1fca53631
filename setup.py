"""Builds the extension. Everything else about the package is in pyproject.toml."""

import re
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

CSRC = Path("csrc")
LAYERS = ("hdf5", "io", "checkpoint", "python")

version = re.search(r'"(.+)"', (CSRC / "include/portackpt/version.hpp").read_text())[1]
ParallelCompile("PORTACKPT_BUILD_JOBS").install()
setup(
    version=version,
    ext_modules=[
        Pybind11Extension(
            "portackpt._core",
            sorted(str(path) for layer in LAYERS for path in (CSRC / layer).glob("*.cpp")),
            depends=sorted(str(path) for path in CSRC.rglob("*.hpp")),
            include_dirs=[str(CSRC), str(CSRC / "include")],
            cxx_std=17,
            extra_compile_args=["-O2", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ],
)
