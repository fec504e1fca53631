"""Tensors that a Transformers model computes, and that its state dict or its folder leaves out.

They are non-persistent buffers, such as rotary frequencies, and a few tables of positions.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Container, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from ..._engine.findings import Lost, Restored
from ..._engine.plan import Action, Load, LoadPhase
from ..._engine.planner import Planner
from ..torch import copies, torch_private
from ..torch.modules import structure
from ..transformers import is_published

_WIPED = (
    "if to_empty() has erased its values, remove that call; otherwise pass attributes=True to "
    "compute it again"
)


def plan(planner: Planner, model: Any, path: str, saved: Container[str]) -> set[str]:
    """Compute those on the meta device, as `from_pretrained` does.

    Returns the keys of the state dict that the file need not have.
    """
    request, excused = planner.request, set[str]()
    checks = is_published(request.file) and not request.keeps_attributes
    for owner, module, prefix, tensors in _constants(model, saved):
        is_due = checks or any(tensor.is_meta for tensor in tensors.values())
        values = _computed(owner, module, tensors) if is_due else {}
        for name, tensor in tensors.items():
            where, value = structure.path_of_key(path, prefix + name), values.get(name)
            if value is not None or not tensor.is_meta:
                excused.add(prefix + name)
            if value is None or request.excludes(where):
                continue
            if not tensor.is_meta and (not checks or _is_close(tensor, value)):
                continue
            if tensor.is_meta or request.takes_attributes:
                planner.report(Restored(where, where))
                planner.add(Load(where, LoadPhase.MODULES, _Assign(model, module, tensor, value)))
            else:
                planner.report(
                    Lost(
                        where,
                        "not stored",
                        "differs from what the model computes",
                        _WIPED,
                    )
                )
    return excused


def _constants(model: Any, saved: Container[str]) -> Iterator[tuple[Any, Any, str, dict[str, Any]]]:
    """Each module that has some, with the nearest model around it and its prefix."""
    owners, seen = {"": model}, set[int]()
    unsaved = {key for key in model._keys_to_ignore_on_save or () if key not in saved}
    for module, prefix, *_ in structure.mounts(model):
        if isinstance(module, transformers.PreTrainedModel):
            owners[prefix] = module
        transient = getattr(module, torch_private.NON_PERSISTENT, ())
        members = {**torch_private.parameters(module), **torch_private.buffers(module)}
        tensors = {
            name: tensor
            for name, tensor in members.items()
            if (name in transient and prefix + name not in saved) or prefix + name in unsaved
            if tensor is not None and not torch_private.is_sharded(tensor)
        }
        if tensors and id(module) not in seen:
            seen.add(id(module))
            yield owners[structure.split_key(prefix, owners)[0]], module, prefix, tensors


def _shadow(module: Any) -> Any:
    """A copy that an initializer may write to, whose tensors have no memory."""
    made = copy.copy(module)
    vars(made).update(
        {k: copy.copy(v) for k, v in vars(made).items() if isinstance(v, (dict, set))}
    )
    for table in vars(made), torch_private.parameters(made), torch_private.buffers(made):
        for name, tensor in table.items():
            if isinstance(tensor, torch.Tensor):
                blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                is_parameter = isinstance(tensor, nn.Parameter)
                table[name] = nn.Parameter(blank, False) if is_parameter else blank
    children = torch_private.submodules(made)
    children.update({name: _shadow(each) for name, each in children.items() if each is not None})
    return made


@torch.no_grad()
def _computed(owner: Any, module: Any, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those that the model's initializer sets in full, and the same way each time."""
    runs = []
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        for filler in 0, 1:
            shadow = _shadow(module)
            for name, tensor in tensors.items():
                room = torch.full(tensor.shape, filler, dtype=tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(shadow, name, nn.Parameter(room, False) if is_parameter else room)
            try:
                owner._init_weights(shadow)
            except (RuntimeError, NotImplementedError):  # it needs the values of other tensors
                return {}
            runs.append({name: getattr(shadow, name) for name in tensors})
    return {
        name: value.detach()
        for name, value in runs[0].items()
        if isinstance(value, torch.Tensor) and value.is_cpu and value.shape == tensors[name].shape
        if torch.equal(value, runs[1][name])
    }


def _is_close(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """It may have been computed on another device or in another dtype."""
    if not copies.is_ordinary(tensor) or copies.is_freed(tensor):
        return True
    own = tensor.detach().cpu()
    return torch.allclose(own, value.to(own.dtype), 0.02, 0.01 * own.is_floating_point())


@dataclasses.dataclass(eq=False)
class _Assign(Action):
    model: nn.Module
    module: nn.Module
    tensor: torch.Tensor
    value: torch.Tensor

    @torch.no_grad()
    def run(self, values: dict[Any, Any]) -> None:
        if not self.tensor.is_meta:
            self.tensor.copy_(self.value)
            return
        beside = (p for each in (self.module, self.model) for p in each.parameters())
        new = self.value.to(next((p.device for p in beside if not p.is_meta), "cpu"), copy=True)
        if isinstance(self.tensor, nn.Parameter):
            new = nn.Parameter(new, self.tensor.requires_grad)
        vars(new).update(vars(self.tensor))
        torch_private.become(self.tensor, new)
