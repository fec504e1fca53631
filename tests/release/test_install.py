import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from native.builds import ROOT, run
from native.consuming import assert_serves_a_project
from release import distributions

WAYS = {
    "sdist": distributions.make_sdist,
    "wheel": distributions.make_wheel,
    "git": distributions.make_git_url,
}


def modules_in(package):
    return {path.relative_to(package) for path in package.rglob("*.py*") if path.suffix != ".pyc"}


def install(programs, distribution):
    """The names of the packages that pip fetched, for the build as well."""
    pip = [programs / "pip", "install", "--no-compile"]
    # First, as users are told to, so that they get the build of torch that they want.
    run(*pip, f"torch=={torch.__version__.partition('+')[0]}")
    log = subprocess.check_output([*pip, "-v", distribution], stderr=subprocess.STDOUT, text=True)
    installed = " ".join(re.findall(r"Successfully installed (.+)", log))
    return {package.rpartition("-")[0] for package in installed.split()}


@pytest.mark.parametrize("way", WAYS)
def test_the_readme_the_command_and_cmake_work_in_a_new_environment(
    way, tmp_path, file, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH")
    programs = tmp_path / "environment/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    distribution, path = WAYS[way](tmp_path), os.environ["PATH"]
    if way == "wheel":
        monkeypatch.setenv("PATH", str(programs))
        assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang"]))
    fetched = install(programs, distribution)
    assert "torch" not in fetched
    assert ("pybind11" in fetched) == (way != "wheel")
    [package] = programs.parent.glob("lib/*/site-packages/portackpt")
    assert modules_in(package) == modules_in(ROOT / "portackpt")

    work = tmp_path / "work"
    work.mkdir()
    example = "".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()))
    run(programs / "python", "-W", "error::UserWarning", "-c", example, folder=work)

    command = programs / "portackpt"
    assert "model/0/weight" in json.dumps(
        json.loads(run(command, "inspect", "--json", work / "run.h5"))
    )
    run(command, "verify", work / "run.h5")
    run(command, "convert", work / "run.h5", work / "run.pt")
    assert torch.load(work / "run.pt", weights_only=False)["model"]["0.weight"].shape == (8, 8)

    folder = run(command, "--cmake-dir").strip()
    assert folder.startswith(str(package))
    monkeypatch.setenv("PATH", path)
    assert_serves_a_project(tmp_path, file, portackpt_DIR=folder, WANTED_VERSION="0.1")
