"""Handing an optimizer its state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...._engine.kind import Unstorable
from ...python.validation import check_small
from .. import torch_private

_SCALARS = ("step", "eta", "mu", "mu_product")


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """A wrapper may leave them to the optimizer inside it."""
    groups = getattr(optimizer, "param_groups", None)
    if groups is None and (inner := inner_optimizers(optimizer)):
        return groups_of(inner[0])
    return groups or []


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Those in its attributes, and in theirs."""
    found = [optimizer]
    for outer in found:
        for each in getattr(outer, "__dict__", {}).values():
            if isinstance(each, torch.optim.Optimizer) and all(each is not f for f in found):
                found.append(each)
    return found[1:]


def _family(optimizer: Any) -> list[Any]:
    return [each for each in (optimizer, *inner_optimizers(optimizer)) if hasattr(each, "__dict__")]


def core_of(optimizer: Any) -> Any:
    """The optimizer itself, or the one in it that the options are for. It may be None."""
    return next((o for o in _family(optimizer) if torch_private.OPTIMIZER_MARK in vars(o)), None)


def is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def overrides_load(optimizer: Any) -> bool:
    return type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict


def has_load_code(optimizer: Any) -> bool:
    """Whether code that is not torch's sees the state before the optimizer has it."""
    return overrides_load(optimizer) or bool(torch_private.optimizer_load_hooks(optimizer)[0])


def check(state: Mapping[Any, Any]) -> None:
    """Torch makes tensors of these scalars, and would do so of a range of any length too."""
    for entry in state.values():
        if isinstance(entry, nn.Module):
            raise Unstorable("an optimizer with a module as a parameter's state")
        for name in _SCALARS if isinstance(entry, dict) else ():
            check_small(entry.get(name))


def hand_over(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """`load_state_dict`, except that state keeps its dtype and is not copied.

    The groups and the table of state stay the objects that they are, since wrappers share them.
    """
    family = _family(optimizer)
    before = [(own := vars(each), own.get("param_groups"), own.get("state")) for each in family]
    if overrides_load(optimizer):
        _through_override(optimizer, state_dict, family)
    else:
        _directly(optimizer, state_dict)
    for attributes, groups, states in before:
        if isinstance(groups, list) and len(groups) == len(attributes["param_groups"]):
            for old, new in zip(groups, attributes["param_groups"], strict=True):
                _refill(old, new)
            attributes["param_groups"] = groups
        if isinstance(states, dict) and isinstance(attributes["state"], dict):
            attributes["state"] = _refill(states, attributes["state"])


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old is not new:
        old.clear()
        old.update(new)
    return old


def _directly(optimizer: Any, state_dict: dict[str, Any]) -> None:
    parameters = parameters_of(optimizer)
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


def _through_override(optimizer: Any, state_dict: dict[str, Any], family: list[Any]) -> None:
    """The base class casts state to its parameter's dtype and device, so that is undone."""
    ours = {n: dict(state) for n, state in state_dict["state"].items() if isinstance(state, dict)}
    optimizer.load_state_dict(state_dict)
    tables = [table for each in family if isinstance(table := vars(each).get("state"), dict)]
    for number, parameter in enumerate(parameters_of(optimizer)):
        for state in (table[parameter] for table in tables if parameter in table):
            for key, value in ours.get(number, {}).items():
                now = state.get(key)
                if (
                    isinstance(value, torch.Tensor)
                    and isinstance(now, torch.Tensor)
                    and now.shape == value.shape
                    and now.dtype == parameter.dtype
                    and (now.dtype, now.device) != (value.dtype, value.device)
                ):
                    state[key] = value
