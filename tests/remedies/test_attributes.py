"""Following the error about a module's attribute restores it."""

import ast

import pytest
import torch
from support.training import Net, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, PortackptWarning

pytestmark = pytest.mark.unjudged

VALUES = torch.arange(4.0)
ABSENT = object()


class Helper:
    def __init__(self, values):
        self.values = values


class Counter(Helper):
    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def holding(value):
    model = nn.Linear(2, 2)
    if value is not ABSENT:
        model.held = value
    return model


def layer(bias):
    model = nn.Linear(1, 4)
    model.bias.data.copy_(bias)
    return model


def values_in(held):
    held = held[0] if isinstance(held, list) else held
    if isinstance(held, Helper):
        return held.values
    return held.bias.data if isinstance(held, nn.Module) else torch.as_tensor(held)


ZEROS = torch.zeros(4)
ROOM, TAKE = "pass attributes=True to create it", "pass attributes=True"
BUILD, TRUST = "build it in the target first", "pass its class in `trusted`"
FORM = "build it in the target as it was saved"
ATTRIBUTES = {"attributes": True}


@pytest.mark.parametrize(
    ("saved", "own", "remedy", "mended", "options"),
    [
        (VALUES, ABSENT, ROOM, ZEROS, {}),
        (VALUES, ABSENT, ROOM, None, {}),
        (VALUES, ABSENT, TAKE, ABSENT, ATTRIBUTES),
        (VALUES.numpy(), ABSENT, TAKE, ABSENT, ATTRIBUTES),
        (VALUES, ZEROS[:2], TAKE, ZEROS[:2], ATTRIBUTES),
        (VALUES, 0.0, TAKE, 0.0, ATTRIBUTES),
        ([VALUES, ZEROS], [ZEROS], TAKE, [ZEROS], ATTRIBUTES),
        ([VALUES], 0.0, TAKE, 0.0, ATTRIBUTES),
        ([VALUES], ZEROS, TAKE, ZEROS, ATTRIBUTES),
        (VALUES, [ZEROS], TAKE, [ZEROS], ATTRIBUTES),
        (VALUES, Helper(ZEROS), TAKE, Helper(ZEROS), ATTRIBUTES),
        (VALUES, ZEROS.long(), FORM, None, {}),
        (VALUES, ZEROS.long(), FORM, ZEROS, {}),
        ([layer(VALUES)], [layer(ZEROS)], TAKE, [layer(ZEROS)], ATTRIBUTES),
        ([layer(VALUES)], None, BUILD, [layer(ZEROS)], ATTRIBUTES),
        ([layer(VALUES)], ABSENT, BUILD, [layer(ZEROS)], ATTRIBUTES),
        (Helper(VALUES), None, BUILD, Helper(ZEROS), {}),
        (Helper(VALUES), None, TRUST, None, {"trusted": [Helper]}),
        (Helper(VALUES), ABSENT, ROOM, Helper(ZEROS), {}),
        (Helper(VALUES), ABSENT, TAKE, ABSENT, {**ATTRIBUTES, "trusted": [Helper]}),
        (Helper(VALUES), Helper.__new__(Helper), ROOM, Helper(None), {}),
        (Helper(VALUES), Helper.__new__(Helper), TAKE, Helper.__new__(Helper), ATTRIBUTES),
        (Counter(VALUES), ABSENT, BUILD, Counter(ZEROS), {}),
        (Counter(VALUES), None, f"{BUILD},", Counter(ZEROS), {}),
    ],
)
def test_an_attribute_is_restored_as_advised(file, saved, own, remedy, mended, options):
    portackpt.save(holding(saved), file)
    with pytest.raises(MismatchError, match=rf"{remedy}.*skip .* with exclude=\['held") as error:
        portackpt.restore(holding(own), file)
    advised = ast.literal_eval(str(error.value).rpartition("exclude=")[2])
    assert portackpt.restore(holding(own), file, exclude=advised).restored[:2] == ["weight", "bias"]
    portackpt.restore(target := holding(mended), file, **options)
    assert_same(values_in(target.held), VALUES)


def test_an_object_that_refers_back_to_its_module_is_restored_beside_it(file):
    def tree(values):
        model = holding(Counter(values))
        model.held.model = model
        return {"model": model, "counter": model.held}

    portackpt.save({"model": tree(VALUES)["model"]}, file)
    with pytest.raises(MismatchError, match="a key of its own, next to the module"):
        portackpt.restore({"model": tree(ZEROS)["model"]}, file)
    portackpt.save(tree(VALUES), file)
    portackpt.restore(target := tree(ZEROS), file)
    assert_same(target["counter"].values, VALUES)


class MakesUpAKey(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.layer, self.scale = Net(), scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "scale"] = torch.tensor(self.scale)


class TakesItBack(MakesUpAKey):
    def _load_from_state_dict(self, state, prefix, *_):
        self.scale = state[prefix + "scale"].item()


class HasABuffer(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.layer = Net()
        self.register_buffer("scale", torch.tensor(scale))


@pytest.mark.parametrize("mended", [TakesItBack, HasABuffer])
def test_a_key_that_nothing_loaded_is_restored_once_the_module_is_mended(file, mended):
    remedy = "_load_from_state_dict that loads this key, or register it as a buffer"
    with pytest.warns(PortackptWarning, match=remedy):
        portackpt.save(saved := MakesUpAKey(2.0), file)
    with pytest.raises(MismatchError, match=remedy):
        portackpt.restore(MakesUpAKey(0.0), file)
    portackpt.restore(target := mended(0.0), file)
    assert_same(weights(target), weights(saved))
    portackpt.save(target, file)
