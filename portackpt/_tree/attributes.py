"""Tensors that a module holds as plain attributes, alone or in containers."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import torch

from .._format import paths
from .modules import plain_attributes
from .registry import kind_of
from .walk import named_children

_CONTAINERS = (tuple, list, dict, deque)


def held_tensors(
    value: Any, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, _CONTAINERS) and id(value) not in above:
        kind = kind_of(value)
        members = value.values() if isinstance(value, dict) else value
        if kind is None or not any(isinstance(m, (torch.Tensor, *_CONTAINERS)) for m in members):
            return
        for name, _, child in named_children(kind, value):
            yield from held_tensors(child, paths.join(path, name), (*above, id(value)))


def tensor_attributes(module: torch.nn.Module, members: Container[int]) -> dict[str, Any]:
    """Those that hold a tensor other than the model's parameters and buffers, given by id."""
    return {
        name: value
        for name, value in plain_attributes(module).items()
        if any(id(tensor) not in members for _, tensor in held_tensors(value))
    }
