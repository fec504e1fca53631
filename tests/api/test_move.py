import gc
import weakref

import pytest
import torch
from support.training import Net, batch, train, trained, weights
from support.trees import assert_same
from torch import nn, optim

import portackpt
from portackpt import DeviceError


def devices_of_live_tensors(shape):
    gc.collect()
    hosts = {id(t._host) for t in gc.get_objects() if type(t).__name__ == "SimTensor"}
    tensors = (
        t for t in gc.get_objects() if issubclass(type(t), torch.Tensor) and id(t) not in hosts
    )
    return {str(t.device) for t in tensors if not nn.parameter.is_lazy(t) and t.shape == shape}


def test_nothing_is_left_behind_and_training_goes_on(accelerator):
    model = nn.Sequential(nn.Linear(4, 7))
    model.register_buffer("count", torch.ones(7, 4))
    model.table = {"pair": (torch.ones(7, 4), [torch.ones(7, 4)])}
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    parameters = list(model.parameters())
    tree = model, optimizer
    for device in (accelerator, "cpu", accelerator):
        assert portackpt.move(tree, device) is tree
        assert devices_of_live_tensors((7, 4)) == {device}
        assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
        assert str(model[0].weight.grad.device) == device
        assert optimizer.state[model[0].weight]["step"].is_cpu
        train(
            model, optimizer, loss_of=lambda m, step, device=device: m(batch(step).to(device)).sum()
        )
    assert optimizer.state[model[0].weight]["step"].item() == 12


def test_a_round_trip_changes_no_bit(accelerator):
    tree, expected = trained(), trained()
    portackpt.move(portackpt.move(tree, accelerator), "cpu")
    for each in (tree, expected):
        train(*each.values())
    assert_same(tree, expected)


def test_an_lstm_moves_with_its_hidden_tuple_and_its_history_is_dropped(accelerator):
    model = nn.Sequential(nn.LSTM(4, 4))
    model.hidden = model[0](batch(0))[1]
    hidden = tuple(h.detach().clone() for h in model.hidden)
    expected = model[0](batch(1), hidden)[0].detach()
    weight = model[0].weight_hh_l0
    portackpt.move(model, accelerator)
    assert model[0].weight_hh_l0 is weight
    assert {str(t.device) for t in (*model.hidden, *model[0]._flat_weights)} == {accelerator}
    portackpt.move(model, "cpu")
    assert_same(model.hidden, hidden)
    assert torch.equal(model[0](batch(1), model.hidden)[0], expected)


@pytest.mark.parametrize("history_inside", [False, True])
def test_a_graph_outside_the_tree_is_refused_before_anything_moves(accelerator, history_inside):
    tree = trained()
    model = tree["model"]
    model.last = model(batch(1)) if history_inside else None
    loss = model(batch(0)).sum()
    with pytest.raises(DeviceError, match=r"cannot move model/b/weight.*autograd graph"):
        portackpt.move(tree, accelerator)
    assert all(p.is_cpu and p.grad.is_cpu for p in model.parameters())
    loss.backward()
    portackpt.move(tree, accelerator)
    assert str(model.b.weight.device) == accelerator


def test_a_split_keeps_state_beside_its_parameter(accelerator):
    tree = trained()
    portackpt.move(tree, {"": accelerator, "model/a/weight": "cpu"})
    placed = {name: str(p.device) for name, p in tree["model"].named_parameters()}
    assert placed == {**dict.fromkeys(placed, accelerator), "a.weight": "cpu"}
    assert all(s["exp_avg"].device == p.device for p, s in tree["optimizer"].state.items())


def test_a_tie_cannot_be_sent_two_ways(accelerator):
    model = Net()
    model.b.weight = model.a.weight
    with pytest.raises(DeviceError, match="a/weight and b/weight are tied"):
        portackpt.move(model, {"a": accelerator, "b": "cpu"})
    portackpt.move(model, {"a": accelerator})
    assert model.b.weight is model.a.weight
    assert str(model.b.weight.device) == accelerator


def test_bare_tensors_and_their_views_move(accelerator):
    base = torch.arange(6.0)
    moved = portackpt.move((base, [base[2:]]), accelerator)
    moved[0].zero_()
    assert str(moved[1][0].device) == accelerator
    assert not moved[1][0].cpu().any()
    assert base.is_cpu


def test_a_lazy_layer_moves_and_stays_lazy():
    layer = portackpt.move(nn.LazyLinear(2), "meta")
    assert layer.weight.device.type == "meta"
    assert layer.has_uninitialized_params()


def test_a_parameters_hooks_survive(accelerator):
    model, calls = Net(), []
    model.a.bias.register_hook(lambda gradient: calls.append("gradient"))
    model.a.bias.register_post_accumulate_grad_hook(lambda parameter: calls.append("accumulated"))
    portackpt.move(model, accelerator)
    model(batch(0)).sum().backward()
    assert calls == ["gradient", "accumulated"]


def test_capturable_is_switched_off_on_the_cpu(accelerator):
    tree = trained(Net().to(accelerator), capturable=True)
    with pytest.warns(portackpt.PortackptWarning, match="capturable=True was switched off"):
        portackpt.move(tree, "cpu")
    before = weights(tree["model"])
    train(*tree.values())
    assert not torch.equal(weights(tree["model"])["a.bias"], before["a.bias"])


def test_a_meta_tensor_has_nothing_to_move():
    with pytest.raises(DeviceError, match=r"weight is a meta tensor.*restore"):
        portackpt.move(nn.Linear(2, 2, device="meta"), "cpu")


class Batch(dict):
    pass


@pytest.mark.parametrize("send", [portackpt.move, portackpt.clone])
def test_tensors_in_the_attributes_of_tensors_and_containers_go_along(accelerator, send):
    batch = Batch(weight=nn.Parameter(torch.ones(2)), bare=torch.ones(2))
    batch.mask = torch.arange(2)
    batch["weight"].main_grad = batch["bare"].scale = torch.full((2,), 3.0)
    result = send(batch, accelerator)
    for tensor, values in [(result.mask, [0, 1]), (result["weight"].main_grad, [3, 3])]:
        assert (tensor.device, tensor.cpu().tolist()) == (torch.device(accelerator), values)
    assert result["bare"].scale is result["weight"].main_grad


def test_the_old_tensors_are_freed_without_the_collector():
    tree = {"history": [torch.ones(2)]}
    old = weakref.ref(tree["history"][0])
    gc.disable()
    try:
        portackpt.move(tree, "meta")
        assert old() is None
    finally:
        gc.enable()
