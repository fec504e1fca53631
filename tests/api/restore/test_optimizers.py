import copy

import pytest
import torch
from support.training import (
    Net,
    assert_same_training,
    batch,
    fresh,
    state_by_name,
    train,
    trained,
    weights,
)
from support.trees import assert_same
from torch import nn, optim

import portackpt
from portackpt import MismatchError, PortackptWarning


def grouped(model, order, rates=(0.1, 0.2)):
    groups = [
        {"params": getattr(model, n).parameters(), "lr": r}
        for n, r in zip(order, rates, strict=False)
    ]
    optimizer = optim.Adam(groups)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def run(tree):
    train(tree["model"], tree["optimizer"], after_step=lambda _: tree["scheduler"].step())
    return tree


def test_a_group_that_was_added_in_training_is_named_and_load_rebuilds_it(file):
    model = Net()
    optimizer = optim.Adam(model.a.parameters())
    optimizer.add_param_group({"params": model.b.parameters(), "lr": 0.5})
    train(model, optimizer)
    portackpt.save({"model": model, "optimizer": optimizer}, file)
    other = Net()
    with pytest.raises(MismatchError, match=r"param_groups/1 has \[model/b/weight, model/b/bias\]"):
        portackpt.restore({"model": other, "optimizer": optim.Adam(other.a.parameters())}, file)
    loaded = portackpt.load(file, trusted=[Net])
    assert_same(loaded["optimizer"].state_dict(), optimizer.state_dict())


def test_groups_in_another_order_are_refused_or_else_followed_by_path(file):
    tree = run(grouped(Net(), "ab"))
    portackpt.save(tree, file)
    target = grouped(Net(seed=9), "ba", rates=(0.7, 0.8))
    with pytest.raises(MismatchError, match=r"param_groups/0 has \[model/a/weight, model/a/bias\]"):
        portackpt.restore(target, file)
    report = portackpt.restore(target, file, strict=False)
    assert [d.path for d in report.differences] == [f"optimizer/param_groups/{n}" for n in (0, 1)]
    assert_same_training(run(target), run(tree))


def test_float32_state_of_float16_parameters_stays_float32(file):
    tree = trained()
    tree["model"].half()
    portackpt.save(tree, file)
    target = fresh(Net("ba").half())
    portackpt.restore(target, file)
    assert_same_training(target, tree)
    assert target["optimizer"].state[target["model"].a.weight]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("make", [optim.AdamW, optim.NAdam, optim.Adafactor])
@pytest.mark.parametrize(
    ("before", "after"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_state_follows_its_model_to_another_dtype_as_in_torch(file, make, before, after):
    def build(dtype):
        model = nn.Linear(3, 2, dtype=dtype)
        return {"model": model, "optimizer": make(model.parameters())}

    def step(tree):
        tree["model"](torch.ones(3, dtype=tree["model"].bias.dtype)).square().sum().backward()
        tree["optimizer"].step()

    saved, target, expected = build(before), build(after), build(after)
    step(saved)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    for name, each in expected.items():
        each.load_state_dict(saved[name].state_dict())
    step(target)
    step(expected)
    torch.testing.assert_close(target["model"].weight, expected["model"].weight)


def test_the_history_of_lbfgs_follows_its_model_to_float64(file):
    def build(dtype):
        model = nn.Linear(3, 2, dtype=dtype)
        return {"model": model, "optimizer": optim.LBFGS(model.parameters(), 0.01, max_iter=3)}

    def step(tree):
        def loss():
            tree["optimizer"].zero_grad()
            result = sum(p.pow(4).sum() for p in tree["model"].parameters())
            result.backward()
            return result

        tree["optimizer"].step(loss)

    saved, target = build(torch.float32), build(torch.float64)
    step(saved)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    step(saved)
    step(target)
    torch.testing.assert_close(target["model"].weight.float(), saved["model"].weight)


def test_state_that_the_models_new_dtype_cannot_hold_is_refused(file):
    tree = trained()
    tree["optimizer"].state[tree["model"].a.weight]["exp_avg_sq"].fill_(1e6)
    portackpt.save(tree, file)
    with pytest.raises(MismatchError, match=r"a/weight/exp_avg_sq.*float16 cannot hold"):
        portackpt.restore(fresh(Net().half()), file)


class Logged(optim.Adam):
    def load_state_dict(self, state):
        self.loaded = len(state["state"])
        super().load_state_dict(state)


def test_an_overridden_load_state_dict_runs_and_state_still_keeps_its_dtype(file):
    tree = trained(make=Logged)
    tree["model"].half()
    portackpt.save(tree, file)
    target = fresh(Net("ba").half(), make=Logged)
    portackpt.restore(target, file)
    assert target["optimizer"].loaded == 4
    assert_same_training(target, tree)


def test_an_optimizers_load_hooks_run(file):
    portackpt.save(trained(lr=0.25), file)
    target, seen = fresh(), []
    optimizer = target["optimizer"]
    optimizer.register_load_state_dict_pre_hook(lambda _, s: s["param_groups"][0].update(eps=0.5))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.param_groups[0]["lr"]))
    portackpt.restore(target, file)
    assert (seen, optimizer.param_groups[0]["eps"]) == ([0.25], 0.5)


