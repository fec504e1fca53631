"""Reading optimizer state beside its parameter, and handing it to the optimizer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, TypeGuard

import torch
from torch import nn

from .._adapters import torch_private
from .._format import dtypes, names, paths
from .._format.node import Node
from .._load.tensors import TensorLoader
from .._tensors import layout
from .._tree import optimizers, screening
from .members import Saved
from .sharing import is_private

# Factored statistics have a 1 in place of one dimension.
_FACTORED = frozenset({"row_var", "col_var"})
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"})


def misfit(member: Saved, parameter: torch.Tensor, optimizer: Any) -> Node | None:
    """A saved tensor which shows that the state cannot belong to a parameter of this shape."""
    if nn.parameter.is_lazy(parameter):
        return None
    saved = member.parameter
    if saved and saved.type != "uninitialized" and saved.tensor_shape != parameter.shape:
        return saved
    if member.state is None or isinstance(optimizer, torch.optim.LBFGS):
        return None
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    for name, node in member.state.items():
        shape = node.tensor_shape
        if not node.is_tensor or shape in ((), parameter.shape) or name in optimizers.COUNTERS:
            continue
        if name in _FACTORED and len(shape) == parameter.dim():
            if any(n not in (1, full) for n, full in zip(shape, parameter.shape, strict=True)):
                return node
        elif is_torchs or name in _MOMENTS:
            return node
    return None


class Placer:
    """Decides where each tensor of the state is read to: into the old one, if that fits."""

    def __init__(self, loader: TensorLoader, optimizer: Any) -> None:
        self._loader, self._optimizer = loader, optimizer

    def place(self, state: Node, parameter: torch.Tensor, group: dict[str, Any], old: Any) -> None:
        loader = self._loader
        loader.devices.update(dict.fromkeys(paths.datasets(state), parameter.device))
        for name, node in state.items():
            if not node.is_dense or node in loader.into:
                continue
            wanted = self._blueprint(name, node, parameter, group)
            key = names.key_of(name)
            is_free = isinstance(old, dict) and key in old and is_private(old, key)
            if is_free and _is_like(old[key], wanted):
                loader.into[node] = old[key]
            else:
                loader.blueprints[node] = wanted

    def _blueprint(
        self, name: str, node: Node, parameter: torch.Tensor, group: dict[str, Any]
    ) -> layout.Blueprint:
        dtype, device, strides = dtypes.to_torch(node.dtype), parameter.device, None
        if name == "step" and group.get("fused"):
            dtype = torch.float32  # the only one that the fused kernels take
        counts_on_device = optimizers.runs_on_device(group) or isinstance(
            self._optimizer, torch.optim.ASGD
        )
        if name in optimizers.COUNTERS and not counts_on_device:
            device = layout.CPU
        if (
            not nn.parameter.is_lazy(parameter)
            and (parameter.layout, parameter.shape) == (torch.strided, node.shape)
            and parameter.stride() != layout.c_strides(node.shape)
            and layout.is_dense(node.shape, parameter.stride())
        ):
            strides = parameter.stride()
        return layout.Blueprint(dtype, node.shape, device, strides)


def _is_like(own: Any, wanted: layout.Blueprint) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(own, torch.Tensor)
        and own.layout == torch.strided
        and not own.requires_grad
        and (own.dtype, own.shape, own.device) == wanted[:3]
        and own.stride() == (wanted.strides or layout.c_strides(wanted.shape))
    )


def hand_over(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """`load_state_dict`, except that state keeps its dtype and is not copied."""
    screening.check_optimizer_state(state_dict["state"])
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        _through_override(optimizer, state_dict, parameters)
        return
    before, after = torch_private.optimizer_load_hooks(optimizer)
    for hook in before:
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
    for hook in after:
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
