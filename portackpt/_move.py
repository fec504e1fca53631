"""`move`: a whole tree to other devices, in place."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ._adapters import torch_private
from ._errors import DeviceError
from ._format import paths
from ._printable import listed
from ._tensors import copies, identity
from ._tensors.placement import DeviceSpec, Placement
from ._tree import optimizers
from ._tree.destinations import Destination, Destinations
from ._tree.walk import substitute

T = TypeVar("T")


def move(obj: T, device: DeviceSpec) -> T:
    """Move every tensor in a tree: parameters, gradients, optimizer state and plain attributes.

    `device` is one device or a mapping of path prefixes, as in `load`. Parameters stay the same
    objects, so optimizers stay bound. Stored autograd history is dropped. Use the result if the
    root is a tensor, or a tuple that holds one.
    """
    placement = Placement(device)
    mover = Mover(obj, placement)
    placement.check_all_matched(mover.check())
    moved: T = mover.run()
    return moved


class Mover:
    """With `decided` (see Destinations), every tensor keeps its identity, not only parameters."""

    def __init__(
        self, tree: Any, placement: Placement, decided: Mapping[int, torch.device] | None = None
    ) -> None:
        self._tree, self._placement, self._decided = tree, placement, decided

    def _survey(self) -> Destinations:
        return Destinations(self._tree, self._placement, self._decided)

    def check(self) -> list[str]:
        """Raises if the move cannot be made, and changes nothing. Returns the tree's paths."""
        where = self._survey()
        # What the tree's own history holds will be free once that is dropped.
        held = torch_private.held_by(each.tensor for each in where.tensors.values())
        self._refuse_pinned(
            where, [each for each in self._kept(where) if id(each.tensor) not in held]
        )
        return where.paths

    def run(self) -> Any:
        self._drop_history()
        where = self._survey()
        kept = {id(each.tensor): each for each in self._kept(where)}
        self._refuse_pinned(where, list(kept.values()))
        moving = [each for each in where.tensors.values() if each.device != each.tensor.device]
        # Everything is copied before anything changes, in case a device runs out of memory.
        copied = copies.duplicate([(each.tensor, each.device) for each in moving])
        rnns = _rnns(where) if moving else []
        for rnn in rnns:
            torch_private.release_weights(rnn)
        pairs = [(each.tensor, new) for each, new in zip(moving, copied, strict=True)]
        self._substitute(where, {id(old): new for old, new in pairs if id(old) not in kept})
        for tensor, new in pairs:
            vars(new).update(identity.attributes_of(tensor))
            if id(tensor) in kept:
                _become(tensor, new)
        for rnn in rnns:
            torch_private.adopt_weights(rnn)
        for module, name, device in where.device_attributes():
            vars(module)[name] = device
        for path, optimizer in where.optimizers().items():
            optimizers.settle(optimizer, path)
        return self._tree

    def _drop_history(self) -> None:
        where = self._survey()
        tensors = [each.tensor for each in where.tensors.values()]
        members = {id(tensor) for tensor in tensors}
        replacements = {}
        for tensor in tensors:
            if (base := torch_private.base_of(tensor)) is None:
                if tensor.grad_fn is not None:
                    tensor.detach_()
            elif tensor.grad_fn is not None or (
                self._decided is None and not tensor.requires_grad and id(base) in members
            ):
                replacements[id(tensor)] = tensor.detach()  # a view cannot let go of its base
        self._substitute(where, replacements)

    def _substitute(self, where: Destinations, replacements: dict[int, torch.Tensor]) -> None:
        tables = [table for _, table in where.attribute_tables]
        self._tree = substitute([self._tree, tables], replacements)[0]

    def _kept(self, where: Destinations) -> list[Destination]:
        """The tensors that move and must stay the same objects."""
        bound = {
            id(parameter)
            for optimizer in where.optimizers().values()
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        return [
            each
            for key, each in where.tensors.items()
            if each.device != each.tensor.device
            and each.tensor.grad_fn is None
            and (
                self._decided is not None
                or key in bound
                or each.tensor.requires_grad
                or isinstance(each.tensor, nn.Parameter)
            )
        ]

    def _refuse_pinned(self, where: Destinations, kept: list[Destination]) -> None:
        rnns = _rnns(where)
        scripts = [v.obj for v in where.objects if isinstance(v.obj, torch.jit.ScriptModule)]
        scripted = {id(t) for module in scripts for t in (*module.parameters(), *module.buffers())}

        def is_stuck(tensor: torch.Tensor, device: torch.device) -> bool:
            if nn.parameter.is_lazy(tensor):
                return False
            if torch_private.can_assign(tensor, device):
                is_trained = tensor.requires_grad and id(tensor) not in scripted
                return is_trained and torch_private.is_pinned(tensor)
            return torch_private.is_pinned(tensor) or torch_private.has_foreign_weak_references(
                tensor, rnns
            )

        stuck = [each for each in kept if is_stuck(each.tensor, each.device)]
        if stuck:
            gc.collect()  # a graph that nobody can reach any more pins nothing
            stuck = [each for each in stuck if is_stuck(each.tensor, each.device)]
        if stuck:
            names = listed([paths.shown(each.path) for each in stuck], 1)
            raise DeviceError(
                f"cannot move {names} to {stuck[0].device}: an autograd "
                "graph, a view or a weak reference outside the tree still holds it; call "
                "backward() or delete the outputs that were computed from it, or use clone"
            )


def _rnns(where: Destinations) -> list[nn.RNNBase]:
    return [visit.obj for visit in where.objects if isinstance(visit.obj, nn.RNNBase)]


def _become(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        torch_private.become(tensor, new)
        return
    gradient, tensor.grad, new.grad = new.grad, None, None
    torch_private.become(tensor, new)
    tensor.grad = gradient
