"""Modules whose `state_dict()` is not simply their parameters and buffers."""

import pytest
import torch
from support.training import Net, assert_same_training, fresh, trained, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError


class Prefixed(Net):
    def state_dict(self, **options):
        return {f"net.{key}": value for key, value in super().state_dict(**options).items()}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key[4:]: value for key, value in state.items()}, strict)


class Nested(Net):
    def state_dict(self):
        return {"weights": super().state_dict(), "revision": 3}

    def load_state_dict(self, state):
        super().load_state_dict(state["weights"])


class Adapter(Net):
    """Its layer `b` is a backbone that comes from elsewhere."""

    def state_dict(self, **options):
        return {k: v for k, v in super().state_dict(**options).items() if k.startswith("a.")}


def plain(tree):
    model = Net()
    model.a, model.b = tree["model"].a, tree["model"].b
    return {**tree, "model": model}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("cls", [Prefixed, Nested])
def test_optimizer_state_follows_keys_of_the_modules_own_making(file, cls, flat):
    saved, target = trained(cls()), fresh(cls("ba", seed=9))
    portackpt.save({**saved, "model": saved["model"].state_dict()} if flat else saved, file)
    portackpt.restore(target, file)
    assert_same_training(plain(target), plain(saved))


def test_shapes_in_a_nested_state_dict_are_checked_first(file):
    portackpt.save(Nested(), file)
    model = Nested(seed=9)
    model.b = nn.Linear(4, 5)
    before = weights(model.a)
    with pytest.raises(MismatchError, match=r"weights/b.bias is float32\[4\] in the file"):
        portackpt.restore(model, file)
    assert_same(weights(model.a), before)


def test_what_state_dict_leaves_out_is_not_missing(file):
    saved, model = Adapter(), Adapter(seed=9)
    backbone = weights(model.b)
    portackpt.save(saved, file)
    assert portackpt.restore(model, file).missing == []
    assert_same(weights(model.a), weights(saved.a))
    assert_same(weights(model.b), backbone)


def test_copies_made_by_a_hook_say_nothing_of_requires_grad(file):
    def halve(module, state, prefix, metadata):
        state.update({key: value.detach().half() for key, value in state.items()})

    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(halve)
    expected = model.weight.detach().half().float()
    portackpt.save(model, file)
    differences = portackpt.restore(model, file).differences
    assert [each.path for each in differences] == ["weight/dtype", "bias/dtype"]
    assert torch.equal(model.weight, expected)
