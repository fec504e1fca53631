"""Copies of many tensors at once, with their strides and overlap kept."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._engine import registry
from ..._engine.leaf import Memory, Spec
from ..._engine.walk import arrays_in
from ..._errors import UnsupportedError
from ..._file.strides import span
from . import dtensors, identity, layout, subclasses, torch_private


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but strided values on some device."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    is_stand_in = torch_private.intercepts_operations(type(tensor))
    return not is_stand_in or torch_private.is_device_backend(tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether an ordinary tensor reaches past its storage, so that reading it would crash."""
    if tensor.is_meta or not tensor.numel() or torch_private.intercepts_operations(type(tensor)):
        return False
    end = tensor.storage_offset() + span(tensor.shape, tensor.stride())
    return bool(end * tensor.itemsize > tensor.untyped_storage().nbytes())


def _copy_all(tensors: Sequence[torch.Tensor], devices: Sequence[str]) -> list[torch.Tensor]:
    """Plain tensors without history. A meta tensor has no values, so its copy is uninitialised."""
    sources = [t if subclasses.is_subclass(t) else torch_private.bare(t) for t in tensors]
    indices = [index for index, source in enumerate(sources) if is_ordinary(source)]
    ordinary = [sources[index] for index in indices]
    if any(map(is_freed, ordinary)):
        raise UnsupportedError(
            "a tensor has no data to copy, since FSDP or offloading has freed its storage",
            "copy the model's state_dict() instead, or materialise the tensor first",
        )
    shared = layout.overlaps([layout.place_of(each) for each in ordinary], ordinary.__getitem__)
    specs = []
    for position, (index, source) in enumerate(zip(indices, ordinary, strict=True)):
        storage, offset = shared.get(position, (None, 0))
        dtype, shape, _, strides, *_ = layout.spec_of(source)
        specs.append(Spec(dtype, shape, devices[index], strides, storage, offset))
    copies = dict(zip(indices, layout.arrange(specs, Memory.ORDINARY), strict=True))
    for index, source in enumerate(sources):
        if index not in copies:
            copies[index] = _copy_other(source, devices[index])
        elif not source.is_meta:
            layout.copy_values(copies[index], source)
    return [copies[index] for index in range(len(sources))]


def _copy_other(tensor: torch.Tensor, device: str) -> torch.Tensor:
    def copy_inner(inner: list[torch.Tensor]) -> list[torch.Tensor]:
        """One that is kept apart, such as a scale on the CPU, stays there."""
        return _copy_all(
            inner, [device if t.device == tensor.device else str(t.device) for t in inner]
        )

    if tensor.is_meta and (share := dtensors.share_like(tensor, tuple(tensor.shape), "")):
        return dtensors.around(_copy_all([dtensors.local_of(tensor)], [device])[0], share)
    if subclasses.is_flattened(tensor):
        return subclasses.mapped(tensor, copy_inner)
    if subclasses.is_subclass(tensor):
        kind = registry.REGISTERED[type(tensor)]
        parts = kind.split(tensor)
        held = [each for _, each in arrays_in(list(parts))]
        memo = dict(zip(map(id, held), copy_inner(held), strict=True))
        made: torch.Tensor = kind.build(type(tensor), None, copy.deepcopy(parts, memo))
        return made
    return tensor.to(device, copy=True)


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
