"""The `portackpt` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path


def cmake_dir() -> Path:
    """A wheel carries the C++ library inside the package; a checkout has it beside it."""
    package = Path(__file__).resolve().parent
    carried = package / "_native"
    return (carried if carried.is_dir() else package.parent) / "cmake" / "from_source"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="portackpt", description="Portable checkpoints in HDF5.")
    parser.add_argument(
        "--cmake-dir",
        action="store_true",
        help="print the folder to give CMake as portackpt_DIR, for find_package(portackpt)",
    )
    if not parser.parse_args(arguments).cmake_dir:
        parser.error("nothing to do; pass --cmake-dir")
    print(cmake_dir())
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
