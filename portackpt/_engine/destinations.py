"""A `Placement`, applied to the arrays of a live tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import DeviceError
from .._file import atoms, paths
from .capabilities import HasOptimizerState, side_attributes
from .leaf import META, Leaf, Trainable
from .placement import COUNTERS, Placement
from .walk import Visit, arrays_in, walk


class Moves(Leaf):
    """A family whose arrays `move` puts on other devices."""

    def check_move(self, where: Destinations) -> None:
        """Raise an error if the move cannot be made. Nothing may change yet."""
        raise NotImplementedError

    def move(self, where: Destinations) -> Any:
        """Move the arrays, and return the tree."""
        raise NotImplementedError


class Destination(NamedTuple):
    array: Any
    leaf: Leaf
    path: str
    origin: str
    device: str


class Destinations:
    """`decided` gives meta arrays their devices, by id. With it, the others stay meta arrays."""

    def __init__(
        self, tree: Any, placement: Placement, decided: Mapping[int, str] | None = None
    ) -> None:
        self.placement, self.decided = placement, decided
        self.survey(tree)

    def survey(self, tree: Any) -> None:
        """Call it again once arrays have been replaced, which lets go of the old ones."""
        self.tree, placement, decided = tree, self.placement, self.decided
        found = list(walk(tree))
        self.paths = [visit.path for visit in found]
        self.stateful = [visit for visit in found if visit.kind.stateful]
        tables = ((path, side_attributes(kind, obj)) for path, obj, kind, _ in found)
        self.side_attributes = [(path, table) for path, table in tables if table]
        seen = {id(visit.obj) for visit in found}
        aside = (visit for path, table in self.side_attributes for visit in walk(table, path))
        visits: defaultdict[int, list[Visit]] = defaultdict(list)
        for visit in (*found, *(visit for visit in aside if id(visit.obj) not in seen)):
            visits[id(visit.obj)].append(visit)
        self.arrays: dict[int, Destination] = {}
        for key, ((path, array, leaf, _), *_) in visits.items():
            if not isinstance(leaf, Leaf):
                continue
            device = origin = leaf.device(array)
            if leaf.mutable:
                device = placement.by_path([visit.path for visit in visits[key]]) or origin
            if origin == META and decided is not None:
                device = decided.get(key, META)
            elif origin == META and device != META:
                raise DeviceError(
                    f"{paths.shown(path)} is a meta tensor, so it has no data to put on {device}",
                    "fill it with `restore` first",
                )
            self.arrays[key] = Destination(array, leaf, path, origin, device)
        for _, obj, kind, _ in found:
            states = kind.parameter_states(obj) if isinstance(kind, HasOptimizerState) else {}
            for parameter, state in states.items():
                self._place_state(placement, self.arrays.get(id(parameter)), state)

    def _place_state(self, placement: Placement, parameter: Destination | None, state: Any) -> None:
        move = (parameter.origin, parameter.device) if parameter else None
        is_flat = type(state) is dict and all(
            type(name) is str and (id(each) in self.arrays or type(each) in atoms.ENCODERS)
            for name, each in state.items()
        )
        named = state.items() if is_flat else arrays_in(state)  # a walk for each is slow
        for name, array in named:
            own = self.arrays.get(id(array))
            if own is None or not isinstance(own.leaf, Trainable):
                continue
            device = placement.for_state(own.origin, move, is_counter=name in COUNTERS)
            if device and device != own.device and own.origin != META:
                self.arrays[id(array)] = own._replace(device=device)

    def leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(each.leaf for each in self.arrays.values()))
