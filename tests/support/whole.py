"""Looking at the state of a sharded run, and forbidding the code under test to do so."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor


def _whole(value):
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()


def whole_state(model, optimizer=None):
    """The weights and the optimizer's state by name, as torch itself gathers them."""
    weights = {name: _whole(value) for name, value in sorted(model.state_dict().items())}
    if optimizer is None:
        return weights
    is_divided = isinstance(optimizer, ZeroRedundancyOptimizer)
    state = (optimizer.optim if is_divided else optimizer).state
    moments = {
        f"{name} {key}": _whole(value)
        for name, parameter in model.named_parameters()
        for key, value in sorted(state.get(parameter, {}).items())
    }
    parts = [moments] * (dist.get_world_size() if is_divided else 1)
    if is_divided:
        dist.all_gather_object(parts, moments)
    moments = dict(sorted(item for part in parts for item in part.items()))
    assert any(torch.count_nonzero(each) for each in moments.values())
    return {"weights": weights, "moments": moments, "rate": optimizer.param_groups[0]["lr"]}


@contextlib.contextmanager
def never_gathering():
    failing = mock.Mock(side_effect=AssertionError("a rank gathers sharded state"))
    with (
        mock.patch.object(DTensor, "full_tensor", failing),
        mock.patch.object(DTensor, "redistribute", failing),
        mock.patch.object(ZeroRedundancyOptimizer, "consolidate_state_dict", failing),
    ):
        yield
