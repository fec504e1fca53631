"""What was saved restores into an object that the same code built."""

import argparse
import collections
import functools
import random

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend
from support.training import Net, batch, state_by_name, train, weights
from support.trees import assert_same, round_trip
from torch import nn

import portackpt


def resume(run, file):
    return run.resumed(file)


class Temperature(Run):
    """As in soft actor-critic: a leaf tensor that is no Parameter, with its own optimizer."""

    def __init__(self, order, seed):
        model = Net(order, seed)
        model.log_alpha = torch.zeros(1, requires_grad=True)
        model.opt = torch.optim.Adam([model.log_alpha], lr=0.1)
        self.tree = {"model": model}

    def step(self, number):
        model = self.tree["model"]
        assert model.opt.param_groups[0]["params"][0] is model.log_alpha
        return descend(model.opt, (model.log_alpha.exp() * model(batch(number))).pow(2).mean())

    def outcome(self):
        return {**super().outcome(), "log_alpha": self.tree["model"].log_alpha}


def test_an_optimizer_of_a_plain_tensor_attribute_continues(file):
    expected = Temperature.saved(file)
    assert in_fresh_process(resume, Temperature, file) == expected


class Centering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.detach().mean(0)
        return x - self.centre


class Centred(Run):
    def __init__(self, order, seed):
        model = nn.Sequential(Centering(), Net(order, seed))
        self.tree = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(self, number):
        model, optimizer = self.tree.values()
        return descend(optimizer, model(batch(number)).pow(2).mean())


def test_a_run_with_a_buffer_that_is_set_on_first_use_continues(file):
    expected = Centred.saved(file)
    assert in_fresh_process(resume, Centred, file) == expected


@pytest.mark.parametrize(
    "form", [lambda module: module, nn.Module.state_dict], ids=["live", "dict"]
)
def test_a_buffer_that_is_none_in_the_target_is_created(file, form):
    saved, target = Centering(), Centering()
    saved(batch(0))
    portackpt.save({"model": form(saved)}, file)
    report = portackpt.restore({"model": target}, file)
    assert_same(dict(target.named_buffers()), {"centre": saved.centre})
    assert "model/centre" in report.restored


def test_an_empty_tensor_in_the_tree_takes_the_saved_shape(file):
    seen, memory = torch.randn(7, 4), torch.empty(0, 4)
    portackpt.save({"memory": seen}, file)
    target = {"memory": memory}
    portackpt.restore(target, file)
    assert target["memory"] is memory
    assert_same(memory, seen)


def test_an_empty_buffer_takes_the_saved_shape(file):
    saved, target = Centering(), Centering()
    saved.centre = torch.randn(7, 4)
    target.centre = memory = torch.empty(0, 4)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert target.centre is memory
    assert_same(memory, saved.centre)


def csr(entries):
    return (torch.arange(1.0, 17) * (torch.arange(16) < entries)).view(4, 4).to_sparse_csr()


def in_the_tree(graph):
    return {"model": Net(), "graph": graph}, graph


def on_numpys_memory(graph):
    """Its parts cannot be resized."""
    parts = graph.crow_indices(), graph.col_indices(), graph.values()
    # Slices, since an older torch refuses the strides of NumPy's empty arrays.
    borrowed = (torch.from_numpy(np.resize(part.numpy(), 16))[: len(part)] for part in parts)
    return in_the_tree(torch.sparse_csr_tensor(*borrowed, graph.shape, check_invariants=True))


def under_a_load_hook(graph):
    model = Net()
    model.register_buffer("graph", graph)
    model.register_load_state_dict_pre_hook(lambda *arguments: None)
    return {"model": model}, graph


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("place", [in_the_tree, on_numpys_memory, under_a_load_hook])
class TestCsrTensor:
    @pytest.mark.parametrize(("entries", "options"), [(0, {}), (2, {"attributes": True})])
    def test_takes_the_entries_that_it_gained(self, file, place, entries, options):
        portackpt.save(place(csr(9))[0], file)
        target, graph = place(csr(entries))
        portackpt.restore(target, file, **options)
        assert_same(graph, csr(9))

    def test_is_never_the_cause_of_a_partial_restore(self, file, place):
        portackpt.save(place(csr(9))[0], file)
        target, graph = place(csr(2))
        nn.init.zeros_(target["model"].a.weight)
        try:
            portackpt.restore(target, file)
            weight, entries = Net().a.weight, 9
        except portackpt.MismatchError:
            weight, entries = torch.zeros(4, 4), 2
        assert torch.equal(target["model"].a.weight, weight)
        assert_same(graph, csr(entries))


class Sized(nn.Module):
    def __new__(cls, width):
        return super().__new__(cls)

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)


