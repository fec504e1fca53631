"""Optimizers: their parts, and where their state has to live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .._adapters import torch_private
from .._errors import warn
from . import hooks
from .kind import Kind, Parts

# Scalars that torch keeps on the CPU, unless the step itself runs on the device.
COUNTERS = frozenset({"step", "mu_product"})
ON_DEVICE_OPTIONS = ("fused", "capturable")


class Optimizer(Kind):
    name = "optimizer"
    stateful = has_state_view = True

    def split(self, obj: Any) -> Parts:
        # The base class's __getstate__ forgets hooks and every attribute of a subclass.
        cls: Any = type(obj)
        inherited = cls.__getstate__ is torch.optim.Optimizer.__getstate__
        items = dict(vars(obj) if inherited else obj.__getstate__())
        extras = hooks.take_tables(items, torch_private.OPTIMIZER_HOOK_TABLES)
        if torch_private.is_step_tracker(items.get("step")):
            del items["step"]
            extras["scheduled"] = True
        return Parts(items, extras)

    def blank(self, cls: Any) -> Any:
        return cls.__new__(cls)

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        fresh: dict[str, Any] = {"state": defaultdict(dict)}  # in case it was excluded
        cls.__setstate__(blank, {**fresh, **parts.items, **parts.extras.get("hooks", {})})
        if parts.extras.get("scheduled"):
            torch_private.track_steps(blank)
        return blank

    def children(self, obj: Any) -> Iterable[tuple[Any, Any]]:
        return list(vars(obj).items())

    def owns(self, obj: Any, key: Any) -> bool:
        return False

    def put(self, obj: Any, key: Any, value: Any) -> None:
        vars(obj)[key] = value


def is_state_dict(keys: Any) -> bool:
    return "state" in keys and "param_groups" in keys


def runs_on_device(group: dict[str, Any]) -> bool:
    return any(group.get(option) for option in ON_DEVICE_OPTIONS)


def switch_off_unsupported(group: dict[str, Any], devices: set[torch.device], path: str) -> bool:
    """Turn off `fused` and `capturable` where a device lacks them. True if either was."""
    changed = False
    for option in ON_DEVICE_OPTIONS:
        able = torch_private.device_types_for(option)
        lacking = sorted(str(d) for d in devices if d.type not in able and d.type != "meta")
        if group.get(option) and lacking:
            who = path or "the optimizer"
            warn(f"{who}: {option}=True was switched off, as {lacking[0]} lacks it")
            group[option], changed = False, True
    return changed


def settle(optimizer: Any, path: str) -> None:
    """After parameters have changed device, make options and state fit where they are now."""
    for group in optimizer.param_groups:
        switched = switch_off_unsupported(group, {p.device for p in group["params"]}, path)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            for key, value in state.items() if isinstance(state, dict) else ():
                if not isinstance(value, torch.Tensor) or key not in COUNTERS:
                    continue
                if runs_on_device(group):
                    state[key] = value.to(parameter.device)
                elif switched:
                    state[key] = value.cpu()
    for option in ON_DEVICE_OPTIONS:
        if optimizer.defaults.get(option) and not any(
            g.get(option) for g in optimizer.param_groups
        ):
            torch_private.switch_off_default(optimizer, option)


OPTIMIZER = Optimizer()