def test_state_takes_its_parameters_memory_format(file):
    conv = nn.Conv2d(3, 4, 2)
    optimizer = optim.Adam(conv.parameters())
    conv(torch.randn(1, 3, 3, 3)).sum().backward()
    optimizer.step()
    portackpt.save({"model": conv, "optimizer": optimizer}, file)
    target = fresh(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last))
    portackpt.restore(target, file)
    moment = target["optimizer"].state[target["model"].weight]["exp_avg"]
    assert moment.stride() == target["model"].weight.stride() != conv.weight.stride()
    assert torch.equal(moment, optimizer.state[conv.weight]["exp_avg"])


def test_how_the_step_runs_stays_the_targets(file):
    portackpt.save(trained(fused=True, lr=0.25), file)
    target = fresh(foreach=True)
    portackpt.restore(target, file)
    group = target["optimizer"].param_groups[0]
    assert (group["fused"], group["foreach"], group["lr"]) == (None, True, 0.25)


def test_a_learning_rate_that_the_caller_holds_is_replaced_by_another_tensor(file):
    portackpt.save(trained(lr=torch.tensor(0.25)), file)
    rate = torch.tensor(0.5)
    target = fresh(lr=rate)
    portackpt.restore(target, file)
    assert_same(target["optimizer"].param_groups[0]["lr"], torch.tensor(0.25))
    assert rate.item() == 0.5


def test_state_that_the_file_lacks_is_dropped(file):
    portackpt.save(fresh(), file)
    target = trained()
    portackpt.restore(target, file)
    assert not target["optimizer"].state


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.filterwarnings("ignore:.*matched by position")
def test_another_algorithm_is_refused(file, flat):
    tree = trained(make=optim.RMSprop)
    portackpt.save({name: part.state_dict() if flat else part for name, part in tree.items()}, file)
    with pytest.raises(
        MismatchError, match=r"optimizer is .* in the file but a torch.optim.Adam in"
    ):
        portackpt.restore(fresh(), file)


