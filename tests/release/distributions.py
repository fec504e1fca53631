"""What a user installs, made from a copy of the checkout that holds nothing built."""

import os
import shutil
import sys
from pathlib import Path

from native.builds import ROOT, run

_BUILT = (
    ".venv",
    ".git",
    ".*_cache",
    ".hypothesis",
    "build",
    "dist",
    "*.egg-info",
    "*.so",
    "*.pyc",
)


def copy_checkout(folder):
    return shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(*_BUILT))


def make_sdist(folder):
    source = copy_checkout(folder)
    script = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    run(sys.executable, "-c", script, folder=source)
    shutil.rmtree(source)
    [sdist] = folder.glob("*.tar.gz")
    return sdist


def make_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, make_sdist(folder))
    [wheel] = folder.glob("*.whl")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    run(sys.executable, "-m", "auditwheel", "repair", "-w", folder / "repaired", wheel, PATH=path)
    [repaired] = folder.glob("repaired/*manylinux*.whl")
    print(f"{repaired.name}, {repaired.stat().st_size:,} bytes")
    return repaired


def make_git_url(folder):
    source = copy_checkout(folder)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--message", "Everything")
    return f"git+{source.as_uri()}"