@pytest.mark.parametrize(
    "copied",
    [lambda module: round_trip(module, trusted=[Sized]), portackpt.clone],
    ids=["load", "clone"],
)
def test_a_module_whose_new_needs_an_argument_is_rebuilt(copied):
    module = Sized(4)
    assert_same(copied(module), module)


def draws():
    return [random.random(), random.gauss(0, 1), np.random.normal(), torch.rand(1).item()]


def draws_after_loading(file):
    portackpt.RNG().load_state_dict(portackpt.load(file, rebuild=False)["rng"])
    return draws()


def test_an_rng_takes_the_plain_form_of_its_own_state(file):
    draws()  # leaves a spare normal value in Python's stream and in NumPy's
    portackpt.save({"rng": portackpt.RNG()}, file)
    assert in_fresh_process(draws_after_loading, file) == draws()


def partly_frozen(order):
    model = Net(order)
    model.a.requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def train_on(tree):
    train(*tree.values(), steps=range(3, 6))
    return weights(tree["model"]), state_by_name(*tree.values())


def resume_without_frozen(file, order):
    tree = partly_frozen(order)
    portackpt.restore(tree, file, strict=False)
    return train_on(tree)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_excluded_frozen_parameters_that_the_optimizer_lists_cause_no_warning(file, order):
    tree = partly_frozen("ab")
    train(*tree.values())
    portackpt.save(tree, file, exclude="model/a")
    assert_same(in_fresh_process(resume_without_frozen, file, order), train_on(tree))


Pair = collections.namedtuple("Pair", "state plain")


@pytest.mark.parametrize(
    "around",
    [
        lambda state, plain: (state, plain),
        lambda state, plain: Pair(state, plain),
        lambda state, plain: ((state, plain), (plain, 1), {"n": plain}),
        lambda state, plain: [(plain, [state])],
    ],
)
def test_a_tuple_gets_its_plain_values_and_keeps_its_other_items(file, around):
    saved = {"run": around((Net(seed=1), torch.ones(2), np.ones(2)), 3)}
    portackpt.save(saved, file)
    own = Net(seed=2), torch.zeros(2), np.zeros(2)
    portackpt.restore(target := {"run": around(own, 0)}, file)
    assert_same(target, saved)
    assert_same(around(own, 3), saved["run"])


def test_a_partial_that_holds_a_tensor_is_restored(file):
    portackpt.save({"f": functools.partial(torch.softmax, torch.ones(2), dim=0)}, file)
    target = {"f": functools.partial(torch.softmax, own := torch.zeros(2), dim=1)}
    portackpt.restore(target, file)
    assert target["f"].args[0] is own
    assert_same((own, target["f"].keywords), (torch.ones(2), {"dim": 0}))


@pytest.mark.parametrize("plain", [1, (1,), frozenset({1})], ids=repr)
def test_save_warns_of_a_tuple_at_the_root_that_its_twin_cannot_take(file, plain):
    with pytest.warns(portackpt.PortackptWarning, match="the saved object is a tuple"):
        portackpt.save((Net(), plain), file)
    with pytest.raises(portackpt.MismatchError, match="inside a tuple"):
        portackpt.restore((Net(), plain), file)
    portackpt.restore([Net(), plain], file)


def test_a_tuple_at_the_root_that_its_twin_can_take_causes_no_warning(file):
    def plain(n):
        return {"n": n}, {n}, argparse.Namespace(lr=n)

    portackpt.save(saved := (Net(seed=1), [3], np.ones(2), (torch.ones(2),), *plain(1)), file)
    portackpt.restore(target := (Net(seed=2), [], np.zeros(2), (torch.zeros(2),), *plain(0)), file)
    assert_same(target, saved)


class Schedule:
    def state_dict(self):
        return {"scale": torch.ones(1), "named": torch.tanh, "decay": lambda step: 0.9}

    def load_state_dict(self, state):
        raise AssertionError("the target is a dict")


def test_a_function_that_could_not_be_stored_is_not_counted_as_restored(file):
    portackpt.save({"s": Schedule()}, file)
    target = {"s": {"scale": torch.zeros(1), "named": torch.tanh, "decay": lambda step: 0.5}}
    assert portackpt.restore(target, file).restored == ["s/scale", "s/named"]
    assert target["s"]["decay"](0) == 0.5


def test_a_new_container_holds_the_targets_own_array_after_another_array(file):
    last = np.full(2, 2.0)
    portackpt.save({"pair": (np.ones(2), last), "last": last}, file)
    target = {"pair": None, "last": (own := np.zeros(2))}
    portackpt.restore(target, file)
    assert [each.tolist() for each in target["pair"]] == [[1, 1], [2, 2]]
    assert target["pair"][1] is own
