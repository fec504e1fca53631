"""What a tensor object is besides its values: its class, its flags and its attributes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..._engine.kind import Parts
from ..python.objects import attributes_in, own_attributes, set_attribute
from . import paging, torch_private

PLAIN_CLASSES = (torch.Tensor, nn.Parameter)


def class_of(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class to give a copy, whichever device that is on."""
    if not torch_private.intercepts_operations(type(tensor)):
        return type(tensor)
    return nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those of a tensor that intercepts operations are its insides, not the user's."""
    if torch_private.intercepts_operations(type(tensor)):
        return {}
    return paging.without_marks(vars(tensor))


def flags_of(tensor: torch.Tensor) -> dict[str, int]:
    """History is not saved, so a tensor that only had a gradient through it has none."""
    is_trained = tensor.requires_grad and tensor.is_leaf
    flags = {"parameter": isinstance(tensor, nn.Parameter), "requires_grad": is_trained}
    return {name: 1 for name, is_set in flags.items() if is_set}


def _overrides(cls: type, method: str) -> bool:
    return getattr(cls, method, None) is not getattr(torch.Tensor, method, None)


def state_of(tensor: torch.Tensor) -> Parts:
    """As `copy` and `pickle` would take it. What is meant for `__setstate__` is one extra."""
    cls: Any = type(tensor)
    if cls in PLAIN_CLASSES or class_of(tensor) is not cls:
        return Parts(dict(attributes_of(tensor)), {})
    state: Any = (
        cls.__getstate__(tensor) if _overrides(cls, "__getstate__") else own_attributes(tensor)
    )
    if _overrides(cls, "__setstate__"):
        return Parts({}, {} if state is None else {"state": state})
    return attributes_in(state)


def set_state(tensor: Any, parts: Parts) -> None:
    for name, value in paging.without_marks(parts.items).items():  # an older file has them
        set_attribute(tensor, name, value)
    if "state" in parts.extras and _overrides(type(tensor), "__setstate__"):
        tensor.__setstate__(parts.extras["state"])


def as_class(data: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    """`data` as an object of class `cls`: itself if that is a plain tensor."""
    requires_grad = requires_grad and (data.is_floating_point() or data.is_complex())
    if cls is torch.Tensor:
        return data.requires_grad_() if requires_grad else data
    if not torch_private.intercepts_operations(type(data)):
        return torch_private.as_class(cls, data, requires_grad)
    if issubclass(cls, nn.Parameter):
        return nn.Parameter(data, requires_grad)
    return data.requires_grad_(requires_grad)


def as_like(data: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    return as_class(data, class_of(original), original.requires_grad and original.is_leaf)
