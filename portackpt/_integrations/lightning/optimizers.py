"""Lightning knows an optimizer's parameters by position. This names them, and matches the names.

It also gives each rank its part of the state dict of a `ZeroRedundancyOptimizer`.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..._backends.torch.modules import structure
from ..._backends.torch.optimizers.state import parameters_of
from ..._errors import MismatchError
from ..._printable import listed
from .directories import Unread

Names = list[list[str]]  # of each parameter of each group

_LISTED = 6


def _names_by_id(modules: dict[str, torch.nn.Module]) -> dict[int, list[str]]:
    """A tied parameter has several. Each module comes with what its names begin with."""
    names: dict[int, list[str]] = {}
    for start, outermost in modules.items():
        for module, prefix, *_ in structure.mounts(outermost):
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                names.setdefault(id(parameter), []).append(start + prefix + name)
    return names


def _names_by_position() -> Iterator[str]:
    """For the parameters that lie outside the module."""
    return (f"#{number}" for number in itertools.count())


def with_names(
    state: dict[str, Any], optimizer: Any, modules: dict[str, torch.nn.Module]
) -> dict[str, Any]:
    """The state dict with torch's `param_names`, by which `restore` matches too."""
    known, groups = _names_by_id(modules), state.get("param_groups", [])
    members = [group["params"] for group in optimizer.param_groups]
    if not groups or [len(group["params"]) for group in groups] != list(map(len, members)):
        return state  # a state dict of its own design, or a rank that holds none
    strays = _names_by_position()
    named = [
        {**group, "param_names": [min(known.get(id(p)) or [next(strays)]) for p in parameters]}
        for group, parameters in zip(groups, members, strict=True)
    ]
    return {**state, "param_groups": named}


def require_same_order(saved: dict[str, Any], module: torch.nn.Module) -> None:
    """Without names, state goes by position. The keys of the `saved` state dict show the order."""
    own = dict(module.named_parameters())
    pairs = zip((k for k in saved if k in own), (k for k in own if k in saved), strict=True)
    if swapped := next((pair for pair in pairs if pair[0] != pair[1]), None):
        raise MismatchError(
            f"the saved optimizer state has no parameter names, and state_dict has {swapped[0]} "
            f"where the module has {swapped[1]}",
            "declare the layers in the saved order until ExactResume has saved once, or leave "
            "ExactResume out to match by position anyway",
        )


def take_names(state: dict[str, Any]) -> Names | None:
    """Removes them, since an optimizer that has names refuses a later group without."""
    names = [group.pop("param_names", None) for group in state.get("param_groups", [])]
    return names if names and None not in names else None


def matched(
    state: dict[str, Any], saved: Names, optimizer: Any, module: torch.nn.Module, path: str
) -> dict[str, Any]:
    """The state dict that this optimizer would have made, with its parameters in its order."""
    known, strays = _names_by_id({"": module}), _names_by_position()
    groups: list[dict[str, Any]] = []
    moved: dict[Any, int] = {}
    for number in range(max(len(saved), len(optimizer.param_groups))):
        in_file, in_target = number < len(saved), number < len(optimizer.param_groups)
        group = state["param_groups"][number] if in_file else {"params": []}
        left = dict(zip(saved[number] if in_file else [], group["params"], strict=True))
        lacking, start = [], len(moved)
        for parameter in optimizer.param_groups[number]["params"] if in_target else []:
            aliases = known.get(id(parameter)) or [next(strays)]
            if (name := next((alias for alias in aliases if alias in left), None)) is None:
                lacking.append(min(aliases))
            else:
                moved[left.pop(name)] = len(moved)
        if left or lacking or in_file != in_target:
            raise MismatchError(
                f"{path}/param_groups/{number} has [{listed(list(left), _LISTED)}] only in the "
                f"file and [{listed(lacking, _LISTED)}] only in the optimizer",
                "make configure_optimizers build the saved groups in their order, or change "
                "param_names in on_load_checkpoint",
            )
        groups.append({**group, "params": list(range(start, len(moved)))})
    # Keys that are no parameter's stay as they are.
    states = {moved.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": states, "param_groups": groups}


def is_divided(optimizer: Any) -> bool:
    """Whether each rank has the state of only some parameters."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return isinstance(optimizer, zero) and optimizer.world_size > 1


def own_part(optimizer: Any) -> dict[str, Any]:
    """The ranks' parts add up to the state dict that consolidating would give.

    Only rank 0 has the groups. If every part had them, it would pass for the whole state dict of an
    optimizer whose other parameters have not been stepped.
    """
    own = optimizer.optim.state
    part = {"state": {n: own[p] for n, p in enumerate(parameters_of(optimizer)) if p in own}}
    if torch.distributed.get_rank() > 0:
        return part
    return {**part, "param_groups": torch.optim.Optimizer.state_dict(optimizer)["param_groups"]}


def read_for(state: Any, optimizer: Any) -> Any:
    """Of the state that is still `Unread`, this reads what the optimizer keeps on this rank."""
    states = state.get("state") if isinstance(state, dict) else None
    if not (isinstance(states, dict) and any(isinstance(s, Unread) for s in states.values())):
        return state
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    own = set(parameters_of(optimizer.optim if is_divided(optimizer) else optimizer))
    others = {n for n, p in zip(numbers, parameters_of(optimizer), strict=False) if p not in own}
    return {**state, "state": {n: dict(each) for n, each in states.items() if n not in others}}
