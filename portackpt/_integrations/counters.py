"""The values that modules update by themselves, which a framework's state dict leaves out."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._backends.python.class_code import Attribute
from .._backends.torch import torch_private
from .._backends.torch.modules import structure

_ATOMS = (bool, int, float, type(None))


class _NotPlainError(Exception):
    """Any other object may lead to the trainer's state, and from there to the data."""


def _is_data(tensor: torch.Tensor) -> bool:
    """A parameter that is also kept in a list belongs to the state dict."""
    is_trained = isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
    return not (is_trained or tensor.is_meta)


def _packed(value: Any) -> Any:
    """A copy on the CPU that says which of its tensors were elsewhere."""
    kind = type(value)
    if kind in _ATOMS or isinstance(value, (np.number, np.bool_)):
        return value
    if kind is list:
        return [_packed(each) for each in value]
    if kind is tuple:
        return {"tuple": _packed(list(value))}
    if kind is deque:
        return {"deque": _packed(list(value)), "maxlen": value.maxlen}
    if kind is dict and all(type(key) in (str, int) for key in value):
        return {"dict": {key: _packed(each) for key, each in value.items()}}
    if isinstance(value, torch.Tensor) and _is_data(value):
        copy = value.detach().to("cpu", copy=True)
        if type(copy) is torch.Tensor:  # a shard, for one, is not
            return {"tensor": copy, "on_cpu": value.is_cpu}
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return value.copy()
    raise _NotPlainError


def _unpacked(saved: Any, own: Any, device: torch.device) -> Any:
    """A tensor goes where `own` is, or to `device` if training had taken it off the CPU."""
    match saved:
        case list():
            return [_unpacked(each, None, device) for each in saved]
        case {"tuple": items}:
            return tuple(_unpacked(items, None, device))
        case {"deque": items, "maxlen": maxlen}:
            return deque(_unpacked(items, None, device), maxlen)
        case {"dict": items}:
            return {key: _unpacked(each, None, device) for key, each in items.items()}
        case {"tensor": tensor, "on_cpu": on_cpu}:
            if isinstance(own, torch.Tensor) and not (own.is_cpu or own.is_meta):
                return tensor.to(own.device, copy=True)
            return tensor.to("cpu" if on_cpu else device, copy=True)
    return saved


def _filled(own: Any, new: Any) -> Any:
    """`own` with the contents of `new`, since others may refer to it; or `new` if it cannot be."""
    if type(own) is not type(new):
        return new
    if isinstance(own, (list, deque, dict)):
        own.clear()
        own.update(new) if isinstance(own, dict) else own.extend(new)
        return own
    if isinstance(own, (torch.Tensor, np.ndarray)) and all(
        getattr(own, name, None) == getattr(new, name, None)
        for name in ("shape", "dtype", "device")
    ):
        own[...] = new
        return own
    return new


def _mounts(model: torch.nn.Module) -> Iterator[structure.Mount]:
    """Not metrics: Lightning resets them just after it saves, and not again when it resumes."""
    for mount in structure.mounts(model):
        if not any(c.__module__.startswith("torchmetrics.") for c in type(mount.module).__mro__):
            yield mount


def _unsaved(module: torch.nn.Module) -> dict[str, Any]:
    transient = getattr(module, torch_private.NON_PERSISTENT)
    buffers = {name: t for name, t in torch_private.buffers(module).items() if name in transient}
    return structure.plain_attributes(module) | buffers


def _tables(counter: Attribute) -> Iterator[str]:
    """What has to agree with a number, as a table with its length; not each step's latest batch."""
    for name in counter.companions():
        writers = counter.beside(name).writers
        if counter.is_compared or not any(w == "forward" or w.endswith("_step") for w in writers):
            yield name


def _state(module: torch.nn.Module, values: dict[str, Any]) -> set[str]:
    """The names of those among `values` that are this module's to update."""
    found = {name for name in values if Attribute(module, name).is_updated}
    for name in [name for name in found if type(values[name]) in (int, float)]:
        found |= {
            table
            for table in _tables(Attribute(module, name))
            if isinstance(values.get(table), (torch.Tensor, np.ndarray))
        }
    # A dict that the constructor fills from its arguments holds settings, as peft's scales are.
    return {
        name
        for name in found
        if type(values[name]) is not dict
        or (values[name] and not Attribute(module, name).is_setting)
    }


def of(model: torch.nn.Module) -> dict[str, Any]:
    """Such as a count of calls or a running mean, by dotted keys. Each rank has its own."""
    found = {}
    for mount in _mounts(model):
        values = _unsaved(mount.module)
        for name in sorted(_state(mount.module, values)):
            with contextlib.suppress(_NotPlainError, RecursionError):
                found[mount.prefix + name] = _packed(values[name])
    return found


def put(
    model: torch.nn.Module,
    ranks: Sequence[dict[str, Any]],
    rank: int,
    world_size: int,
    device: torch.device,
) -> None:
    """`ranks` has what `of` gave on each rank. With another number of them, all get the first's.

    The model's own code decides which attributes a file may set.
    """
    by_prefix: dict[str, dict[str, Any]] = {}
    for key, saved in ranks[rank if len(ranks) == world_size else 0].items() if ranks else ():
        name = key.rpartition(".")[2]
        by_prefix.setdefault(key.removesuffix(name), {})[name] = saved
    for module, prefix, *_ in _mounts(model):
        if prefix not in by_prefix:
            continue
        own, buffers = _unsaved(module), torch_private.buffers(module)
        home = next((p.device for p in module.parameters() if not (p.is_cpu or p.is_meta)), device)
        new = {
            name: _unpacked(saved, own.get(name), home)
            for name, saved in by_prefix[prefix].items()
            if name in own or not hasattr(module, name)
        }
        for name in _state(module, new):
            is_kept = not Attribute(module, name).is_assigned
            table = buffers if name in buffers else vars(module)
            table[name] = _filled(own.get(name), new[name]) if is_kept else new[name]
