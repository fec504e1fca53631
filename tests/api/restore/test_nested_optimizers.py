"""Optimizers inside optimizers, and other state that is kept for each parameter."""

import copy

import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend
from support.training import Net, batch, state_by_name, train
from support.trees import assert_same

import portackpt


def resume(run, file, **options):
    return run.resumed(file, **options)


class Delegating(torch.optim.Optimizer):
    """Skips `super().__init__`, and shares its inner optimizer's groups."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.01)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.defaults = self.inner.defaults

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


class Stateless(Delegating):
    """Its own `state` is a decoy, as in timm's Lookahead."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state = {}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Forwarding(Delegating):
    """Has only properties, as what `Accelerator.prepare` returns."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.01)

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Outer(torch.optim.Optimizer):
    """Has state of its own, and an Adam on the same groups that its state dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"pull": 0.1})
        self.inner = torch.optim.Adam(self.param_groups, lr=0.01)
        self.param_groups = self.inner.param_groups
        self.defaults.update(self.inner.defaults)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for group in self.param_groups:
            for parameter in group["params"]:
                anchor = self.state[parameter].setdefault("anchor", parameter.clone())
                parameter.lerp_(anchor, group["pull"])

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


def plain(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


class Wrapped(Run):
    def __init__(self, order, seed, make):
        model = Net(order, seed)
        self.tree = {"model": model, "optimizer": make(model.parameters())}

    def step(self, number):
        model, optimizer = self.tree.values()
        # This reaches the inner optimizer only while the two share their groups.
        optimizer.param_groups[0]["lr"] *= 0.9
        return descend(optimizer, model(batch(number)).pow(2).mean())


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("make", [Outer, Delegating, Stateless, Forwarding])
def test_an_optimizer_around_another_continues(file, make, order):
    expected = Wrapped.saved(file, make=make)
    assert in_fresh_process(resume, Wrapped, file, order=order, make=make) == expected


@pytest.mark.parametrize(("saver", "resumer"), [(Forwarding, plain), (plain, Forwarding)])
def test_a_wrapper_that_only_forwards_can_be_added_or_dropped(file, saver, resumer):
    expected = Wrapped.saved(file, make=saver)
    assert in_fresh_process(resume, Wrapped, file, make=resumer) == expected


class Averaged(Run):
    def __init__(self, order, seed):
        model = Net(order, seed)
        averages = {p: p.detach().clone() for p in model.parameters()}
        self.tree = {"model": model, "optimizer": plain(model.parameters()), "averages": averages}

    def step(self, number):
        model, optimizer, averages = self.tree.values()
        for parameter in model.parameters():
            averages[parameter].lerp_(parameter.detach(), 0.1)
        return descend(optimizer, model(batch(number)).pow(2).mean())

    def outcome(self):
        averages = self.tree["averages"]
        assert len(averages) == 4
        return {name: averages[p] for name, p in self.tree["model"].named_parameters()}


def test_values_that_are_keyed_by_parameter_follow_their_parameters(file):
    expected = Averaged.saved(file)
    assert in_fresh_process(resume, Averaged, file) == expected


def test_numbers_that_are_keyed_by_parameter_follow_their_parameters(file):
    model, other = Net("ab"), Net("ba", seed=9)
    rates = {p: float(number) for number, p in enumerate(model.parameters())}
    portackpt.save({"model": model, "rates": rates}, file)
    target = {"model": other, "rates": dict.fromkeys(other.parameters(), -1.0)}
    portackpt.restore(target, file)
    assert len(target["rates"]) == 4
    for name, parameter in model.named_parameters():
        assert target["rates"][other.get_parameter(name)] == rates[parameter]


class Shadows:
    def __init__(self, model):
        self.shadows = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows = copy.deepcopy(state["shadows"])


def shadowed(order, seed):
    model = Net(order, seed)
    return {"model": model, "ema": Shadows(model)}


def test_a_list_with_a_tensor_for_each_parameter_is_refused_once_their_order_has_changed(file):
    portackpt.save(shadowed("ab", 0), file)
    with pytest.raises(
        portackpt.MismatchError, match=r"ema.* is matched to parameters only by position"
    ):
        portackpt.restore(shadowed("ba", 9), file)


def test_such_a_list_needs_no_warning_while_the_order_is_the_same(file):
    saved, target = shadowed("ab", 0), shadowed("ab", 9)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert_same(target["ema"].shadows, saved["ema"].shadows)


class Learner:
    def __init__(self, parameters):
        self.optimizer = plain(parameters)


def test_an_optimizer_in_a_modules_helper_object_is_matched_by_path(file):
    model, other = Net("ab"), Net("ba", seed=9)
    model.learner, other.learner = Learner(model.parameters()), Learner(other.parameters())
    train(model, model.learner.optimizer)
    portackpt.save({"model": model}, file)
    optimizer = other.learner.optimizer
    portackpt.restore({"model": other}, file)
    assert other.learner.optimizer is optimizer
    assert_same(state_by_name(other, optimizer), state_by_name(model, model.learner.optimizer))
