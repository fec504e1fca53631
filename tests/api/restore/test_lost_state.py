"""What was saved under a matched path is restored, or else it is named."""

import contextlib

import numpy as np
import pytest
import torch
from support.processes import in_fresh_process
from support.resuming import Run, descend, lists, refused
from support.training import Net, batch, weights
from support.trees import assert_same, round_trip
from torch import nn
from torch.utils.data import TensorDataset

import portackpt


def resume(run, file):
    return run.resumed(file)


class Normalizer:
    def __init__(self):
        self.mean, self.scales = np.zeros(4, np.float32), [torch.ones(4)]


class Kit:
    """A plain object: it has no state dict."""

    def __init__(self, net, seed):
        self.normalizer, self.critic = Normalizer(), Net(seed=seed + 1)
        self.optimizer = torch.optim.Adam([*net.parameters(), *self.critic.parameters()])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.noise = torch.Generator().manual_seed(seed)


class Agent(Run):
    def __init__(self, order, seed):
        model = Net(order, seed)
        model.visits, model.a.history = np.zeros(4, np.int64), {"sums": [np.zeros(2)]}
        model.kit = Kit(model, seed)
        self.tree = {"model": model}

    def step(self, number):
        model = self.tree["model"]
        kit, normalizer = model.kit, model.kit.normalizer
        inputs = batch(number) + torch.randn(4, generator=kit.noise)
        model.visits += (inputs > 0).sum(0).numpy()
        model.a.history["sums"][0] += inputs.sum().item()
        normalizer.mean += 0.1 * inputs.mean(0).numpy()
        normalizer.scales[0] *= 1.1
        inputs = (inputs - torch.from_numpy(normalizer.mean)) * normalizer.scales[0]
        loss = descend(kit.optimizer, kit.critic(model(inputs)).pow(2).mean())
        kit.scheduler.step()
        return loss

    def outcome(self):
        model = self.tree["model"]
        return {**model.state_dict(), "visits": model.visits, "sums": model.a.history["sums"][0]}


def test_a_module_with_arrays_and_a_helper_object_continues(file):
    expected = Agent.saved(file)
    assert in_fresh_process(resume, Agent, file) == expected


def holding(seed=0, **attributes):
    model = Net(seed=seed)
    vars(model).update(attributes)
    return {"model": model}


@pytest.mark.parametrize("start", [np.zeros(3), np.zeros(0), None], ids=["zeros", "empty", "none"])
def test_an_array_attribute_is_restored_and_reported(file, start):
    portackpt.save(holding(mean=np.arange(3.0)), file)
    target = holding(9, mean=start)
    report = portackpt.restore(target, file)
    assert_same(target["model"].mean, np.arange(3.0))
    assert "model/mean" in report.restored


def test_arrays_that_are_not_restored_are_all_named_in_one_error(file):
    helper, other = Normalizer(), Normalizer()
    helper.extra = np.ones(2)
    portackpt.save(holding(lacking=np.ones(3), resized=np.ones(3), helper=helper), file)
    target = holding(9, resized=np.zeros(5), helper=other)
    lost = ["model/lacking", "model/resized", "model/helper/extra"]
    with refused() as refusal:
        portackpt.restore(target, file)
    assert all(path in str(refusal.value) for path in lost)
    report = portackpt.restore(target, file, strict=False)
    assert all(lists(report, path) and path not in report.restored for path in lost)
    assert_same(target["model"].resized, np.zeros(5))
    assert_same(weights(target["model"]), weights(Net()))


def test_a_module_that_is_only_held_in_a_list_is_left_alone_and_named(file):
    portackpt.save(holding(teachers=[Net(seed=1)]), file)
    target = holding(9, teachers=[Net(seed=2)])
    with pytest.raises(portackpt.MismatchError, match="model/teachers/0 is a module"):
        portackpt.restore(target, file)
    assert not portackpt.restore(holding(9, teachers=[Net(seed=1)]), file).differences
    report = portackpt.restore(target, file, strict=False)
    assert lists(report, "model/teachers")
    assert_same(weights(target["model"].teachers[0]), weights(Net(seed=2)))


def test_the_data_that_a_module_holds_is_left_alone_and_listed(file):
    portackpt.save(holding(data=TensorDataset(batch(0))), file)
    report = portackpt.restore(holding(9, data=(dataset := TensorDataset(batch(1)))), file)
    assert lists(report, "model/data")
    assert_same(dataset.tensors[0], batch(1))


class Packed(nn.Module):
    """Its state dict has a tensor that is made anew on each call."""

    def __init__(self, low, high):
        super().__init__()
        self.weight = nn.Parameter(torch.full((2,), low))
        self.low, self.high = low, high

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = torch.tensor([self.low, self.high])


