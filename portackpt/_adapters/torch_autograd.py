"""Changing a tensor's device without changing which object it is. None of this is public torch."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .torch_private import intercepts_operations

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def is_pinned(leaf: torch.Tensor) -> bool:
    """Whether a graph or a view holds `leaf`, beyond the node that a finished backward leaves."""
    accumulator = torch.autograd.graph.get_gradient_edge(leaf) if leaf.requires_grad else None
    return bool(leaf._use_count() > (1 if accumulator is None else 2))  # type: ignore[attr-defined]


def held_by(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the tensors that these keep alive, as their bases or through their histories."""
    held: set[int] = set()
    pending: list[Any] = []
    for tensor in tensors:
        held.add(id(tensor._base))
        pending.append(tensor.grad_fn)
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            held.add(id(getattr(node, "variable", None)))
            pending += (following for following, _ in node.next_functions)
    return held


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def can_assign(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether `tensor.data = ...` can take it to `device`, as between the CPU and a GPU."""
    there = torch.empty(0, device=device)
    return (
        not intercepts_operations(type(tensor))
        and not intercepts_operations(type(there))
        and torch._has_compatible_shallow_copy_type(torch.empty(0, device=tensor.device), there)
    )


def has_foreign_weak_references(tensor: torch.Tensor, rnns: Iterable[nn.RNNBase]) -> bool:
    own = {id(reference) for rnn in rnns for reference in getattr(rnn, "_flat_weight_refs", ())}
    return any(id(reference) not in own for reference in weakref.getweakrefs(tensor))


def release_weights(rnn: nn.RNNBase) -> None:
    """Drop its weak references to its weights, which would forbid a swap."""
    rnn._flat_weight_refs = []


def adopt_weights(rnn: nn.RNNBase) -> None:
    with torch.no_grad():
        rnn._init_flat_weights()


def become(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give `tensor` the data of `new`, which has its class and flags and is used up."""
    if can_assign(tensor, new.device):
        tensor.data = new.data
        return
    hooks = {name: table for name in _HOOK_TABLES if (table := getattr(tensor, name, None))}
    torch.utils.swap_tensors(tensor, new)  # type: ignore[no-untyped-call]
    for name, table in hooks.items():
        setattr(tensor, name, table)
