"""`clone`: a whole tree, copied in memory."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from .._engine.capabilities import CopiesItself, Unwraps
from .._engine.destinations import Destinations
from .._engine.kind import Atom, Kind, Parts, Unstorable
from .._engine.leaf import Leaf
from .._engine.placement import DeviceSpec, FollowsDevices, Placement
from .._engine.registry import kind_of
from .._engine.walk import arrays_by_leaf, arrays_in
from .._errors import UnsupportedError, naming
from .._file import atoms, paths
from .._file.collector import collector_paused

T = TypeVar("T")


def clone(obj: T, device: DeviceSpec = None) -> T:
    """Make an independent copy of a tree, optionally on other devices.

    Tied tensors stay tied in the copy, and a copied optimizer updates the
    copied model. Gradients are copied, but autograd history is not. The copy
    shares functions, classes and whatever cannot be copied, such as an open
    file, with the original.

    Args:
        obj: The tree to copy, such as a dict with a model and its optimizer.
        device: One device for the copy, or a dict from path prefixes to
            devices. By default each tensor is copied on its own device.

    Returns:
        The copy.

    Raises:
        UnsupportedError: A tensor, or an object that holds one, cannot be
            copied.
        MismatchError: A path in `device` matches nothing.
        DeviceError: A device that you asked for is not available.

    Examples:
        >>> import portackpt, torch
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> new_model, new_optimizer = portackpt.clone((model, optimizer))
        >>> new_model.weight is model.weight
        False
        >>> new_optimizer.param_groups[0]["params"][0] is new_model.weight
        True
    """
    with collector_paused():
        placement, cloner = Placement(device), _Cloner()
        if device is None:
            found, stateful = arrays_by_leaf(obj).items(), []
            wanted = {leaf: [(a, leaf.device(a)) for a in arrays] for leaf, arrays in found}
        else:
            where = Destinations(obj, placement)
            placement.check_all_matched(where.paths)
            wanted, stateful = {leaf: [] for leaf in where.leaves()}, where.stateful
            for each in where.arrays.values():
                wanted[each.leaf].append((each.array, each.device))
        try:
            cloner.copy_arrays(wanted)
        except UnsupportedError:
            # A batch does not know the paths, so find the array that is at fault.
            for each in Destinations(obj, placement).arrays.values():
                with naming(paths.shown(each.path)):
                    each.leaf.duplicate([(each.array, each.device)])
            raise
        cloned: T = cloner.copy(obj)
        for path, original, kind, _ in stateful:
            if isinstance(kind, FollowsDevices):
                kind.adapt_to_devices(cloner.copy(original), path, placement)
        return cloned


class _Cloner:
    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}  # by id, so that copy.deepcopy can share it
        self._originals: list[Any] = []  # keeps those ids in use

    def _remember(self, original: Any, made: T) -> T:
        self._originals.append(original)
        self._memo[id(original)] = made
        return made

    def copy_arrays(self, wanted: dict[Leaf, list[tuple[Any, str]]]) -> None:
        for leaf, arrays in wanted.items():
            for (array, _), new in zip(arrays, leaf.duplicate(arrays), strict=True):
                self._remember(array, new)
        for leaf, arrays in wanted.items():
            for array, _ in arrays:
                if any(parts := leaf.split(array)):
                    leaf.build(type(array), self._memo[id(array)], self._copy_parts(parts))

    def copy(self, obj: Any) -> Any:
        if type(obj) in atoms.ENCODERS:
            return obj
        if id(obj) in self._memo:
            return self._memo[id(obj)]
        if type(obj) is tuple:  # as its kind would, but trees have these by the thousand
            made = tuple([self.copy(item) for item in obj])
            return self._memo[id(obj)] if id(obj) in self._memo else self._remember(obj, made)
        kind = kind_of(obj)
        if isinstance(kind, Atom):
            return obj
        if isinstance(kind, Leaf):  # one that only a __getstate__ shows
            self.copy_arrays({kind: [(obj, kind.device(obj))]})
            return self._memo[id(obj)]
        if isinstance(kind, Unwraps) and (inner := kind.unwrap(obj)) is not obj:
            self.copy(inner)
        elif not (kind.opaque or (isinstance(kind, CopiesItself) and kind.copies_itself(obj))):
            try:
                parts = kind.split(obj)
            except Unstorable:
                return self._deepcopy(obj, kind)
            return self._rebuild(obj, kind, parts)
        return self._deepcopy(obj, kind)

    def _copy_parts(self, parts: Parts) -> Parts:
        copied = Parts({}, {})
        for originals, copies in zip(parts, copied, strict=True):
            for key, value in originals.items():
                copies[self.copy(key)] = self.copy(value)
        return copied

    def _rebuild(self, obj: Any, kind: Kind, parts: Parts) -> Any:
        cls = kind.class_of(obj) or type(obj)
        blank = kind.blank(cls)
        if blank is not None:
            self._remember(obj, blank)
        parts = self._copy_parts(parts)
        if blank is None and id(obj) in self._memo:
            return self._memo[id(obj)]  # a cycle through this object has made it meanwhile
        return self._remember(obj, kind.build(cls, blank, parts))

    def _deepcopy(self, obj: Any, kind: Kind) -> Any:
        count = len(self._memo)
        try:
            made = copy.deepcopy(obj, self._memo)
        except Exception as error:
            if any(arrays_in(obj)):
                raise UnsupportedError(
                    f"a {type(obj).__name__} holds tensors but cannot be copied ({error})",
                    "clone its state_dict() if it has one, or say how to take it apart with "
                    "portackpt.register",
                ) from error
            while len(self._memo) > count:
                self._memo.popitem()  # half-made copies
            made = obj
        if isinstance(kind, CopiesItself):
            kind.relink(obj, made, self.copy)
        return self._remember(obj, made)
