"""A dot and a slash stand for each other wherever a path is taken, as they do in `select`."""

import json

import numpy as np
import pytest
import torch
from support.trees import assert_same
from torch import nn

import portackpt

pytestmark = pytest.mark.unjudged

LAYOUTS = {
    "module": lambda model: model,
    "flat": lambda model: model.state_dict(),
    "nested": lambda model: {name: dict(m.state_dict()) for name, m in model.named_children()},
}
WEIGHT = ["model/0/weight", "model/0.weight", "model.0.weight", "/model.0/weight/"]
LAYER = ["model/0", "model.0"]


@pytest.fixture(params=LAYOUTS)
def model(request, command):
    """It is in run.h5, in each layout in turn."""
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    portackpt.save({"model": LAYOUTS[request.param](model), "step": 1}, "run.h5", fsync=False)
    return model


@pytest.mark.parametrize("path", WEIGHT)
def test_open_finds_a_tensor(model, path):
    weight = model[0].weight.detach()
    with portackpt.open("run.h5") as checkpoint:
        assert path in checkpoint
        assert checkpoint.info(path).shape == (2, 3)
        for found in checkpoint[path], checkpoint.load(path), checkpoint.tensor(path):
            assert torch.equal(found, weight)
        assert np.array_equal(checkpoint.numpy(path, 1), weight[1].numpy())


@pytest.mark.parametrize("path", LAYER)
def test_open_finds_the_keys_that_share_a_step(model, path):
    with portackpt.open("run.h5") as checkpoint:
        assert path in checkpoint
        assert checkpoint.info(path).nbytes == 4 * (6 + 2)
        assert_same(dict(checkpoint.load(path, rebuild=False)), dict(model[0].state_dict()))
        with pytest.raises(portackpt.MismatchError, match="expected a dense tensor"):
            checkpoint.tensor(path)


@pytest.mark.parametrize("path", ["model/0/weigh", "model/2", "model/0/weight/0", "model..0"])
def test_part_of_a_name_finds_nothing(model, command, path):
    with portackpt.open("run.h5") as checkpoint:
        assert path not in checkpoint
    assert "there is nothing at" in command("inspect", "run.h5", path).err


def test_inspect_shows_a_tensor_or_a_step(model, command):
    for path in WEIGHT:
        assert command("inspect", "run.h5", path).rows[1].endswith(" float32[2, 3] cpu 24 B")
    for path in LAYER:
        rows = command("inspect", "run.h5", path).rows
        assert rows[0] == "run.h5: 2 tensors, 32 B"
        assert rows[2:] == ["weight float32[2, 3] cpu 24 B", "bias float32[2] cpu 8 B"]
        entries = json.loads(command("inspect", "--json", "run.h5", path).out)["entries"]
        with portackpt.open("run.h5") as checkpoint:
            assert [checkpoint.info(each["path"]).nbytes for each in entries] == [32, 24, 8]


@pytest.mark.parametrize(("target", "read"), [("out.pt", torch.load), ("out.npz", np.load)])
def test_convert_exports_a_step_as_its_state_dict(model, command, target, read):
    for path in LAYER:
        assert command("convert", "run.h5", target, "--subtree", path).status == 0
        exported = {key: torch.as_tensor(value) for key, value in read(target).items()}
        assert_same(exported, dict(model[0].state_dict()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_diff_names_a_change_by_a_path_that_both_files_know(model, command, layout):
    model[0].weight.data[0, 0] += 1
    portackpt.save({"model": LAYOUTS[layout](model), "step": 1}, "next.h5", fsync=False)
    change, _ = command("diff", "--values", "run.h5", "next.h5").rows
    assert change.replace(".", "/").startswith("changed model/0/weight: 1 of 6 elements differ")


def test_a_key_that_extends_another_key_lies_under_their_step(command):
    layer = {"weight": torch.ones(2), "weight.absmax": torch.ones(1)}
    portackpt.save({f"0.{key}": value for key, value in layer.items()}, "flat.h5")
    portackpt.save({"0": layer}, "nested.h5")
    with portackpt.open("flat.h5") as checkpoint:
        assert_same(checkpoint["0"], layer)
        assert "0/weight/absmax" in checkpoint
    assert command("diff", "--values", "flat.h5", "nested.h5").rows == ["no differences"]
