"""Builds CMake projects and runs what comes out."""

import os
import subprocess
from pathlib import Path

from support.outside import need_program

ROOT = Path(__file__).parents[2]


def run(*command, status=0, folder=None, **environment):
    """What the command printed: its output, or its errors if it is meant to fail."""
    done = subprocess.run(
        [str(part) for part in command],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stderr if status else done.stdout


def build(source, folder, *, targets=(), **settings):
    cmake = need_program("cmake")
    run(cmake, "-S", source, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items()))
    run(cmake, "--build", folder, *(["--target", *targets] if targets else []))
    return folder


def build_library(name, **settings):
    """In the checkout, so that the next run only builds what has changed."""
    options = {"PORTACKPT_BUILD_TESTS": "ON", "PORTACKPT_WERROR": "ON", **settings}
    return build(ROOT, ROOT / "build" / name, **options)
