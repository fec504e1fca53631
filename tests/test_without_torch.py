"""NumPy trees need no torch: not where it is absent, and not where it is merely installed."""

import argparse
import importlib.metadata
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from packaging.requirements import Requirement
from torch import nn

import portackpt
from portackpt._tools.convert.api import convert

pytestmark = pytest.mark.unjudged

PRELUDE = """
import datetime, pathlib, pickle, sys
import ml_dtypes
import numpy as np
import portackpt
from portackpt.__main__ import main

def tree(seed):
    random = np.random.default_rng(seed)
    weight = random.normal(size=(300, 40)).astype("f4")
    return {
        "model": {"0.weight": weight, "0.bias": np.full(3, seed), "tied": weight},
        "others": [np.asfortranarray(weight[:9]), weight[0].astype(ml_dtypes.bfloat16)],
        "plain": (seed, 0.5, "text", None, b"x", np.float32(seed), datetime.date(2020, 1, 1)),
    }

def assert_equal(found, wanted):
    assert type(found) is type(wanted), (found, wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, (list, tuple)):
        for pair in zip(found, wanted, strict=True):
            assert_equal(*pair)
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()
    else:
        assert found == wanted, (found, wanted)
"""

EVERY_OPERATION = """
saved = tree(1)
portackpt.save(saved, "run.h5", metadata={"loss": 0.5})
portackpt.save_async(saved, "async.h5").result()
with portackpt.Writer("written.h5") as writer:
    for key, value in saved.items():
        writer.add(key, value)
for name in "run.h5", "async.h5", "written.h5":
    portackpt.verify(name)
    assert_equal(portackpt.load(name), saved)
loaded = portackpt.load("run.h5", device="cpu", select="model")["model"]
assert loaded["tied"] is loaded["0.weight"]

portackpt.restore(target := tree(2), "run.h5")
assert_equal(target, saved)
assert_equal(copy := portackpt.clone(saved), saved)
assert not np.shares_memory(copy["model"]["tied"], saved["model"]["tied"])
assert_equal(portackpt.move(copy, "cpu"), saved)

with portackpt.open("run.h5") as checkpoint:
    assert checkpoint.metadata == {"loss": 0.5}
    assert checkpoint.info("model/0/weight").shape == (300, 40)
    assert_equal(checkpoint["plain"], saved["plain"])
    assert_equal(checkpoint.numpy("model/tied", 7), saved["model"]["tied"][7])
    assert "ndarray float32[300, 40]" in repr(checkpoint)

with portackpt.CheckpointManager("steps", keep_last=1, keep_best=1) as manager:
    for step in range(3):
        manager.save(step, tree(step), metric=step)
assert manager.steps() == [0, 2]
assert manager.restore_latest(target) == 2
assert_equal(target, tree(2))

assert main(["inspect", "run.h5"]) == main(["inspect", "--json", "run.h5"]) == 0
assert main(["verify", "run.h5"]) == main(["diff", "async.h5", "written.h5"]) == 0
assert main(["diff", "run.h5", manager.path(2)]) == 1
names = ["run.h5", "a.h5", "b.safetensors", "c.npz", "d.safetensors.index.json", "e.h5"]
for source, destination in zip(names, names[1:]):
    assert main(["convert", source, destination]) == 0
assert_equal(portackpt.load("e.h5", arrays="numpy")["model.0.weight"], saved["model"]["tied"])
assert "torch" not in sys.modules
"""


