"""Lists with one tensor for each parameter, as some averages keep, go by the model's order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...._engine.agenda import MatchPhase
from ...._engine.match import Matcher
from ...._file import paths
from ...._file.entry import Entry
from ...._file.node import Node

_Shapes = tuple[tuple[int, ...], ...]


def check_later(matcher: Matcher, tensors: dict[str, Any], saved: dict[str, Entry]) -> None:
    """If the parameters have changed order, look for such lists once all else is matched."""
    if [key for key in saved if key in tensors] == [key for key in tensors if key in saved]:
        return
    there = {key: position for position, key in enumerate(saved)}
    places = {
        id(tensor): (id(tensors), there[key], here)
        for here, (key, tensor) in reversed(list(enumerate(tensors.items())))
        if key in saved and _is_parameter(tensor)
    }
    if is_out_of_order(places.values()):
        matcher.arrays.moved.update(places)
    if "orders" not in matcher.notes:
        matcher.agenda.add(MatchPhase.CHECKS, _refuse, matcher)
    orders: set[_Shapes] = matcher.notes.setdefault("orders", set())
    for is_listed in (_is_parameter, _is_trained, lambda tensor: True):
        ours = {id(t): key for key, t in reversed(tensors.items()) if key in saved and is_listed(t)}
        keys = set(ours.values())
        theirs = [key for key in saved if key in keys]
        if theirs != [key for key in tensors if key in keys]:
            orders.add(tuple(saved[key].stored.tensor_shape for key in theirs))


def is_out_of_order(places: Iterable[tuple[int, int, int]]) -> bool:
    """Whether two of these `moved` parameters of one model have passed each other."""
    return (found := sorted(places)) != sorted(found, key=lambda place: (place[0], place[2]))


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter)


def _is_trained(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def _refuse(matcher: Matcher) -> None:
    restored: set[Node] = {
        fill.entry.stored for fills in matcher.plan.fills.values() for fill in fills
    }
    for decoder in matcher.plan.decoders():
        restored.update(decoder.survey.arrays)
    weights = {node for node, array in matcher.arrays.by_node.items() if _is_parameter(array)}
    for path, node in paths.walk(matcher.file.root):
        items = [item for _, item in node.items()] if node.type in ("list", "tuple") else []
        is_restored = items and restored.issuperset(items) and not weights.issuperset(items)
        if is_restored and tuple(item.shape for item in items) in matcher.notes["orders"]:
            remedy = "declare them in the saved order, and then keep such tensors in a dict by name"
            matcher.findings.reordered(path, remedy)
