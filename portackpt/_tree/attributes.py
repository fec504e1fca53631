"""Tensors and stateful objects that a module holds as plain attributes, alone or in containers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from .._format import paths
from .modules import MODULE, plain_attributes
from .objects import STATEFUL
from .registry import kind_of, kind_of_class
from .walk import named_children, walk

_CONTAINERS = (tuple, list, dict, deque)


def _held(
    value: Any, is_wanted: Callable[[type], bool], path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    if is_wanted(type(value)):
        yield path, value
    elif isinstance(value, _CONTAINERS) and id(value) not in above:
        kind = kind_of(value)
        classes = set(map(type, value.values() if isinstance(value, dict) else value))
        if kind is None or not any(is_wanted(c) or issubclass(c, _CONTAINERS) for c in classes):
            return
        for name, _, child in named_children(kind, value):
            yield from _held(child, is_wanted, paths.join(path, name), (*above, id(value)))


def held_tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return _held(value, _is_tensor)


def held_stateful(value: Any) -> Iterator[tuple[str, Any]]:
    """Not modules: one that is kept out of the module's children is meant to be left alone."""
    return _held(value, _is_stateful)


def _is_tensor(cls: type) -> bool:
    return issubclass(cls, torch.Tensor)


def _is_stateful(cls: type) -> bool:
    kind = kind_of_class(cls)
    return kind is not None and kind.stateful and kind is not MODULE


def refers_back(obj: Any, module: torch.nn.Module) -> bool:
    """Whether it is the module's owner, such as a trainer, rather than a part of it."""
    return kind_of(obj) is STATEFUL and any(visit.obj is module for visit in walk(obj))


def stateful_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Those that hold optimizers, schedulers, generators and the like, and none of its owners."""
    return {
        name: value
        for name, value in plain_attributes(module).items()
        if (held := list(held_stateful(value)))
        and not any(refers_back(obj, module) for _, obj in held)
    }


def tensor_attributes(module: torch.nn.Module, members: Container[int]) -> dict[str, Any]:
    """Those that hold a tensor other than the model's parameters and buffers, given by id."""
    return {
        name: value
        for name, value in plain_attributes(module).items()
        if any(id(tensor) not in members for _, tensor in held_tensors(value))
    }
