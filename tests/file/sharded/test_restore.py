"""`restore` into plain objects, from what torch.distributed.checkpoint made of their state."""

import pytest
import torch
from support.sharding import save
from support.training import Net, assert_same_training, fresh, train, trained
from support.trees import assert_same
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import portackpt
from portackpt.__main__ import main

pytestmark = pytest.mark.unjudged


def by_name(tree, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return dict(zip(tree, get_state_dict(*tree.values(), options=options), strict=True))


def grouped(tree, rates=(0.1, 0.01)):
    layers = tree["model"].a, tree["model"].b
    groups = [{"params": x.parameters(), "lr": lr} for x, lr in zip(layers, rates, strict=True)]
    return {**tree, "optimizer": torch.optim.AdamW(groups)}


def assert_continues(target, source):
    for tree in (target, source):
        train(*tree.values(), steps=range(3, 5))
    assert_same_training(target, source)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD])
def test_dotted_names_find_their_parameters_in_a_reordered_model(directory, make, flat):
    source, target = trained(make=make, lr=0.05), fresh(make=make)
    save({"app": by_name(source, flat)}, directory)
    portackpt.restore({"app": target}, directory)
    assert_continues(target, source)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("rates", [(0.1, 0.01), (0.1, 0.1)])
def test_each_group_gets_its_options(directory, flat, rates):
    source, target = grouped({"model": Net()}, rates), grouped(fresh(), (1, 2))
    train(*source.values())
    save(by_name(source, flat), directory)
    portackpt.restore(target, directory)
    assert_continues(target, source)


def test_flat_options_that_differ_do_not_fit_one_group(directory):
    source = grouped({"model": Net()})
    save(by_name(source, flat=True), directory)
    with pytest.raises(portackpt.MismatchError, match="param_groups"):
        portackpt.restore(fresh(make=torch.optim.AdamW), directory)


def test_two_models_with_the_same_names_keep_their_own_state(directory):
    sources = {"g": trained(Net(seed=1)), "d": trained(Net(seed=2))}
    save({name: by_name(tree) for name, tree in sources.items()}, directory)
    targets = {"d": fresh(), "g": fresh()}
    portackpt.restore(targets, directory)
    for name, source in sources.items():
        assert_continues(targets[name], source)


def test_an_optimizer_saved_by_position_is_matched_so(directory):
    source, target = trained(), fresh(Net(seed=9))
    save(source, directory)
    with pytest.warns(portackpt.PortackptWarning, match="position"):
        portackpt.restore(target, directory)
    assert_continues(target, source)


def test_a_scheduler_gets_its_integer_keys_back(directory):
    source, target = (
        torch.optim.lr_scheduler.MultiStepLR(fresh()["optimizer"], milestones)
        for milestones in ([2, 4, 4], [30])
    )
    save({"scheduler": source}, directory)
    portackpt.restore({"scheduler": target}, directory)
    assert_same(target.milestones, source.milestones)


class Holder:
    def __init__(self, tree):
        self.tree = tree

    def state_dict(self):
        return {name: each.state_dict() for name, each in self.tree.items()} | {"cache": {}}

    def load_state_dict(self, state):
        assert state["cache"] == {}
        for name, each in self.tree.items():
            each.load_state_dict(state[name])


@pytest.mark.parametrize("merged", [False, True])
def test_a_stateful_object_gets_its_positions_and_empty_dicts_back(directory, file, merged):
    source, target = trained(), fresh(Net(seed=9))
    save({"app": Holder(source)}, directory)
    assert main(["convert", str(directory), str(file)]) == 0
    with pytest.warns(portackpt.PortackptWarning, match="position"):
        portackpt.restore({"app": Holder(target)}, file if merged else directory)
    assert_continues(target, source)


def test_load_shows_what_flattening_loses(directory):
    save({"table": {1: "a"}, "empty": {}, "list": [{}, {"a": 1}], "kept": ({1: {}},)}, directory)
    expected = {"table": {"1": "a"}, "list": [None, {"a": 1}], "kept": ({1: {}},)}
    assert_same(portackpt.load(directory), expected)


def test_integer_keys_and_empty_dicts_of_the_target_are_matched(directory):
    source, target = (
        {"heads": {1: Net(seed=seed), -2: Net(seed=seed + 1)}, "cache": {}} for seed in (0, 5)
    )
    save({"heads": {n: net.state_dict() for n, net in source["heads"].items()}}, directory)
    portackpt.restore(target, directory)
    for key, net in source["heads"].items():
        assert_same(target["heads"][key].state_dict(), net.state_dict())
