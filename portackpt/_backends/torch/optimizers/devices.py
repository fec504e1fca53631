"""What an optimizer's options and counters need of the devices that its parameters are on."""

from __future__ import annotations

from typing import Any

import torch

from ...._engine.leaf import CPU, META
from ...._engine.placement import COUNTERS
from ...._errors import warn
from .. import layout, torch_private

_ON_DEVICE_OPTIONS = ("fused", "capturable")


def counts_on_the_cpu(optimizer: Any, group: dict[str, Any], origin: str) -> bool:
    """torch's algorithms do, unless the step runs on the device. Others count where they did."""
    if isinstance(optimizer, torch.optim.ASGD) or any(map(group.get, _ON_DEVICE_OPTIONS)):
        return False
    bases = (base for base in type(optimizer).__mro__ if base is not torch.optim.Optimizer)
    return origin == CPU or any(base.__module__.startswith("torch.optim") for base in bases)


def _switch_off_unsupported(group: dict[str, Any], path: str) -> None:
    """Turn off `fused` and `capturable` where a device lacks them."""
    who = path or "the optimizer"
    devices = {parameter.device for parameter in group["params"]}
    for option in filter(group.get, _ON_DEVICE_OPTIONS):
        able = torch_private.device_types_for(option)
        if lacking := sorted(str(d) for d in devices if d.type not in able and d.type != META):
            warn(f"{who}: {option}=True was switched off, since {lacking[0]} does not support it")
            group[option] = False


def adapt(optimizer: Any, path: str) -> None:
    """After parameters have changed device, make options and counters fit where they are now."""
    for group in optimizer.param_groups:
        _switch_off_unsupported(group, path)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            has_counters = isinstance(state, dict) and not parameter.is_meta
            for key in COUNTERS.intersection(state) if has_counters else ():
                if isinstance(value := state[key], torch.Tensor):
                    is_on_cpu = counts_on_the_cpu(optimizer, group, layout.device_of(value))
                    state[key] = value.to(CPU if is_on_cpu else parameter.device)
    for option in filter(optimizer.defaults.get, _ON_DEVICE_OPTIONS):
        if not any(group.get(option) for group in optimizer.param_groups):
            torch_private.switch_off_default(optimizer, option)
