"""Lists with one tensor for each parameter, as some averages keep, go by the model's order."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...._engine.agenda import Turn
from ...._engine.match import Matcher
from ...._file import paths
from ...._file.entry import Entry
from ...._file.node import Node
from ...._printable import listed

_Shapes = tuple[tuple[int, ...], ...]


def check_later(matcher: Matcher, tensors: dict[str, Any], saved: dict[str, Entry]) -> None:
    """If the parameters have changed order, look for such lists once all else is matched."""
    if [key for key in saved if key in tensors] == [key for key in tensors if key in saved]:
        return
    if "orders" not in matcher.notes:
        matcher.agenda.add(Turn.CHECKS, _warn, matcher)
    orders: set[_Shapes] = matcher.notes.setdefault("orders", set())
    for is_listed in (_is_parameter, _is_trained, lambda tensor: True):
        ours = {id(t): key for key, t in reversed(tensors.items()) if key in saved and is_listed(t)}
        keys = set(ours.values())
        theirs = [key for key in saved if key in keys]
        if theirs != [key for key in tensors if key in keys]:
            orders.add(tuple(saved[key].stored.tensor_shape for key in theirs))


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter)


def _is_trained(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def _warn(matcher: Matcher) -> None:
    restored: set[Node] = {
        fill.entry.stored for fills in matcher.plan.fills.values() for fill in fills
    }
    for decoder in matcher.plan.decoders():
        restored.update(decoder.survey.arrays)
    weights = {node for node, array in matcher.arrays.by_node.items() if _is_parameter(array)}
    found = []
    for path, node in paths.walk(matcher.file.root):
        items = [item for _, item in node.items()] if node.type in ("list", "tuple") else []
        is_restored = items and restored.issuperset(items) and not weights.issuperset(items)
        if is_restored and tuple(item.shape for item in items) in matcher.notes["orders"]:
            found.append(paths.shown(path))
    if found:
        remedy = "they are not, so keep such tensors in a dict by name"
        matcher.findings.warn_of_positions(listed(found, 3), remedy)
