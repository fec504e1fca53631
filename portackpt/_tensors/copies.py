"""Copies of many tensors at once, with their strides and overlap kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._adapters import torch_private
from . import identity, layout


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but strided values on some device."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return not torch_private.intercepts_operations(type(tensor)) or torch_private.is_device_backend(
        tensor
    )


def copy_all(
    tensors: Sequence[torch.Tensor], devices: Sequence[torch.device]
) -> list[torch.Tensor]:
    """Plain tensors without history. A meta tensor has no values, so its copy is uninitialised."""
    sources = [torch_private.bare(tensor) for tensor in tensors]
    indices = [index for index, source in enumerate(sources) if is_ordinary(source)]
    ordinary = [sources[index] for index in indices]
    shared = layout.overlaps([layout.place_of(each) for each in ordinary], ordinary.__getitem__)
    blueprints = []
    for position, (index, source) in enumerate(zip(indices, ordinary, strict=True)):
        shape, strides = tuple(source.shape), source.stride()
        blueprints.append(
            layout.Blueprint(
                source.dtype,
                shape,
                devices[index],
                None if strides == layout.c_strides(shape) else strides,
                *shared.get(position, (None, 0)),
            )
        )
    copies = dict(zip(indices, layout.arrange(blueprints), strict=True))
    for index, source in enumerate(sources):
        if index not in copies:
            copies[index] = source.to(devices[index], copy=True)
        elif not source.is_meta:
            layout.copy_values(copies[index], source)
    return [copies[index] for index in range(len(sources))]


def duplicate(wanted: Sequence[tuple[torch.Tensor, torch.device]]) -> list[torch.Tensor]:
    """Each tensor on its device, with its class, `requires_grad` and gradient."""
    real = [(t, device) for t, device in wanted if not nn.parameter.is_lazy(t)]
    gradients = [(t.grad, device) for t, device in real if t.is_leaf and t.grad is not None]
    sources = [*real, *gradients]
    made = copy_all([tensor for tensor, _ in sources], [device for _, device in sources])
    data, new_gradients = iter(made), iter(made[len(real) :])
    duplicates = []
    for tensor, device in wanted:
        if nn.parameter.is_lazy(tensor):
            cls: Any = type(tensor)
            duplicates.append(cls(tensor.requires_grad, device=device, dtype=tensor.dtype))
            continue
        duplicates.append(identity.dress_like(next(data), tensor))
        if tensor.is_leaf and tensor.grad is not None:
            duplicates[-1].grad = next(new_gradients)
    return duplicates
