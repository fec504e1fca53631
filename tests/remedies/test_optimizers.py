"""Following the remedy of a message about state that is kept by parameter restores it."""

import pytest
import torch
from support.training import Net, assert_same_training, fresh, state_by_name, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, PortackptWarning

pytestmark = pytest.mark.unjudged

A, B = torch.arange(4.0), torch.ones(4)


def test_a_part_of_a_parameters_state_is_selected_whole_or_loaded(file):
    portackpt.save(run := trained(), file)
    target, path = fresh(), "optimizer/state/model/a/weight"
    with pytest.raises(MismatchError, match=r"select all of it, or read that part with `load`"):
        portackpt.restore(target, file, select=f"{path}/exp_avg")
    portackpt.restore(target, file, select=path)
    expected = state_by_name(**run)["a.weight"]
    assert_same(state_by_name(**target)["a.weight"], expected)
    loaded = portackpt.load(file, select=f"{path}/exp_avg")
    assert_same(
        loaded["optimizer"]["state"]["model"]["a"]["weight"]["exp_avg"], expected["exp_avg"]
    )


def test_lbfgs_is_given_the_saved_order_or_left_out(file):
    portackpt.save(run := trained(make=torch.optim.LBFGS, max_iter=2), file)
    target = fresh(make=torch.optim.LBFGS)
    with pytest.raises(MismatchError, match="in that order, or leave the optimizer out of the"):
        portackpt.restore(target, file)
    model = target["model"]
    portackpt.restore({"model": model}, file)
    assert_same(weights(model), weights(run["model"]))
    target["optimizer"] = torch.optim.LBFGS([*model.a.parameters(), *model.b.parameters()])
    portackpt.restore(target, file)
    assert_same_training(target, run)


def test_an_optimizer_is_restored_beside_a_model_that_may_keep_its_weights(file):
    portackpt.save(run := trained(), file)
    target = fresh()
    before = weights(target["model"])
    with pytest.raises(MismatchError, match="the model in the target too, and `select` only"):
        portackpt.restore({"optimizer": target["optimizer"]}, file)
    portackpt.restore(target, file, select="optimizer")
    assert_same(state_by_name(**target), state_by_name(**run))
    assert_same(weights(target["model"]), before)
    portackpt.restore(target, file)
    assert_same_training(target, run)


class Trainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize(
    "hide",
    [
        lambda run: {"trainer": Trainer(**run)},
        lambda run: {key: part.state_dict() for key, part in run.items()},
    ],
)
def test_an_optimizer_that_is_saved_itself_is_matched_by_path(file, hide):
    run, target = trained(), fresh()
    portackpt.save(hidden := hide(run), file)
    extra = {"trainer": Trainer(**target)} if "trainer" in hidden else {}
    with pytest.raises(MismatchError, match=r"parameters in the saved order; .* later, save the"):
        portackpt.restore(extra or target, file)
    as_saved = fresh(Net(seed=9))
    with pytest.warns(PortackptWarning, match="save the optimizer itself beside its model"):
        portackpt.restore({"trainer": Trainer(**as_saved)} if extra else as_saved, file)
    portackpt.save(as_saved, file)
    portackpt.restore(target, file)
    assert_same_training(target, run)


def test_rename_reaches_a_model_that_is_taken_out_of_its_trainer(file):
    run = trained(nn.Sequential(nn.Linear(4, 4)))
    portackpt.save({"trainer": Trainer(**run)}, file)
    target = fresh(nn.ModuleDict({"body": nn.Linear(4, 4)}))
    rename = {"trainer/model/0": "trainer/model/body"}
    with pytest.raises(MismatchError, match="object's model and its other parts in the target"):
        portackpt.restore({"trainer": Trainer(**target)}, file, rename=rename)
    with pytest.warns(PortackptWarning, match="by position"):
        portackpt.restore({"trainer": target}, file, rename=rename)
    assert_same(weights(target["model"].body), weights(run["model"][0]))
    assert_same(*(each["optimizer"].state_dict()["state"] for each in (target, run)))


def test_a_state_dict_in_the_target_gives_way_to_its_object(file):
    def scheduler():
        return torch.optim.lr_scheduler.StepLR(fresh()["optimizer"], 2)

    portackpt.save({"scheduler": {**scheduler().state_dict(), "last_epoch": 7}}, file)
    with pytest.raises(MismatchError, match="put the object itself in the target"):
        portackpt.restore({"scheduler": scheduler().state_dict()}, file)
    portackpt.restore({"scheduler": (itself := scheduler())}, file)
    assert itself.last_epoch == 7


def test_a_dict_by_parameter_follows_the_model_in_the_tree(file):
    def tree(model, scale):
        return {"model": model, "average": {p: p.detach() * scale for p in model.parameters()}}

    saved, target = tree(Net(), 2), tree(Net("ba", seed=9), 0)
    portackpt.save(saved, file)
    with pytest.warns(PortackptWarning, match="save and restore the model too"):
        portackpt.restore({"average": target["average"]}, file)
    portackpt.restore(target, file)
    assert all(torch.equal(value, 2 * key) for key, value in target["average"].items())


def test_a_dict_by_name_follows_layers_that_a_list_does_not(file):
    def tree(model, scale, hold):
        pairs = {name: p.detach() * scale for name, p in model.named_parameters()}
        return {"model": model, "average": hold(pairs)}

    portackpt.save(tree(Net(), 2, lambda pairs: [*pairs.values()]), file)
    with pytest.raises(MismatchError, match="in a dict by name"):
        portackpt.restore(tree(Net("ba"), 0, lambda pairs: [*pairs.values()]), file)
    portackpt.save(tree(Net(), 2, dict), file)
    portackpt.restore(target := tree(Net("ba", seed=9), 0, dict), file)
    assert_same(target["average"], tree(target["model"], 2, dict)["average"])


class KeepsAList(torch.optim.Adam):
    def state_dict(self):
        return {**super().state_dict(), "slow": [A, B]}


def test_an_optimizers_other_state_follows_its_parameter_in_state(file):
    portackpt.save(trained(make=KeepsAList), file)
    with pytest.raises(MismatchError, match="keep all its tensors in `state`"):
        portackpt.restore(fresh(make=KeepsAList), file)
    run, target = trained(), fresh()
    for parameter, state in run["optimizer"].state.items():
        state["slow"] = 2 * parameter.detach()
    portackpt.save(run, file)
    portackpt.restore(target, file)
    assert_same_training(target, run)
