"""The paths under which h5py finds the state of modules and optimizers."""

import h5py
import pytest
import torch
from torch import nn

import portackpt


def datasets(group, prefix=""):
    found = {}
    for name, child in group.items():
        if name == ".position" or not name.startswith("."):
            is_group = isinstance(child, h5py.Group)
            found |= datasets(child, f"{prefix}{name}/") if is_group else {prefix + name: child[()]}
    return found


def as_h5py_sees(tree, file):
    portackpt.save(tree, file)
    with h5py.File(file) as theirs:
        return datasets(theirs)


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return optimizer


def two_layers():
    return nn.ModuleDict({"b": nn.Linear(2, 2), "a": nn.Linear(2, 2)})


def test_a_modules_paths_are_its_state_dict_keys_and_its_plain_tensors(file):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model[0].hidden = (torch.rand(2), {"c": torch.rand(2)})
    model.favourites = [model[0].weight]
    expected = {key.replace(".", "/"): value for key, value in model.state_dict().items()}
    expected |= {"0/hidden/0": model[0].hidden[0], "0/hidden/1/c": model[0].hidden[1]["c"]}
    seen = as_h5py_sees(model, file)
    assert {k: v.tolist() for k, v in seen.items()} == {k: v.tolist() for k, v in expected.items()}


def test_optimizer_state_lies_under_the_path_of_its_parameter(file):
    model = two_layers()
    adam = stepped(torch.optim.Adam(model.parameters(), lr=0.25))
    seen = as_h5py_sees({"optimizer": adam, "model": model}, file)
    for name, parameter in model.named_parameters():
        for key, value in adam.state[parameter].items():
            path = f"optimizer/state/model/{name.replace('.', '/')}/{key}"
            assert seen[path].tolist() == value.tolist()
    assert seen["optimizer/param_groups/0/lr"] == 0.25
    assert seen["optimizer/param_groups/0/params/1"] == b"model/b/bias"


def test_a_tied_parameter_is_stored_once_with_its_state_under_its_smallest_path(file):
    model = two_layers()
    model.a.weight = model.b.weight
    adam = stepped(torch.optim.Adam(model.parameters()))
    seen = as_h5py_sees({"model": model, "optimizer": adam}, file)
    assert [p for p in seen if p.endswith("weight/step")] == ["optimizer/state/model/a/weight/step"]
    with h5py.File(file) as theirs:
        assert theirs["model/a/weight"] == theirs["model/b/weight"]


def test_parameters_are_found_in_a_model_that_is_saved_as_its_state_dict(file):
    model = two_layers()
    adam = stepped(torch.optim.Adam(model.parameters()))
    seen = as_h5py_sees({"model": model.state_dict(), "optimizer": adam}, file)
    assert seen["optimizer/state/model/a.bias/step"] == 1


def test_an_optimizer_without_its_model_uses_the_names_of_its_parameters(file):
    adam = stepped(torch.optim.Adam(two_layers().named_parameters()))
    assert as_h5py_sees(adam, file)["state/a/bias/step"] == 1


def test_an_optimizer_without_its_model_or_names_warns_and_uses_positions(file):
    adam = stepped(torch.optim.Adam(two_layers().parameters()))
    with pytest.warns(portackpt.PortackptWarning, match="4 of the parameters .* by position"):
        assert as_h5py_sees(adam, file)["state/.position/3/step"] == 1
