"""`rebuild=False`."""

import collections
import dataclasses
import enum

import pytest
import torch
from support.trees import assert_same, round_trip
from torch import nn

import portackpt


class Net(nn.Module):
    _version = 7

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.twin = self.head
        self.wiring = torch.randperm(3)
        self.activation = lambda x: x.relu()
        self.register_buffer("cache", torch.ones(2), persistent=False)

    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def training_run():
    model = Net()
    groups = [{"params": model.head.parameters(), "lr": 0.5}, {"params": model.norm.parameters()}]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    model.head(torch.rand(3)).sum().backward()
    optimizer.step()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_objects_come_back_as_torchs_own_state_dicts_with_no_trust():
    run = training_run()
    loaded, fresh = round_trip(run, rebuild=False), training_run()
    for name, each in run.items():
        assert_same(loaded[name], each.state_dict())
        fresh[name].load_state_dict(loaded[name])
        assert_same(fresh[name].state_dict(), each.state_dict())
    assert (fresh["model"].loaded_version, fresh["model"].calls) == (7, 3)


def test_a_saved_state_dict_keeps_its_metadata():
    state = Net().state_dict()
    assert round_trip(state)._metadata == state._metadata


def test_an_optimizer_saved_alone_gives_its_state_dict():
    optimizer = training_run()["optimizer"]
    with pytest.warns(portackpt.PortackptWarning, match="by position"):
        assert_same(round_trip(optimizer, rebuild=False), optimizer.state_dict())


def test_keys_that_a_hook_adds_or_renames_come_back():
    def rename(module, state, prefix, metadata):
        state[f"{prefix}packed.weight"] = state.pop(f"{prefix}weight")
        state[f"{prefix}bias.scale"] = torch.ones(1)
        metadata["note"] = "packed"

    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_state_dict_post_hook(rename)
    with pytest.warns(
        portackpt.PortackptWarning, match="0/bias/scale is saved, but `restore` will not"
    ):
        assert_same(round_trip(model, rebuild=False), model.state_dict())


class Split(enum.Enum):
    TRAIN = "train"


class Name(str):
    pass


class Options(dict):
    pass


@dataclasses.dataclass(frozen=True)
class Size:
    width: int


Pair = collections.namedtuple("Pair", "left right")


def test_classes_that_are_not_trusted_come_back_as_plain_data():
    options = Options(a=1)
    options.source = "file"
    tree = [Size(3), Split.TRAIN, Name("x"), Pair(1, 2), options, Size]
    plain = [{"width": 3}, "train", "x", (1, 2), {"a": 1}, f"{__name__}.Size"]
    assert_same(round_trip(tree, rebuild=False), plain)
    assert_same(round_trip(tree[:2], rebuild=False, trusted=[Size, Split]), tree[:2])


def test_such_classes_may_be_keys_and_members_of_sets():
    tree = [{Split.TRAIN: 1, Size(3): 2}, {Split.TRAIN}, {Size(3)}]
    plain = [{"train": 1, "@=Size(3)": 2}, {"train"}, [{"width": 3}]]
    assert_same(round_trip(tree, rebuild=False), plain)
