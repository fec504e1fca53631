import functools
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.processes import in_fresh_process
from support.trees import assert_same, round_trip
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune

import portackpt
from portackpt import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


class Upgraded(nn.Module):
    def __setstate__(self, state):
        super().__setstate__({"added_later": True, **state})


def add(amount, module, inputs, output):
    return output + amount


def double_the_keyword(module, args, kwargs):
    return (kwargs["input"] * 2,), {}


def negate_gradient(module, inputs, outputs):
    return (-inputs[0],)


def note_load(module, *rest):
    module.was_loaded = True


def test_a_module_keeps_its_mode_attributes_buffers_and_shared_layers():
    layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
    model = nn.Sequential(layer, nn.Dropout(0.3).eval(), layer)
    model.register_buffer("cache", torch.rand(2), persistent=False)
    model.register_buffer("unset", None)
    model.register_module("absent", None)
    model.unregistered, model.activation = [nn.Linear(2, 2), model], F.gelu
    loaded = round_trip(model)
    assert_same(loaded, model)
    assert list(loaded.state_dict()) == list(model.state_dict())


def test_an_embedding_tied_to_the_output_layer_stays_tied():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight = model[0].weight
    loaded = round_trip(model)
    assert loaded[1].weight is loaded[0].weight


def test_a_hidden_state_with_history_is_saved_detached():
    lstm = nn.LSTM(2, 2)
    _, lstm.hidden = lstm(torch.rand(3, 2))
    assert_same(round_trip(lstm).hidden, tuple(each.detach() for each in lstm.hidden))


def test_a_rebuilt_rnn_uses_the_weights_that_it_is_given_later():
    gru, other, inputs = round_trip(nn.GRU(2, 2)), nn.GRU(2, 2), torch.rand(3, 2)
    assert_same(
        torch.func.functional_call(gru, dict(other.named_parameters()), inputs)[0].detach(),
        other(inputs)[0].detach(),
    )


def test_setstate_is_called():
    assert round_trip(Upgraded(), trusted=Upgraded).added_later


def run_with_new_hooks(file):
    model = portackpt.load(file, trusted=[add, double_the_keyword, negate_gradient, note_load])
    for _ in range(3):
        model.register_forward_hook(functools.partial(add, 100))
    model.handle.remove()
    model.load_state_dict(model.state_dict())
    inputs = torch.ones(1, requires_grad=True)
    output = model(input=inputs)
    output.backward()
    return output.item(), inputs.grad.item(), model.was_loaded


def save_with_hooks(file):
    model = nn.Identity()
    model.register_forward_hook(functools.partial(add, 10))
    model.handle = model.register_forward_hook(functools.partial(add, 1000), always_call=True)
    model.register_forward_pre_hook(double_the_keyword, with_kwargs=True)
    model.register_full_backward_hook(negate_gradient)
    model.register_load_state_dict_pre_hook(note_load)
    portackpt.save(model, file)


def test_hooks_and_handles_work_and_do_not_collide_with_new_ones(file):
    in_fresh_process(save_with_hooks, file)  # so both processes count hook ids from the same start
    assert in_fresh_process(run_with_new_hooks, file) == (2 + 10 + 300, -2, True)


def pruned_twice(layer):
    return prune.ln_structured(prune.l1_unstructured(layer, "weight", 0.3), "weight", 1, 2, 0)


def symmetric(layer):
    return parametrize.register_parametrization(layer, "weight", Symmetric())


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        pruned_twice,
        symmetric,
    ],
)
def test_a_reparametrized_layer_computes_and_learns_as_before(change):
    layer, inputs = change(nn.Linear(3, 3)), torch.rand(2, 3)
    loaded = round_trip(layer, trusted=Symmetric)
    assert_same(loaded.state_dict(), layer.state_dict())
    for each in (layer, loaded):
        each(inputs).square().sum().backward()
    assert_same([p.grad for p in loaded.parameters()], [p.grad for p in layer.parameters()])


def test_a_rebuilt_parametrization_can_be_removed_and_takes_old_keys():
    layer = round_trip(parametrizations.weight_norm(nn.Linear(3, 3)))
    old = nn.utils.weight_norm(nn.Linear(3, 3))
    layer.load_state_dict(old.state_dict())
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear
    assert torch.equal(layer.weight, old.weight)


def test_a_lazy_layer_that_has_not_run_is_still_lazy_and_bound_to_its_optimizer():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    model, optimizer = round_trip([model, torch.optim.SGD(model.parameters())], dtype=torch.double)
    model(torch.rand(4, 5, dtype=torch.double))
    assert [type(layer) for layer in model] == [nn.Linear, nn.BatchNorm1d]
    assert optimizer.param_groups[0]["params"][0].shape == (2, 5)
    assert not model[0]._forward_pre_hooks


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, functools.partial(torch.compile, backend="eager"), checkpoint_wrapper]
)
def test_wrappers_are_left_out_at_any_depth(wrap, file):
    portackpt.save(wrap(nn.Sequential(checkpoint_wrapper(wrap(nn.BatchNorm1d(2))))), file)
    inner = nn.BatchNorm1d(2)
    assert_same(portackpt.load(file, "cpu"), nn.Sequential(inner))
    assert_same(portackpt.load(file, "cpu", rebuild=False), nn.Sequential(inner).state_dict())


def save_distributed(file):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    portackpt.save({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, file)
    return model.module


def test_distributed_data_parallel_is_left_out(file):
    model = in_fresh_process(save_distributed, file)
    assert_same(portackpt.load(file)["model"], model)


def test_a_real_child_named_module_keeps_its_name(file):
    averaged = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
    portackpt.save(averaged, file)
    assert portackpt.open(file).paths() == ["n_averaged", "module/weight", "module/bias"]
    assert_same(portackpt.load(file), averaged)


def with_a_lambda_hook(model):
    model[0].register_forward_hook(lambda *_: None)
    return model


def with_a_lambda_attribute(model):
    model[0].activation = lambda x: x
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_a_lambda_attribute, "model/0/activation: it is a lambda"),
        (with_a_lambda_hook, "model/0/.*_forward_hooks.*: it is a lambda"),
        (torch.jit.script, "model: it is a TorchScript module"),
        (lambda model: torch.jit.trace(model, torch.ones(2)), "model: it is a TorchScript module"),
        (torch.fx.symbolic_trace, "model: it is an fx module"),
        (torch.ao.quantization.quantize_dynamic, "model/0/_packed_params.*: it is "),
    ],
)
def test_what_cannot_be_rebuilt_still_has_its_state_saved(file, change, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = change(nn.Sequential(nn.Linear(2, 2)))
        portackpt.save({"model": model}, file)
    with pytest.raises(UnsupportedError, match=rf"run\.h5: cannot rebuild {message}.*`restore`"):
        portackpt.load(file)
    assert_same(portackpt.load(file, rebuild=False)["model"], model.state_dict())


def test_what_a_module_may_hold_unstored_still_fails_the_save_at_a_path_of_its_own(file):
    layer = nn.Identity()
    layer.cache = {"tensor": torch.ones(1), "more": [threading.Lock()]}
    with pytest.raises(UnsupportedError, match=r"run\.h5: cache/more/0 is a lock"):
        portackpt.save({"model": layer, "cache": layer.cache}, file)
    portackpt.save({"model": layer, "again": layer}, file)
