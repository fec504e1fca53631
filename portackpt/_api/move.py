"""`move`: a whole tree to other devices, in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._engine.destinations import Destinations, Moves
from .._engine.placement import DeviceSpec, Placement

T = TypeVar("T")


def move(obj: T, device: DeviceSpec) -> T:
    """Move every tensor in a tree: parameters, gradients, optimizer state and plain attributes.

    `device` is one device or a mapping of path prefixes, as in `load`. Parameters stay the same
    objects, so optimizers stay bound. Stored autograd history is dropped. Use the result if the
    root is a tensor, or a tuple that holds one.
    """
    moved: T = prepare_move(obj, Placement(device))()
    return moved


def prepare_move(
    tree: Any,
    placement: Placement,
    decided: Mapping[int, str] | None = None,
    known: Iterable[str] = (),
) -> Callable[[], Any]:
    """Raises if the move cannot be made. `device` may also name the `known` paths."""
    where = Destinations(tree, placement, decided)
    # Only torch's arrays have devices, so there is at most one such family.
    leaf = next((leaf for leaf in where.leaves() if isinstance(leaf, Moves)), None)
    run = leaf.prepare_move(tree, placement, decided) if leaf else lambda: tree
    placement.check_all_matched(itertools.chain(where.paths, known))
    return run