def run(python, code):
    """In the working directory, and blind to this process's search path."""
    program = PRELUDE + textwrap.dedent(code)
    command = [python, "-I", "-W", "error::UserWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def requirements_of(name):
    """All that pip would install for a distribution, but for torch."""
    found = set()
    for each in map(Requirement, importlib.metadata.requires(name) or ()):
        if each.name != "torch" and (not each.marker or each.marker.evaluate({"extra": ""})):
            found |= {each.name, *requirements_of(each.name)}
    return found


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """That of a new environment, with links to the package and its other dependencies."""
    if os.name == "nt":
        pytest.skip("needs symbolic links")
    prefix = tmp_path_factory.mktemp("environment")
    venv.create(prefix, symlinks=True)
    [packages] = prefix.glob("lib/*/site-packages")
    homes = {"portackpt": Path(portackpt.__file__).parent}
    for distribution in map(importlib.metadata.distribution, requirements_of("portackpt")):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        homes |= {top: distribution.locate_file(top) for top in tops}
    for name, home in homes.items():
        (packages / name).symlink_to(home)
    run(prefix / "bin/python", "import importlib.util as u; assert u.find_spec('torch') is None")
    return prefix / "bin/python"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_numpy_trees_go_through_every_operation(python):
    run(python, EVERY_OPERATION)


def test_they_do_not_import_a_torch_that_is_installed():
    run(sys.executable, EVERY_OPERATION)


def as_numpy(value):
    if isinstance(value, dict):
        return type(value)((key, as_numpy(each)) for key, each in value.items())
    if isinstance(value, (list, tuple)):
        return type(value)(map(as_numpy, value))
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def trained():
    """A run after one step, which is also in run.h5."""
    model = nn.Sequential(nn.Linear(40, 50), nn.BatchNorm1d(50), nn.ReLU())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    model(torch.randn(4, 40)).sum().backward()
    optimizer.step()
    scheduler.step()
    tree = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": portackpt.RNG()}
    portackpt.save(tree, "run.h5")
    return tree


def test_a_run_that_torch_saved_is_read_as_numpy_arrays(python, trained):
    wanted = {key: as_numpy(value.state_dict()) for key, value in trained.items() if key != "rng"}
    generator = torch.get_rng_state().numpy()
    code = """
        found = portackpt.load("run.h5", arrays="numpy", rebuild=False)
        found["rng"] = found["rng"].state_dict()
        pathlib.Path("found").write_bytes(pickle.dumps(found))
    """
    run(python, code)
    found = pickle.loads(Path("found").read_bytes())
    np.testing.assert_equal(found.pop("rng")["torch"], generator)
    np.testing.assert_equal(found, wanted)
    assert found["model"]["0.weight"].dtype == np.float32


def test_conversions_give_the_bytes_that_they_give_with_torch(python, trained):
    portackpt.save({**trained, "settings": argparse.Namespace(lr=1)}, "run.h5", metadata={"a": 1})
    safetensors.torch.save_file({"w": torch.randn(4, 3).bfloat16()}, "in.safetensors")
    np.savez("in.npz", f=np.ones((3, 4), order="F"), empty=np.ones((0, 2)), text=np.array(["a"]))
    ways = [("run.h5", "h5")] + [
        (source, end)
        for source in ("run.h5", "in.safetensors", "in.npz")
        for end in ("safetensors", "npz")
    ]
    commands = [["convert", source, f"{source}.{end}"] for source, end in ways]
    run(python, f"assert not any(map(main, {commands}))")
    for _, source, destination in commands:
        without = Path(shutil.move(destination, "without"))
        convert(source, destination)
        assert without.read_bytes() == Path(destination).read_bytes(), destination


NEEDS_TORCH = {
    "tensors": "portackpt.load('run.h5', rebuild=False)",
    "objects": "portackpt.load('run.h5')",
    "objects of arrays": "portackpt.load('run.h5', arrays='numpy')",
    "arrays as tensors": "portackpt.load('arrays.h5', arrays='torch')",
    "an item": "portackpt.open('run.h5')['model/0/weight']",
    "a slice": "portackpt.open('run.h5').tensor('model/0/weight')",
    "load to a device": "portackpt.load('arrays.h5', device='cuda:0')",
    "clone to a device": "portackpt.clone(tree(1), device='cuda:0')",
    "move to a device": "portackpt.move(tree(1), 'cuda:0')",
    "distributed": "portackpt.distributed",
    "huggingface": "portackpt.huggingface",
    "lightning": "portackpt.lightning",
    "importing distributed": "import portackpt.distributed",
}


@pytest.mark.parametrize("statement", NEEDS_TORCH.values(), ids=NEEDS_TORCH)
def test_what_needs_torch_says_so_in_one_line(python, trained, statement):
    portackpt.save({"w": np.ones(3)}, "arrays.h5")
    code = f"""
        try:
            {statement}
        except (portackpt.Error, ImportError) as error:
            print(error)
    """
    [line] = run(python, code).stdout.splitlines()
    assert "needs torch, which is not installed; install it" in line


def test_writing_a_torch_file_says_that_it_needs_torch(python, trained):
    [line] = run(python, "assert main(['convert', 'run.h5', 'out.pt']) == 2").stderr.splitlines()
    assert "a torch file needs torch, which is not installed; install it" in line
    assert os.listdir() == ["run.h5"]


def test_torchs_files_are_read_without_it(python):
    tree = {"model": nn.Linear(2, 3), "lr": 0.1}
    torch.save(tree, "new.pt")
    torch.save(tree, "old.pt", _use_new_zipfile_serialization=False)
    code = f"""
        for name in "new.pt", "old.pt":
            found = portackpt.load(name, arrays="numpy")
            assert found["model"]["weight"].tolist() == {tree["model"].weight.tolist()}
            assert main(["convert", name, "out.h5"]) == 0
    """
    run(python, code)


def test_tensors_become_numpy_arrays_where_nobody_can_ask_for_that(python):
    portackpt.save({"w": torch.ones(3)}, "run.h5", metadata={"loss": torch.tensor(0.5)})
    code = """
        portackpt.restore(target := {"w": np.zeros(3, "f4")}, "run.h5")
        assert_equal(target, {"w": np.ones(3, "f4")})
        assert_equal(portackpt.open("run.h5").metadata, {"loss": np.array(0.5, "f4")})
    """
    run(python, code)
