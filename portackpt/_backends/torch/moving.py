"""Moves the tensors of a tree to other devices, in place."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import nn

from ..._engine.destinations import Destination, Destinations
from ..._engine.placement import FollowsDevices
from ..._engine.walk import substitute
from ..._errors import DeviceError
from ..._file import paths
from ..._printable import listed
from . import copies, identity, torch_private


def check(where: Destinations) -> None:
    # What the tree's own history holds will be free once that is dropped.
    held = torch_private.held_by(each.array for each in _tensors(where))
    _refuse_held(where, [each for each in _kept(where) if id(each.array) not in held])


def move(where: Destinations) -> Any:
    if _drop_history(where):
        where.survey(where.tree)
    kept = {id(each.array): each for each in _kept(where)}
    _refuse_held(where, list(kept.values()))
    moving = [each for each in _tensors(where) if each.device != each.origin]
    # Everything is copied before anything changes, in case a device runs out of memory.
    copied = copies.duplicate([(each.array, each.device) for each in moving])
    rnns = _rnns(where) if moving else []
    for rnn in rnns:
        torch_private.release_weights(rnn)
    pairs = [(each.array, new) for each, new in zip(moving, copied, strict=True)]
    _substitute(where, {id(old): new for old, new in pairs if id(old) not in kept})
    for tensor, new in pairs:
        identity.set_state(new, identity.state_of(tensor))
        if id(tensor) in kept:
            _become(tensor, new)
    for rnn in rnns:
        torch_private.adopt_weights(rnn)
    for path, obj, kind, _ in where.stateful:
        if isinstance(kind, FollowsDevices):
            kind.adapt_to_devices(obj, path, where.placement)
    return where.tree


def _drop_history(where: Destinations) -> bool:
    """Returns whether any tensor has changed."""
    tensors = [each.array for each in _tensors(where)]
    members = {id(tensor) for tensor in tensors}
    replacements, has_history = {}, any(tensor.grad_fn is not None for tensor in tensors)
    for tensor in tensors:
        if (base := torch_private.base_of(tensor)) is None:
            if tensor.grad_fn is not None:
                tensor.detach_()
        elif tensor.grad_fn is not None or (
            where.decided is None and not tensor.requires_grad and id(base) in members
        ):
            replacements[id(tensor)] = tensor.detach()  # a view cannot let go of its base
    _substitute(where, replacements)
    return has_history or bool(replacements)


def _substitute(where: Destinations, replacements: dict[int, torch.Tensor]) -> None:
    if replacements:
        tables = [table for _, table in where.side_attributes]
        where.tree = substitute([where.tree, tables], replacements)[0]


def _kept(where: Destinations) -> list[Destination]:
    """The tensors that move and must stay the same objects. With `decided`, that is all of them."""
    bound = {
        id(parameter)
        for visit in where.stateful
        if visit.kind.name == "optimizer"
        for group in getattr(visit.obj, "param_groups", ())
        for parameter in group["params"]
    }
    return [
        each
        for each in _tensors(where)
        if each.device != each.origin
        and each.array.grad_fn is None
        and (
            where.decided is not None
            or id(each.array) in bound
            or each.array.requires_grad
            or isinstance(each.array, nn.Parameter)
        )
    ]


def _refuse_held(where: Destinations, kept: list[Destination]) -> None:
    rnns = _rnns(where)
    scripts = [v.obj for v in where.stateful if isinstance(v.obj, torch.jit.ScriptModule)]
    scripted = {id(t) for module in scripts for t in (*module.parameters(), *module.buffers())}

    def is_stuck(tensor: torch.Tensor, device: str) -> bool:
        if nn.parameter.is_lazy(tensor):
            return False
        if torch_private.can_assign(tensor, device):
            is_trained = tensor.requires_grad and id(tensor) not in scripted
            return is_trained and torch_private.is_held(tensor)
        return torch_private.is_held(tensor) or torch_private.has_foreign_weak_references(
            tensor, rnns
        )

    stuck = [each for each in kept if is_stuck(each.array, each.device)]
    if stuck:
        gc.collect()  # a graph that nobody can reach any more holds nothing
        stuck = [each for each in stuck if is_stuck(each.array, each.device)]
    if stuck:
        names = listed([paths.shown(each.path) for each in stuck], 1)
        raise DeviceError(
            f"cannot move {names} to {stuck[0].device}: an autograd graph, a view or a weak "
            "reference outside the tree still holds it",
            "call backward() or delete the outputs that were computed from it, or use "
            "portackpt.clone",
        )


def _rnns(where: Destinations) -> list[nn.RNNBase]:
    return [visit.obj for visit in where.stateful if isinstance(visit.obj, nn.RNNBase)]


def _become(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        torch_private.become(tensor, new)
        return
    gradient, tensor.grad, new.grad = new.grad, None, None
    torch_private.become(tensor, new)
    tensor.grad = gradient


def _tensors(where: Destinations) -> list[Destination]:
    return [each for each in where.arrays.values() if isinstance(each.array, torch.Tensor)]
