"""`exclude` leaves paths alone, on either side, and hides no other mismatch."""

import pytest
import torch
from support.training import Net, fresh, state_by_name, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError

pytestmark = pytest.mark.unjudged


def test_an_excluded_layer_keeps_its_weights_and_gets_no_optimizer_state(file):
    portackpt.save(saved := trained(), file)
    (model := Net("ba", seed=9)).b = nn.Linear(4, 2)
    head, target = weights(model.b), fresh(model)
    report = portackpt.restore(target, file, exclude="model/b")
    assert_same((weights(model.a), weights(model.b)), (weights(saved["model"].a), head))
    states = state_by_name(**target)
    assert_same(states["a.weight"], state_by_name(**saved)["a.weight"])
    assert states["b.weight"] == {}
    assert report.missing == report.unexpected == report.mismatched == []


def test_it_names_what_only_one_side_has(file):
    portackpt.save({"model": Net("ac"), "data": {"old": torch.ones(1), "n": 1}}, file)
    target = {"model": Net("ab", seed=9), "data": {"new": 0, "n": 0}}
    portackpt.restore(target, file, exclude=["model/[bc]", "data/old", "data/new"])
    assert_same(
        (weights(target["model"].a), target["data"]), (weights(Net().a), {"new": 0, "n": 1})
    )


def test_it_may_name_nothing_that_the_file_has(file):
    portackpt.save({"a": 1}, file)
    portackpt.restore(target := {"a": 0, "b": 0}, file, exclude="b")
    assert target == {"a": 1, "b": 0}


def test_another_missing_path_beside_it_is_still_an_error(file):
    portackpt.save({"model": Net("ac"), "step": 1}, file)
    with pytest.raises(MismatchError, match="model/b/weight is missing"):
        portackpt.restore({"model": Net("abc"), "step": 0}, file, exclude="model/c")


@pytest.mark.parametrize("exclude", ["old/b", "new/b"])
def test_with_rename_it_takes_either_name(file, exclude):
    portackpt.save({"old": Net()}, file)
    portackpt.restore({"new": (net := Net(seed=9))}, file, rename={"old": "new"}, exclude=exclude)
    assert_same((weights(net.a), weights(net.b)), (weights(Net().a), weights(Net(seed=9).b)))


def test_it_reaches_into_attributes_and_state_dicts(file):
    def build(n):
        run = fresh()
        run["model"].options = {"a": n, "b": n}
        run["scheduler"] = torch.optim.lr_scheduler.StepLR(run["optimizer"], n, gamma=n)
        return run

    portackpt.save(build(1), file)
    exclude = ["model/options/b", "scheduler/gamma"]
    portackpt.restore(target := build(2), file, attributes=True, exclude=exclude)
    assert target["model"].options == {"a": 1, "b": 2}
    assert (target["scheduler"].step_size, target["scheduler"].gamma) == (1, 2)


def test_it_narrows_select(file):
    portackpt.save({"model": Net(), "step": 1}, file)
    target = {"model": Net(seed=9), "step": 0}
    report = portackpt.restore(target, file, select="model", exclude="**/bias")
    assert report.restored == ["model/a/weight", "model/b/weight"]


def test_matching_nothing_and_half_a_tie_are_errors(file):
    net = Net()
    net.b.weight = net.a.weight
    portackpt.save({"model": net}, file)
    with pytest.raises(MismatchError, match=r"nothing matches 'model/x'.* in `exclude`"):
        portackpt.restore({"model": net}, file, exclude="model/x")
    with pytest.raises(MismatchError, match="same tensor; exclude both or neither"):
        portackpt.restore({"model": net}, file, exclude="model/b")
    portackpt.restore({"model": net}, file, exclude=["model/b", "model/a/weight"])


def test_a_rename_to_none_leaves_that_path_as_it_is(file):
    portackpt.save({"model": Net(), "old": {"b": 1, "c": 2}}, file)
    target = {"model": Net(seed=9), "old": {"b": 0}, "new": {"c": 0}}
    portackpt.restore(target, file, rename={"model/b": None, "old": "new", "old/b": None})
    assert_same(weights(target.pop("model")), weights(Net()))
    assert target == {"old": {"b": 1}, "new": {"c": 2}}


def test_an_optimizers_options_or_its_state_can_be_left_alone(file):
    portackpt.save(saved := trained(lr=0.1), file)
    portackpt.restore(target := fresh(lr=0.5), file, exclude="optimizer/param_groups")
    assert target["optimizer"].param_groups[0]["lr"] == 0.5
    assert_same(state_by_name(**target), state_by_name(**saved))
    portackpt.restore(target := fresh(lr=0.5), file, exclude="optimizer/state")
    assert (target["optimizer"].param_groups[0]["lr"], len(target["optimizer"].state)) == (0.1, 0)
