"""The numbers that modules update by themselves, which a framework's state dict leaves out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._backends.python.class_code import Attribute
from .._backends.torch import torch_private
from .._backends.torch.modules import structure

_NUMBERS = (bool, int, float)


def _counters(model: torch.nn.Module) -> Iterator[tuple[str, Attribute]]:
    """Not one that changes with a tensor that is not saved, as a length does with its table."""
    for mount in structure.mounts(model):
        own = vars(module := mount.module)
        unsaved = {name for name, value in own.items() if isinstance(value, torch.Tensor)}
        unsaved.update(getattr(module, torch_private.NON_PERSISTENT))
        for name in [name for name, value in own.items() if type(value) in _NUMBERS]:
            attribute = Attribute(module, name)
            if attribute.is_updated and not (unsaved and unsaved & attribute.companions()):
                yield mount.prefix + name, attribute


def of(model: torch.nn.Module) -> dict[str, Any]:
    """Such as a count of calls or an annealed temperature, by dotted keys."""
    return {key: vars(each.holder)[each.name] for key, each in _counters(model)}


def put(model: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """The model's own code decides which attributes a file may set."""
    for key, each in _counters(model):
        if type(saved.get(key)) in _NUMBERS:
            vars(each.holder)[each.name] = saved[key]
