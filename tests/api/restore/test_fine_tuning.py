"""`rename`, `select` and `strict=False`."""

import pytest
import torch
from support.training import Net, assert_same_training, fresh, state_by_name, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError


def classifier(body="body", head="head", classes=4, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.add_module(body, Net(seed=seed))
    model.add_module(head, nn.Linear(4, classes))
    return model


def assert_only_the_body_is_restored(target, tree, head_before):
    (body, head), optimizer = target["model"], target["optimizer"]
    assert_same_training(
        {"model": body, "optimizer": optimizer}, {**tree, "model": tree["model"][0]}
    )
    assert_same(weights(head), head_before)
    assert state_by_name(head, optimizer) == {"bias": {}, "weight": {}}
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("built", "options"),
    [
        ({"classes": 7}, {"strict": False}),
        ({"head": "new"}, {"strict": False}),
        ({}, {"select": ["model/body", "optimizer"]}),
        ({"classes": 7}, {"select": ["model/body", "optimizer"]}),
        ({"head": "new"}, {"select": ["model/b*", "optimizer"]}),
        ({}, {"rename": {"model/head": "model/old"}, "strict": False}),
        (
            {"body": "trunk", "classes": 7},
            {"rename": {"model/body": "model/trunk"}, "select": ["model/body", "optimizer"]},
        ),
    ],
)
def test_a_new_head_stays_fresh_and_so_does_its_state(file, built, options):
    tree = trained(classifier(), lr=0.25)
    portackpt.save(tree, file)
    target = fresh(classifier(**built, seed=9))
    head_before = weights(target["model"][1])
    portackpt.restore(target, file, **options)
    assert_only_the_body_is_restored(target, tree, head_before)


def test_the_report_lists_what_was_skipped(file):
    portackpt.save({"model": classifier()}, file)
    model = classifier(head="new")
    model.body.b = nn.Linear(4, 5, bias=False)
    report = portackpt.restore({"model": model}, file, strict=False)
    assert report.restored == ["model/body/a/weight", "model/body/a/bias"]
    assert report.missing == ["model/new/weight", "model/new/bias"]
    assert report.unexpected == ["model/body/b/bias", "model/head/weight", "model/head/bias"]
    assert report.mismatched == ["model/body/b/weight"]


@pytest.mark.parametrize(
    "rename",
    [
        {"model/body": "model/trunk", "model/head": "model/out"},
        {"model.body": "model.trunk", "model/head/": "/model/out"},
        lambda path: path.replace("body", "trunk").replace("head", "out"),
    ],
)
def test_optimizer_state_follows_renames(file, rename):
    tree = trained(classifier())
    portackpt.save(tree, file)
    target = fresh(classifier("trunk", "out", seed=9))
    report = portackpt.restore(target, file, rename=rename)
    assert report.renamed["model/body/a/bias"] == "model/trunk/a/bias"
    assert_same(target["optimizer"].state_dict(), tree["optimizer"].state_dict())
    assert_same(*(list(t["model"].parameters()) for t in (target, tree)))


def test_two_layers_can_trade_names(file):
    tree = trained()
    portackpt.save(tree, file)
    target = fresh()
    portackpt.restore(target, file, rename={"model/a": "model/b", "model/b": "model/a"})
    assert_same_training({**target, "model": target["model"].a}, {**tree, "model": tree["model"].b})


def test_a_model_can_move_up_or_down_the_tree(file):
    tree = trained()
    portackpt.save(tree, file)
    model = Net(seed=9)
    portackpt.restore(model, file, select="model", rename={"model": ""})
    assert_same(weights(model), weights(tree["model"]))
    target = fresh(nn.ModuleDict({"inner": Net(seed=9)}))
    report = portackpt.restore(target, file, rename={"model": "model/inner"})
    assert_same_training({**target, "model": target["model"].inner}, tree)
    assert report.differences == []
    portackpt.save(tree["model"].state_dict(), file)
    target = {"net": Net(seed=9)}
    portackpt.restore(target, file, rename={"": "net"})
    assert_same(weights(target["net"]), weights(tree["model"]))


def test_prefixes_match_whole_components_also_in_flat_keys(file):
    portackpt.save({"layer1.w": torch.ones(1), "layer10.w": torch.full((1,), 2.0)}, file)
    target = {"first": {"w": torch.zeros(1)}, "layer10": {"w": torch.zeros(1)}}
    portackpt.restore(target, file, rename={"layer1": "first"})
    assert (target["first"]["w"].item(), target["layer10"]["w"].item()) == (1, 2)


def test_the_optimizer_alone_can_be_selected(file):
    tree = trained()
    portackpt.save(tree, file)
    target = fresh()
    before = weights(target["model"])
    portackpt.restore(target, file, select="optimizer")
    assert_same(weights(target["model"]), before)
    assert_same(state_by_name(**target), state_by_name(**tree))


def test_state_can_be_selected_without_the_options(file):
    tree = trained(lr=0.25)
    portackpt.save(tree, file)
    target = fresh(lr=0.5)
    portackpt.restore(target, file, select=["model", "optimizer/state"])
    assert_same_training(target, tree)
    assert target["optimizer"].param_groups[0]["lr"] == 0.5


def test_select_reaches_into_plain_values(file):
    portackpt.save({"config": {"rate": 1, "size": 2}}, file)
    target = {"config": {"rate": 0, "size": 0}}
    portackpt.restore(target, file, select="config/rate")
    assert target == {"config": {"rate": 1, "size": 0}}


def test_what_is_missing_inside_the_selection_is_still_an_error(file):
    portackpt.save(classifier(), file)
    model = classifier()
    model.body.c = nn.Linear(1, 1)
    with pytest.raises(MismatchError, match="body/c/weight is missing"):
        portackpt.restore(model, file, select="body")


@pytest.mark.parametrize("options", [{"select": ["a", "bb"]}, {"rename": {"bb": "b"}}])
def test_an_entry_that_matches_nothing_is_an_error(file, options):
    portackpt.save(Net(), file)
    with pytest.raises(MismatchError, match=f"nothing matches 'bb'.* in `{next(iter(options))}`"):
        portackpt.restore(Net(), file, strict=False, **options)


def test_two_tensors_cannot_be_renamed_to_one_path(file):
    portackpt.save(Net(), file)
    with pytest.raises(MismatchError, match="sends both a/weight and b/weight to b/weight"):
        portackpt.restore(Net(), file, rename={"a": "b"}, strict=False)


@pytest.mark.parametrize("part", ["param_groups/0/lr", "state/model/a/bias/exp_avg"])
def test_select_cannot_split_options_or_a_parameters_state(file, part):
    portackpt.save(trained(), file)
    with pytest.raises(MismatchError, match="`select` names only a part of optimizer/"):
        portackpt.restore(fresh(), file, select=["model", f"optimizer/{part}"])
