"""`move`: a whole tree to other devices, in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._engine.destinations import Destinations, Moves
from .._engine.placement import DeviceSpec, Placement
from .._file.collector import collector_paused

T = TypeVar("T")


def move(obj: T, device: DeviceSpec) -> T:
    """Move every tensor in a tree: parameters, gradients, optimizer state and plain attributes.

    `device` is one device or a mapping of path prefixes, as in `load`. Parameters stay the same
    objects, so optimizers stay bound. Stored autograd history is dropped. Use the result if the
    root is a tensor, or a tuple that holds one.
    """
    with collector_paused():
        where, leaf = _checked(obj, Placement(device))
        moved: T = leaf.move(where) if leaf else obj
    return moved


def prepare_move(
    tree: Any, placement: Placement, decided: Mapping[int, str] | None, known: Iterable[str]
) -> Callable[[], Any]:
    """Raises if the move cannot be made. The tree may change before the result makes it."""
    leaf = _checked(tree, placement, decided, known)[1]
    return lambda: leaf.move(Destinations(tree, placement, decided)) if leaf else tree


def _checked(
    tree: Any,
    placement: Placement,
    decided: Mapping[int, str] | None = None,
    known: Iterable[str] = (),
) -> tuple[Destinations, Moves | None]:
    """`device` may also name the `known` paths."""
    where = Destinations(tree, placement, decided)
    # Only torch's arrays have devices, so there is at most one such family.
    leaf = next((leaf for leaf in where.leaves() if isinstance(leaf, Moves)), None)
    if leaf:
        leaf.check_move(where)
    placement.check_all_matched(itertools.chain(where.paths, known))
    return where, leaf
