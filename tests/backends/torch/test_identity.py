import pytest
import torch
from support.trees import assert_same, round_trip
from torch import nn

import portackpt


class Tagged(torch.Tensor):
    pass


class Scaled(nn.Parameter):
    pass


class Halved(torch.Tensor):
    """A stand-in, whose values are in another tensor."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


class RegisteredHalved(Halved):
    pass


def test_parameters_and_requires_grad_come_back():
    tree = [
        nn.Parameter(torch.rand(5)),
        nn.Parameter(torch.rand(5), requires_grad=False),
        nn.Parameter(torch.arange(5), requires_grad=False),
        nn.Parameter(torch.rand(2, 3).t()),
        torch.rand(5, requires_grad=True),
        torch.rand(5),
        nn.Buffer(torch.rand(5), persistent=False),
    ]
    assert_same(round_trip(tree), tree)


def test_gradients_and_history_are_not_saved():
    leaf = torch.ones(3, requires_grad=True)
    result = leaf * 2
    result.sum().backward()
    leaf, result = round_trip([leaf, result])
    assert leaf.grad is None
    assert_same(result, torch.full((3,), 2.0))


def test_a_tensor_keeps_its_attributes():
    weight = nn.Parameter(torch.rand(5))
    weight.no_decay, weight.master, weight.itself = True, torch.rand(5), weight
    assert_same(round_trip({"weight": weight}), {"weight": weight})
    assert_same(round_trip(weight), weight)


def test_an_attribute_that_cannot_be_stored_is_dropped_with_a_warning():
    weight = torch.rand(5)
    weight.loader = lambda: 0
    with pytest.warns(portackpt.PortackptWarning, match="attribute 'loader' of w was not saved"):
        assert torch.equal(round_trip({"w": weight})["w"], weight)


def test_a_tensor_subclass_needs_trust():
    tree = [torch.rand(5).as_subclass(Tagged), Scaled(torch.rand(5))]
    assert_same(round_trip(tree, trusted=[Tagged, Scaled]), tree)
    assert list(map(type, round_trip(tree, rebuild=False))) == [torch.Tensor, nn.Parameter]
    with pytest.raises(portackpt.UntrustedError, match=r"Scaled.*Tagged"):
        round_trip(tree)


def test_a_stand_in_tensor_is_refused_unless_it_is_registered():
    with pytest.raises(portackpt.UnsupportedError, match=r"w is a Halved.*portackpt\.register"):
        round_trip({"w": Halved(torch.ones(3))})
    portackpt.register(RegisteredHalved, lambda tensor: tensor.inner, RegisteredHalved)
    loaded = round_trip({"w": RegisteredHalved(torch.ones(3))}, trusted=RegisteredHalved)["w"]
    assert (type(loaded), loaded.inner.tolist()) == (RegisteredHalved, [1, 1, 1])
