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
    """Move every tensor in a tree to another device, in place.

    Unlike `Module.to`, this also moves optimizer state and tensors in plain
    attributes and containers. Parameters stay the same objects and keep their
    gradients, so optimizers go on updating them. Other tensors are replaced in
    whatever holds them, and lose their autograd history.

    Args:
        obj: The tree to move, such as a dict with a model and its optimizer.
        device: One device, or a dict from path prefixes to devices, in which
            the longest matching prefix wins.

    Returns:
        The moved tree. That is `obj` itself, unless `obj` is a tensor or a
        tuple that holds one. In that case, go on with the result.

    Raises:
        DeviceError: A device is not available, or an autograd graph outside the
            tree still holds a parameter. Nothing has moved by then.
        MismatchError: A path in `device` matches nothing.
        UnsupportedError: A tensor's storage has been freed, as under FSDP.

    Examples:
        >>> import portackpt, torch
        >>> model = torch.nn.Linear(4, 2)
        >>> run = {"model": model, "adam": torch.optim.Adam(model.parameters())}
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> portackpt.move(run, device) is run
        True
        >>> model.weight.device.type == device
        True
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
