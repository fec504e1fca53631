"""`clone`: a whole tree, copied in memory."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ._adapters import torch_private
from ._errors import UnsupportedError
from ._format import atoms
from ._format.collector import collector_paused
from ._tensors import copies, identity
from ._tensors.placement import DeviceSpec, Placement
from ._tree import modules, objects, optimizers
from ._tree.destinations import Destinations
from ._tree.kind import Kind, Parts, Unstorable
from ._tree.registry import kind_of
from ._tree.walk import tensors_in

T = TypeVar("T")


def clone(obj: T, device: DeviceSpec = None) -> T:
    """An independent copy of a tree, with its ties and each optimizer's binding kept.

    `device` is one device or a mapping of path prefixes, as in `load`. Gradients are copied;
    autograd history is not. Functions, classes and what cannot be copied, such as an open file, are
    shared with the original.
    """
    with collector_paused():
        placement = Placement(device)
        where = Destinations(obj, placement)
        placement.check_all_matched(where.paths)
        cloner = _Cloner()
        cloner.copy_tensors([(each.tensor, each.device) for each in where.tensors.values()])
        cloned: T = cloner.copy(obj)
        for module, name, new in where.device_attributes():
            vars(cloner.copy(module))[name] = new
        for path, optimizer in where.optimizers().items() if device is not None else ():
            optimizers.settle(cloner.copy(optimizer), path)
        return cloned


class _Cloner:
    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}  # by id, so that copy.deepcopy can share it
        self._originals: list[Any] = []  # keeps those ids in use

    def _remember(self, original: Any, made: T) -> T:
        self._originals.append(original)
        self._memo[id(original)] = made
        return made

    def copy_tensors(self, wanted: list[tuple[torch.Tensor, torch.device]]) -> None:
        for (tensor, _), new in zip(wanted, copies.duplicate(wanted), strict=True):
            self._remember(tensor, new)
        for tensor, _ in wanted:
            if attributes := identity.attributes_of(tensor):
                vars(self._memo[id(tensor)]).update(self.copy(attributes))

    def copy(self, obj: Any) -> Any:
        if type(obj) in atoms.ENCODERS:
            return obj
        if id(obj) in self._memo:
            return self._memo[id(obj)]
        if isinstance(obj, torch.Tensor):  # one that only a __getstate__ shows
            self.copy_tensors([(obj, obj.device)])
            return self._memo[id(obj)]
        kind = kind_of(obj)
        if kind is None:
            return obj
        if isinstance(obj, nn.Module) and (inner := modules.unwrap(obj)) is not obj:
            self.copy(inner)
            return self._deepcopy(obj)
        may_copy_itself = kind is objects.OBJECT or kind is modules.MODULE
        if kind.opaque or (may_copy_itself and hasattr(kind.class_of(obj), "__deepcopy__")):
            return self._deepcopy(obj)
        try:
            parts = kind.split(obj)
        except Unstorable:
            return self._deepcopy(obj)
        return self._rebuild(obj, kind, parts)

    def _rebuild(self, obj: Any, kind: Kind, parts: Parts) -> Any:
        cls = kind.class_of(obj) or type(obj)
        blank = kind.blank(cls)
        if blank is not None:
            self._remember(obj, blank)
        items = {self.copy(key): self.copy(value) for key, value in parts.items.items()}
        extras = {name: self.copy(value) for name, value in parts.extras.items()}
        if blank is None and id(obj) in self._memo:
            return self._memo[id(obj)]  # a cycle through this object has made it meanwhile
        return self._remember(obj, kind.build(cls, blank, Parts(items, extras)))

    def _deepcopy(self, obj: Any) -> Any:
        before = set(self._memo)
        try:
            made = copy.deepcopy(obj, self._memo)
        except Exception as error:
            if next(tensors_in(obj), None) is not None:
                raise UnsupportedError(
                    f"a {type(obj).__name__} holds tensors but cannot be copied ({error}); say how "
                    "to take it apart with portackpt.register"
                ) from error
            for key in self._memo.keys() - before:
                del self._memo[key]  # half-made copies
            made = obj
        if isinstance(obj, torch.jit.ScriptModule):  # it copies its tensors by itself
            for old, new in zip(obj.modules(), made.modules(), strict=True):
                for table in (torch_private.parameters(old), torch_private.buffers(old)):
                    for name, tensor in table.items():
                        modules.MODULE.put(new, name, self.copy(tensor))
        return self._remember(obj, made)
