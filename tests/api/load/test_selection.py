import collections

import pytest
import torch
from support.trees import assert_same, round_trip
from torch import nn

import portackpt


class Untrusted:
    pass


@pytest.fixture
def model():
    return nn.ModuleDict({"layer1": nn.Linear(2, 2), "layer10": nn.BatchNorm1d(2)})


def test_a_selected_object_is_rebuilt_and_the_rest_needs_no_trust(model):
    tree = {"model": model, "other": Untrusted(), "step": 3}
    assert_same(round_trip(tree, select=["step", "model"]), {"model": model, "step": 3})


def test_a_partly_selected_object_is_a_dict(model):
    assert_same(round_trip(model, select="layer1"), {"layer1": model.layer1})


def test_globs_match_within_and_across_components(model):
    biases = {name: {"bias": layer.bias} for name, layer in model.items()}
    for glob in ("**/bias", "model/*/bias", "*/layer1*/b?a[r-t]"):
        assert_same(round_trip({"model": model}, select=glob), {"model": biases})


def test_a_part_of_a_state_dict_is_a_state_dict(model):
    flat = round_trip(model.state_dict(), select="layer10")
    nested = round_trip(model, select="layer10", rebuild=False)
    for part in (flat, nested):
        assert type(part) is collections.OrderedDict
        assert list(part) == [key for key in model.state_dict() if key.startswith("layer10.")]
        assert part._metadata["layer10"] == {"version": 2}


def test_the_selected_items_of_a_sequence_are_keyed_by_index():
    base = torch.rand(3)
    tree = {"items": [base, "b", base.detach()], "keyed": {(1, 2): "x", 7: "y"}}
    loaded = round_trip(tree, select=["items/2", "keyed/@=*"])
    assert_same(loaded, {"items": {2: base}, "keyed": {(1, 2): "x"}})


def test_one_path_of_a_tie_can_be_selected():
    weight = nn.Parameter(torch.rand(3))
    assert_same(round_trip({"a": weight, "b": weight}, select="b"), {"b": weight})


def test_a_selected_optimizer_brings_its_parameters(model):
    optimizer = torch.optim.SGD(model.parameters())
    loaded = round_trip({"model": model, "optimizer": optimizer}, select="optimizer")
    assert_same(loaded, {"optimizer": optimizer})


def test_an_entry_that_matches_nothing_is_an_error(model):
    with pytest.raises(portackpt.MismatchError, match=r"'layer' \(did you mean layer1\?\) in `sel"):
        round_trip(model, select=["layer1", "layer"])
    with pytest.raises(portackpt.MismatchError, match="`select` is empty"):
        round_trip(model, select=[])


def test_only_the_first_of_many_entries_that_match_nothing_are_named(model):
    with pytest.raises(portackpt.MismatchError, match=r"'x4' and 2,995 more in `select`"):
        round_trip(model, select=[f"x{n}" for n in range(3000)])