class Unpacking(Packed):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.low, self.high = state.pop(prefix + "scale").tolist()
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize(
    "form", [lambda module: module, nn.Module.state_dict], ids=["live", "dict"]
)
def test_a_tensor_that_state_dict_makes_goes_through_the_modules_load_code(file, form):
    portackpt.save({"model": form(Unpacking(1.0, 2.0))}, file)
    target = Unpacking(0.0, 0.0)
    portackpt.restore({"model": target}, file)
    assert (target.low, target.high) == (1.0, 2.0)


@pytest.mark.parametrize(
    "form", [lambda module: module, nn.Module.state_dict], ids=["live", "dict"]
)
def test_a_tensor_that_state_dict_makes_and_no_load_code_takes_is_refused(file, form):
    saved, target = Packed(1.0, 2.0), Packed(0.0, 0.0)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        Packed(0.0, 0.0).load_state_dict(saved.state_dict())
    warning = pytest.warns(
        portackpt.PortackptWarning, match="model/scale .* will not be able to load it"
    )
    with warning if form(saved) is saved else contextlib.nullcontext():
        portackpt.save({"model": form(saved)}, file)
    with refused() as refusal:
        portackpt.restore({"model": target}, file)
    assert "model/scale" in str(refusal.value)
    assert_same(weights(target), weights(Packed(0.0, 0.0)))


def test_a_target_whose_storage_was_freed_is_refused(file):
    portackpt.save({"model": Net()}, file)
    in_fresh_process(restore_into_freed_storage, file)


def restore_into_freed_storage(file):
    target = Net(seed=9)
    target.b.weight.untyped_storage().resize_(0)
    with refused() as refusal:
        portackpt.restore({"model": target}, file)
    assert "model/b/weight" in str(refusal.value)
    assert target.b.weight.untyped_storage().nbytes() == 0
    assert_same(weights(target.a), weights(Net(seed=9).a))


def autoencoder(seed, *, tied):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"enc": nn.Linear(4, 3), "dec": nn.Linear(3, 4)})
    if tied:
        model.dec.weight = nn.Parameter(model.enc.weight.t())
    return model


def test_a_transposed_tie_whose_two_sides_differ_in_the_file_is_a_mismatch(file):
    portackpt.save(autoencoder(0, tied=False), file)
    target = autoencoder(9, tied=True)
    with pytest.raises(portackpt.MismatchError) as refusal:
        portackpt.restore(target, file)
    assert "enc/weight" in str(refusal.value)
    assert "dec/weight" in str(refusal.value)
    assert_same(weights(target), weights(autoencoder(9, tied=True)))


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "equal"])
def test_a_transposed_tie_whose_two_sides_agree_in_the_file_is_kept(file, tied):
    saved, target = autoencoder(0, tied=tied), autoencoder(9, tied=True)
    with torch.no_grad():
        saved.dec.weight.copy_(saved.enc.weight.t().clone())
    portackpt.save(saved, file)
    portackpt.restore(target, file)
    assert_same(weights(target), weights(saved), strides=False)
    assert target.dec.weight.data_ptr() == target.enc.weight.data_ptr()


@pytest.mark.parametrize(("shape", "dtype"), [((5, 5), "int8"), (3, "float32"), (4, "float64")])
def test_an_array_in_the_tree_that_cannot_hold_the_values_is_replaced_on_request(
    file, shape, dtype
):
    portackpt.save({"counts": np.arange(3.0)}, file)
    target = {"counts": np.zeros(shape, dtype)}
    with pytest.raises(portackpt.MismatchError, match=r"counts is ndarray .*attributes=True"):
        portackpt.restore(target, file)
    report = portackpt.restore(target, file, attributes=True)
    assert_same(target["counts"], np.arange(3.0))
    assert lists(report, "counts")


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Reviving(torch.Tensor):
    def __setstate__(self, state):
        vars(self).update(state, revived=True)


def subclassed(cls):
    tensor = torch.arange(3.0).as_subclass(cls)
    tensor.unit = "metre"
    return tensor


def loaded(tree):
    return round_trip(tree, trusted=[Slotted, Reviving])


@pytest.mark.parametrize("copied", [loaded, portackpt.clone])
def test_a_tensor_subclass_keeps_its_slots(copied):
    tensor = copied({"x": subclassed(Slotted)})["x"]
    assert (type(tensor), tensor.tolist(), tensor.unit) == (Slotted, [0, 1, 2], "metre")


@pytest.mark.parametrize("copied", [loaded, portackpt.clone])
def test_a_tensor_subclass_has_its_setstate_called(copied):
    tensor = copied({"x": subclassed(Reviving)})["x"]
    assert (type(tensor), tensor.tolist()) == (Reviving, [0, 1, 2])
    assert vars(tensor) == {"unit": "metre", "revived": True}
