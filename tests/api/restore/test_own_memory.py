"""`restore` writes only memory that it was given, and load code never gets the target's own."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.training import Net, batch, state_by_name, train, trained, weights
from support.trees import assert_same
from torch import nn, optim

import portackpt

pytestmark = pytest.mark.unjudged


class Rebinding:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Clearing(Rebinding):
    def load_state_dict(self, state):
        for name, tensor in self.state.items():
            tensor.zero_().copy_(state[name])


class Resetting(nn.Linear):
    def load_state_dict(self, state, strict=True):
        self.reset_parameters()
        return super().load_state_dict(state, strict)


class ResettingItself(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize("width", [2800, 3000])
def test_an_average_that_starts_on_the_weights_memory_does_not_land_in_them(file, width):
    def build():
        model = nn.Linear(width, width)
        shadow = {name: each.detach() for name, each in model.named_parameters()}
        return {"model": model, "ema": Rebinding(**shadow)}

    saved, target = build(), build()
    saved["ema"].state = {name: each / 2 for name, each in saved["ema"].state.items()}
    portackpt.save(saved, file, fsync=False)
    portackpt.restore(target, file)
    assert_same(weights(target["model"]), weights(saved["model"]))
    assert_same(target["ema"].state, saved["ema"].state)


@pytest.mark.parametrize("size", [5, 5_000_000])
def test_state_that_starts_as_one_tensor_gets_each_of_its_values(file, size):
    saved, zeros = Rebinding(mean=torch.rand(size), var=torch.rand(size)), torch.zeros(size)
    target = Rebinding(mean=zeros, var=zeros)
    portackpt.save(saved, file, fsync=False)
    portackpt.restore(target, file)
    assert_same(target.state, saved.state)
    assert not zeros.any()


@pytest.mark.parametrize("rows", [9, 9000])
def test_load_code_may_clear_its_tensors_before_it_copies(file, rows):
    saved, target = (Clearing(rows=torch.rand(rows, 1024)) for _ in range(2))
    portackpt.save(saved, file, fsync=False)
    portackpt.restore(target, file)
    assert_same(target.state, saved.state)


@pytest.mark.parametrize("cls", [Resetting, ResettingItself])
@pytest.mark.parametrize("rows", [9, 9000])
def test_a_module_may_reset_its_parameters_before_it_loads(file, cls, rows):
    saved, model = cls(1024, rows), cls(1024, rows)
    portackpt.save(saved, file, fsync=False)
    portackpt.restore(model, file)
    assert_same(weights(model), weights(saved))


def test_the_batch_that_a_module_kept_is_not_overwritten(file):
    model, validation = Net(), batch(1)
    model.last = batch(0)
    portackpt.save(model, file)
    model.last = validation
    portackpt.restore(model, file)
    assert_same((validation, model.last), (batch(1), batch(0)))


def restore_over_a_mapping(file, table):
    model = Net()
    with pytest.warns(UserWarning, match="not writable"):
        model.table = torch.from_numpy(np.load(table, mmap_mode="r"))
    portackpt.restore(model, file)
    return model.table.tolist()


def test_an_attribute_on_read_only_memory_is_restored(file, tmp_path):
    saved = Net()
    saved.table = torch.ones(3)
    portackpt.save(saved, file)
    np.save(tmp_path / "table.npy", np.zeros(3, np.float32))
    assert in_fresh_process(restore_over_a_mapping, file, tmp_path / "table.npy") == [1, 1, 1]


def test_groups_that_start_with_one_tensor_as_their_rate_get_each_its_own(file):
    def build():
        model = Net()
        groups = [{"params": layer.parameters()} for layer in (model.a, model.b)]
        return {"model": model, "optimizer": optim.Adam(groups, lr=torch.tensor(0.5))}

    saved, target = build(), build()
    for group, rate in zip(saved["optimizer"].param_groups, (0.01, 0.001), strict=True):
        group["lr"] = torch.tensor(rate)
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert_same(*([g["lr"] for g in run["optimizer"].param_groups] for run in (target, saved)))


def test_optimizers_that_share_their_state_get_each_its_own(file):
    saved = {"one": trained(Net(seed=1)), "two": trained(Net(seed=2))}
    target = {"one": trained(Net(seed=3)), "two": trained(Net(seed=4))}
    target["two"]["optimizer"].load_state_dict(target["one"]["optimizer"].state_dict())
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    for name in saved:
        assert_same(state_by_name(**target[name]), state_by_name(**saved[name]))


def test_state_that_starts_on_its_parameters_memory_does_not_land_in_it(file):
    saved, target = trained(), trained(Net(seed=9))
    for parameter, state in target["optimizer"].state.items():
        state["exp_avg"] = parameter.detach()
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert_same(weights(target["model"]), weights(saved["model"]))
    assert_same(state_by_name(**target), state_by_name(**saved))


def test_a_state_dict_that_the_caller_took_earlier_keeps_its_values(file):
    run = trained()
    portackpt.save(run, file)
    train(*run.values())
    taken = run["optimizer"].state_dict()
    expected = copy.deepcopy(taken)
    portackpt.restore(run, file)
    assert_same(taken, expected)


def save_beside_a_thread_that_rebinds(file, in_background):
    parameters = [nn.Parameter(torch.full((300_000,), float(n))) for n in range(1, 30)]
    is_done = threading.Event()

    def rebind():
        while not is_done.is_set():
            for parameter in parameters:
                parameter.data = parameter.data * 1
                torch.zeros_like(parameter)  # it gets the memory that was just freed

    thread = threading.Thread(target=rebind)
    thread.start()
    try:
        found = set()
        for _ in range(6):
            if in_background:
                portackpt.save_async(parameters, file, fsync=False).result()
            else:
                portackpt.save(parameters, file, fsync=False)
            loaded = enumerate(portackpt.load(file), 1)
            found |= {bool((tensor == number).all()) for number, tensor in loaded}
        return found
    finally:
        is_done.set()
        thread.join()


@pytest.mark.parametrize("in_background", [False, True])
def test_a_save_keeps_the_memory_that_another_thread_lets_go_of(file, in_background):
    assert in_fresh_process(save_beside_a_thread_that_rebinds, file, in_background) == {True}


def test_an_attributes_storage_that_the_caller_holds_is_untouched(file):
    saved, model = Net(), Net()
    saved.table, model.table = torch.ones(3), torch.zeros(3)
    storage = model.table.untyped_storage()
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert (model.table.tolist(), bytes(storage)) == ([1, 1, 1], bytes(12))


def test_one_array_at_two_paths_takes_the_first_and_is_replaced_at_the_second(file):
    portackpt.save({"a": np.ones(2000), "b": np.full(2000, 2.0)}, file)
    zeros = np.zeros(2000)
    target = {"a": zeros, "b": zeros}
    portackpt.restore(target, file)
    assert (target["a"] is zeros, zeros.mean(), target["b"].mean()) == (True, 1, 2)


def test_a_rate_that_is_also_in_the_tree_stays_the_optimizers(file):
    saved, target = ({"lr": (lr := torch.tensor(rate)), **trained(lr=lr)} for rate in (0.5, 0.25))
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert target["optimizer"].param_groups[0]["lr"] is target["lr"]
    assert target["lr"].item() == 0.5


class ByKeyword(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.log_alpha = torch.full((1,), start, requires_grad=True)


class ByMethod(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.log_alpha = torch.full((1,), start).requires_grad_()


class ByFlag(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.log_alpha = torch.full((1,), start)
        self.log_alpha.requires_grad = True


def restore_after_freezing(file, cls):
    model = cls(2.0)
    optimizer = optim.SGD([model.log_alpha])
    gc.freeze()
    portackpt.restore(model, file)
    return optimizer.param_groups[0]["params"][0] is model.log_alpha, model.log_alpha.item()


@pytest.mark.parametrize("cls", [ByKeyword, ByMethod, ByFlag])
def test_a_constructors_leaf_stays_bound_to_an_optimizer_outside_the_tree(file, cls):
    portackpt.save(cls(1.0), file)
    assert in_fresh_process(restore_after_freezing, file, cls) == (True, 1)


def test_a_leaf_that_came_from_outside_is_refused_until_its_optimizer_is_in_the_tree(file):
    def build(start):
        model = Net()
        model.scale = torch.full((1,), start, requires_grad=True)
        return {"model": model, "optimizer": optim.SGD([model.scale])}

    portackpt.save(build(1.0), file)
    scale = (target := build(2.0))["model"].scale
    with pytest.raises(portackpt.MismatchError, match=r"model/scale is .* its optimizer in the"):
        portackpt.restore({"model": target["model"]}, file)
    portackpt.restore(target, file)
    assert (target["model"].scale is scale, scale.item()) == (True, 1)


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x
        return self


def test_an_input_that_needs_a_gradient_is_still_the_callers(file):
    inputs = batch(1).requires_grad_()
    saved, model = Remembering()(batch(0).requires_grad_()), Remembering()(inputs)
    portackpt.save(saved, file)
    portackpt.restore(model, file)
    assert_same((inputs.detach(), model.last), (batch(1), saved.last))


class Manager:
    def __init__(self):
        self.overrides = []


class GlobalManager(Manager):
    instance = None


class Managed(optim.SGD):
    """As those of bitsandbytes, whose manager lists modules of any model in the process."""

    def __init__(self, parameters, manager):
        super().__init__(parameters, momentum=0.9)
        self.manager = manager


@pytest.mark.parametrize("cls", [Manager, GlobalManager])
@pytest.mark.parametrize("listed", [lambda other: other.a, lambda other: other.a.weight])
def test_another_model_that_an_optimizer_leads_to_is_untouched(file, cls, listed):
    def build(seed):
        GlobalManager.instance = manager = cls()
        manager.overrides.append((listed(other := Net(seed=seed + 1)), "weight", {"bits": 32}))
        return trained(Net(seed=seed), make=lambda each: Managed(each, manager)), other

    portackpt.save(saved := build(0)[0], file)
    target, other = build(5)
    portackpt.restore(target, file)
    assert_same(weights(other), weights(Net(seed=6)))
    assert_same(state_by_name(**target), state_by_name(**saved))


@pytest.mark.parametrize("width", [4, 1000])
def test_tensors_that_restore_and_clone_create_can_be_resized(file, width):
    model = nn.Linear(width, width)
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    saved = {"model": model, "optimizer": optimizer, "best": torch.ones(width, width)}
    portackpt.save(saved, file, fsync=False)
    other = nn.Linear(width, width)
    target = {"model": other, "optimizer": optim.Adam(other.parameters()), "best": None}
    portackpt.restore(target, file)
    for run in (target, portackpt.clone(saved)):
        moment = run["optimizer"].state[run["model"].weight]["exp_avg"]
        for tensor in (run["best"], moment, run["model"].weight):
            assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
@pytest.mark.parametrize("length", [3, 300])
def test_a_refilled_container_holds_the_array_of_the_tree_again(file, zeros, length):
    seen = [zeros(2) + step for step in range(length)]
    portackpt.save({"replay": [(each, 1.0) for each in seen], "now": seen[-1]}, file)
    target = {"replay": [], "now": (now := zeros(2))}
    portackpt.restore(target, file)
    assert target["replay"][-1][0] is target["now"] is now
    assert_same([each for each, _ in target["replay"]], seen)


def test_a_refilled_container_keeps_its_dtype_whatever_the_tree_has(file):
    portackpt.save({"replay": [saved := torch.full([2], 0.1)], "now": saved}, file)
    target = {"replay": [], "now": torch.zeros(2, dtype=torch.float16)}
    portackpt.restore(target, file)
    assert_same(target, {"replay": [saved], "now": saved.half()})


class Summed:
    def __init__(self, values):
        self.values, self.total = values, float(values.sum())

    def __getstate__(self):
        return {"values": self.values}

    def __setstate__(self, state):
        self.__init__(state["values"])


def test_a_record_is_built_from_the_saved_values_of_a_tensor_of_the_tree(file):
    portackpt.save({"now": (saved := torch.ones(2)), "replay": [Summed(saved)]}, file)
    target = {"now": torch.zeros(2), "replay": []}
    portackpt.restore(target, file, trusted=Summed)
    assert target["replay"][0].total == 2
    assert target["replay"][0].values is target["now"]
