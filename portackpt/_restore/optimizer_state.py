"""Reading optimizer state beside its parameter, and handing it to the optimizer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .._format import dtypes, names, paths
from .._format.node import Node
from .._load.tensors import TensorLoader
from .._tensors import layout
from .._tree import optimizers

# Factored statistics have a 1 in place of one dimension.
_FACTORED = frozenset({"row_var", "col_var"})
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"})


def misfit(state: Node, parameter: torch.Tensor, optimizer: Any) -> Node | None:
    """A tensor of the state that cannot belong to a parameter of this shape."""
    if nn.parameter.is_lazy(parameter) or isinstance(optimizer, torch.optim.LBFGS):
        return None
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    for name, node in state.items():
        shape = node.tensor_shape
        if (
            not node.is_tensor
            or not shape
            or shape == parameter.shape
            or name in optimizers.COUNTERS
        ):
            continue
        if name in _FACTORED and len(shape) == parameter.dim():
            if any(
                size not in (1, full) for size, full in zip(shape, parameter.shape, strict=True)
            ):
                return node
        elif is_torchs or name in _MOMENTS:
            return node
    return None


def place(
    loader: TensorLoader,
    state: Node,
    parameter: torch.Tensor,
    optimizer: Any,
    group: dict[str, Any],
    reused: set[Any],
) -> None:
    """Decide where each tensor of the state goes. The optimizer's old ones are used where they fit."""
    is_strided = not nn.parameter.is_lazy(parameter) and parameter.layout == torch.strided
    old = optimizer.state.pop(parameter, None)
    loader.devices.update(dict.fromkeys(paths.datasets(state), parameter.device))
    for name, node in state.items():
        if not node.is_dense or node in loader.into:
            continue
        if name in optimizers.COUNTERS:
            if not (optimizers.runs_on_device(group) or isinstance(optimizer, torch.optim.ASGD)):
                loader.devices[node] = layout.CPU
        strides = None
        if is_strided and node.shape == parameter.shape:
            strides = (
                parameter.stride() if layout.is_dense(node.shape, parameter.stride()) else None
            )
        dtype, device = dtypes.to_torch(node.dtype), loader.devices[node]
        if name == "step" and group.get("fused"):
            dtype = torch.float32
        wanted = strides or layout.c_strides(node.shape)
        own = old.get(names.key_of(name)) if isinstance(old, dict) else None
        if (
            isinstance(own, torch.Tensor)
            and own.layout == torch.strided
            and not own.requires_grad
            and (own.dtype, own.shape, own.device, own.stride())
            == (dtype, node.shape, device, wanted)
            and layout.view_key(own) not in reused
        ):
            reused.add(layout.view_key(own))
            loader.into[node] = own
        else:
            is_plain = wanted == layout.c_strides(node.shape)
            loader.blueprints[node] = layout.Blueprint(
                dtype, node.shape, device, None if is_plain else wanted
            )


def hand_over(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """`load_state_dict`, except that state keeps its dtype and is not copied."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        _through_override(optimizer, state_dict, parameters)
        return
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    owners = dict(zip(numbers, parameters, strict=True))
    state: defaultdict[Any, Any] = defaultdict(dict)
    state.update((owners.get(key, key), value) for key, value in state_dict["state"].items())
    for group, options in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        members = group["params"]
        group.clear()
        group.update(options, params=members)
    # This is where torch upgrades the state and the options of older versions.
    optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def _through_override(
    optimizer: Any, state_dict: dict[str, Any], parameters: list[torch.Tensor]
) -> None:
    """The base class casts state to its parameter's dtype and device, so that is undone."""
    ours = {n: dict(state) for n, state in state_dict["state"].items() if isinstance(state, dict)}
    optimizer.load_state_dict(state_dict)
    for number, parameter in enumerate(parameters):
        for key, value in ours.get(number, {}).items():
            now = optimizer.state.get(parameter, {}).get(key)
            if (
                isinstance(value, torch.Tensor)
                and isinstance(now, torch.Tensor)
                and now.shape == value.shape
                and now.dtype == parameter.dtype
                and (now.dtype, now.device) != (value.dtype, value.device)
            ):
                optimizer.state[parameter][key] = value
