"""What a tensor object is besides its values: its class, its flags and its attributes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._adapters import torch_private

PLAIN_CLASSES = (torch.Tensor, nn.Parameter)


def class_of(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class to give a copy, whichever device that is on."""
    if not torch_private.intercepts_operations(type(tensor)):
        return type(tensor)
    return nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """A stand-in's attributes are its insides, not the user's."""
    return {} if torch_private.intercepts_operations(type(tensor)) else vars(tensor)


def dress(data: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    """`data` as an object of class `cls`: itself if that is a plain tensor."""
    requires_grad = requires_grad and (data.is_floating_point() or data.is_complex())
    if cls is torch.Tensor:
        return data.requires_grad_() if requires_grad else data
    if not torch_private.intercepts_operations(type(data)):
        return torch_private.as_class(cls, data, requires_grad)
    if issubclass(cls, nn.Parameter):
        return nn.Parameter(data, requires_grad)
    return data.requires_grad_(requires_grad)


def dress_like(data: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    return dress(data, class_of(original), original.requires_grad and original.is_leaf)
