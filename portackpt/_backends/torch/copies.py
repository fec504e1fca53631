"""Copies of many tensors at once, with their strides and overlap kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._engine.leaf import Memory, Spec
from . import identity, layout, torch_private


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but strided values on some device."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return not torch_private.intercepts_operations(type(tensor)) or torch_private.is_device_backend(
        tensor
    )


def _copy_all(tensors: Sequence[torch.Tensor], devices: Sequence[str]) -> list[torch.Tensor]:
    """Plain tensors without history. A meta tensor has no values, so its copy is uninitialised."""
    sources = [torch_private.bare(tensor) for tensor in tensors]
    indices = [index for index, source in enumerate(sources) if is_ordinary(source)]
    ordinary = [sources[index] for index in indices]
    shared = layout.overlaps([layout.place_of(each) for each in ordinary], ordinary.__getitem__)
    specs = []
    for position, (index, source) in enumerate(zip(indices, ordinary, strict=True)):
        storage, offset = shared.get(position, (None, 0))
        dtype, shape, _, strides, *_ = layout.spec_of(source)
        specs.append(Spec(dtype, shape, devices[index], strides, storage, offset))
    copies = dict(zip(indices, layout.arrange(specs, Memory.ORDINARY), strict=True))
    for index, source in enumerate(sources):
        if index not in copies:
            copies[index] = source.to(devices[index], copy=True)
        elif not source.is_meta:
            layout.copy_values(copies[index], source)
    return [copies[index] for index in range(len(sources))]


def duplicate(wanted: Sequence[tuple[torch.Tensor, str]]) -> list[torch.Tensor]:
    """Each tensor on its device, with its class, `requires_grad` and gradient."""
    real = [(t, device) for t, device in wanted if not nn.parameter.is_lazy(t)]
    gradients = [(t.grad, device) for t, device in real if t.is_leaf and t.grad is not None]
    sources = [*real, *gradients]
    made = _copy_all([tensor for tensor, _ in sources], [device for _, device in sources])
    data, new_gradients = iter(made), iter(made[len(real) :])
    duplicates = []
    for tensor, device in wanted:
        if nn.parameter.is_lazy(tensor):
            cls: Any = type(tensor)
            duplicates.append(cls(tensor.requires_grad, device=device, dtype=tensor.dtype))
            continue
        duplicates.append(identity.as_like(next(data), tensor))
        if tensor.is_leaf and tensor.grad is not None:
            duplicates[-1].grad = next(new_gradients)
    return duplicates