@pytest.mark.parametrize("flat", [False, True])
def test_another_scheduler_is_refused(file, flat):
    optimizer = fresh()["optimizer"]
    saved = optim.lr_scheduler.StepLR(optimizer, 2)
    portackpt.save({"scheduler": saved.state_dict() if flat else saved, "step": 1}, file)
    target = {"scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 5), "step": 0}
    with pytest.raises(MismatchError, match=r"StepLR in the file|scheduler/T_max is missing"):
        portackpt.restore(target, file)


def tied(names, tie=True):
    model = Net(names)
    if tie:
        model.a.weight = model.b.weight
    return model


def test_a_tied_parameters_state_matches_through_any_of_its_paths(file):
    tree = trained(tied("ba"))
    portackpt.save(tree, file)
    with portackpt.open(file) as checkpoint:
        assert "optimizer/state/model/a/weight/exp_avg" in checkpoint
    target = fresh(Net("b"))
    portackpt.restore(target, file, strict=False)
    assert_same(*(t["optimizer"].state[t["model"].b.weight] for t in (target, tree)))


def test_parameters_that_are_no_longer_tied_each_get_their_own_state(file):
    tree = trained(tied("ab"))
    portackpt.save(tree, file)
    target = fresh()
    portackpt.restore(target, file)
    one, other = (target["optimizer"].state[getattr(target["model"], n).weight] for n in "ab")
    assert_same(one, tree["optimizer"].state[tree["model"].a.weight])
    assert_same(other, one)
    assert all(one[key].data_ptr() != other[key].data_ptr() for key in one)


def flattened(tree):
    return {name: part.state_dict() for name, part in tree.items()}


def test_a_plain_state_dict_is_matched_by_position_with_a_warning(file):
    tree = trained()
    portackpt.save(flattened(tree), file)
    target = fresh(Net(seed=9))
    with pytest.warns(PortackptWarning, match="matched by position"):
        portackpt.restore(target, file)
    assert_same_training(target, tree)


@pytest.mark.filterwarnings("ignore:.*matched by position")
def test_positional_state_has_its_shapes_checked(file):
    portackpt.save(flattened(trained()), file)
    model = Net()
    target = {"model": model, "optimizer": optim.Adam(list(model.parameters())[::-1])}
    with pytest.raises(
        MismatchError, match=r"is for float32\[4, 4\] in the file but for float32\[4\]"
    ):
        portackpt.restore(target, file)
    assert not target["optimizer"].state


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
@pytest.mark.parametrize("target_has_names", [False, True])
def test_a_plain_state_dict_with_names_is_matched_by_them(file, wrap, target_has_names):
    model = Net()
    tree = {"model": wrap(model), "optimizer": optim.Adam(wrap(model).named_parameters())}
    train(model, tree["optimizer"])
    portackpt.save(flattened(tree), file)
    other = Net("ba", seed=9)
    members = other.named_parameters() if target_has_names else other.parameters()
    target = {"model": other, "optimizer": optim.Adam(members)}
    portackpt.restore(target, file)
    assert_same_training(target, {**tree, "model": model})


def test_an_optimizer_without_its_model_goes_by_names_else_by_position(file):
    model, other = Net(), Net("ba")
    optimizer, own = (optim.Adam(m.named_parameters()) for m in (model, other))
    train(model, optimizer)
    portackpt.save(optimizer, file)
    portackpt.restore(own, file)
    assert_same(state_by_name(other, own), state_by_name(model, optimizer))

    tree, target = trained(), fresh(Net())
    with pytest.warns(PortackptWarning, match="only by position"):
        portackpt.save(tree["optimizer"], file)
    with pytest.warns(PortackptWarning, match="matched by position"):
        portackpt.restore(target["optimizer"], file)
    assert_same(target["optimizer"].state_dict(), tree["optimizer"].state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_state_that_has_paths_is_never_matched_by_position(file, strict):
    tree = trained()
    portackpt.save(tree, file)
    with pytest.raises(MismatchError, match="put the model in the target"):
        portackpt.restore({"optimizer": fresh()["optimizer"]}, file, strict=strict)
    model = Net("ba")
    named = optim.Adam(model.named_parameters())
    portackpt.restore({"optimizer": named}, file, strict=strict)
    assert_same(state_by_name(model, named), state_by_name(**tree))


def test_a_parameter_outside_the_tree_does_not_disturb_the_others(file):
    def make(order):
        model, temperature = Net(order), nn.Parameter(torch.ones(()))
        members = [*model.parameters(), temperature]
        return {
            "model": model,
            "optimizer": optim.Adam(members[:: 1 if order == "ab" else -1]),
        }, temperature

    (tree, saved), (target, own) = make("ab"), make("ba")
    train(*tree.values(), loss_of=lambda model, step: model(batch(step)).sum() * saved)
    with pytest.warns(PortackptWarning, match="1 of the parameters"):
        portackpt.save(tree, file)
    with pytest.warns(PortackptWarning, match="matched by position"):
        portackpt.restore(target, file)
    assert_same_training(target, tree)
    assert_same(target["optimizer"].state[own], tree["optimizer"].state[saved])


@pytest.mark.filterwarnings("ignore:.*matched by position")
@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_state_from_an_older_torch_is_upgraded(file, make):
    """Before 1.12, `step` was an int, most options did not exist, and keys were addresses."""
    tree = trained(make=make)
    old = copy.deepcopy(tree["optimizer"].state_dict())
    old["state"] = {1000 - key: {**s, "step": int(s["step"])} for key, s in old["state"].items()}
    [group] = old["param_groups"]
    group["params"] = [1000 - key for key in group["params"]]
    for option in (
        "maximize",
        "foreach",
        "capturable",
        "differentiable",
        "fused",
        "decoupled_weight_decay",
    ):
        group.pop(option, None)
    portackpt.save({"model": dict(tree["model"].state_dict()), "optimizer": old}, file)
    target = fresh(Net(seed=9), make=make, maximize=True)
    portackpt.restore(target, file)
    for each in (tree, target):
        train(*each.values())
    assert_same_training(target, tree)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_sparse_gradients_continue(file, name):
    def built():
        options = {"momentum": 0.9} if name == "SGD" else {}
        return fresh(nn.Embedding(9, 3, sparse=True), getattr(torch.optim, name), **options)

    def stepped(tree, steps):
        train(*tree.values(), steps=steps, loss_of=lambda m, n: m(torch.tensor([n, 2])).sum())
        return weights(tree["model"])

    saved, target = built(), built()
    stepped(saved, range(2))
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert_same(stepped(target, range(2, 4)), stepped(saved, range(2, 4)))


def test_a_scheduler_for_another_number_of_groups_is_refused_without_its_optimizer(file):
    def scheduler(*rates):
        groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": rate} for rate in rates]
        return torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD(groups), 5)

    portackpt.save(scheduler(0.1), file)
    target = scheduler(0.5, 0.7)
    with pytest.raises(MismatchError, match="for 1 parameter groups in the file but for 2"):
        portackpt.restore(target, file)
    portackpt.restore(target, file, strict=False)
    assert target.base_lrs == [0.1, 0.7]
