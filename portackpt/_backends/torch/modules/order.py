"""Lists with one tensor for each parameter, as some averages keep, go by the model's order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...._engine.agenda import MatchPhase
from ...._engine.findings import reordered
from ...._engine.planner import Planner
from ...._file import paths
from ...._file.entry import Entry
from ...state_dicts import Models


def check_later(planner: Planner, tensors: dict[str, Any], saved: dict[str, Entry]) -> None:
    """If the parameters have changed order, look for such lists once all else is matched."""
    if [key for key in saved if key in tensors] == [key for key in tensors if key in saved]:
        return
    there = {key: position for position, key in enumerate(saved)}
    places = {
        id(tensor): (id(tensors), there[key], here)
        for here, (key, tensor) in reversed(list(enumerate(tensors.items())))
        if key in saved and _is_parameter(tensor)
    }
    models = planner.shared(Models)
    if is_out_of_order(places.values()):
        models.moved.update(places)
    orders, is_first = models.old_orders, not models.old_orders
    for is_listed in (_is_parameter, _is_trained, lambda tensor: True):
        ours = {id(t): key for key, t in reversed(tensors.items()) if key in saved and is_listed(t)}
        keys = set(ours.values())
        theirs = [key for key in saved if key in keys]
        if theirs != [key for key in tensors if key in keys]:
            orders.add(tuple(saved[key].stored.tensor_shape for key in theirs))
    if is_first and orders:
        planner.later(MatchPhase.CHECKS, _refuse, planner)


def is_out_of_order(places: Iterable[tuple[int, int, int]]) -> bool:
    """Whether two of these `moved` parameters of one model have passed each other."""
    return (found := sorted(places)) != sorted(found, key=lambda place: (place[0], place[2]))


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter)


def _is_trained(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def _refuse(planner: Planner) -> None:
    remedy = (
        "declare the parameters in the saved order; to be free to reorder them later, keep such "
        "tensors in a dict by name"
    )
    for path, node in paths.walk(planner.request.file.root):
        items = [item for _, item in node.items()] if node.type in ("list", "tuple") else []
        is_alike = tuple(item.shape for item in items) in planner.shared(Models).old_orders
        if is_alike and not all(_is_parameter(planner.find(item).obj) for item in items):
            planner.report(reordered(path, remedy)._replace(only_if_read=tuple(items)))
