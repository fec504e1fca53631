"""What a group is rebuilt as. Its type and the class that it names have to agree."""

from __future__ import annotations

from typing import Any

from .._format.node import Node, malformed
from .._tree import objects, registry
from .._tree.kind import Kind
from .._tree.trust import Trust
from . import plain_data, refusals
from .survey import rebuilds


def kind_and_class(node: Node, path: str, trust: Trust, *, rebuild: bool) -> tuple[Kind, Any]:
    kind = registry.BY_NAME.get(node.type)
    if kind is None and node.type != "registered":
        raise refusals.unknown_type(node.type, path)
    if kind is not None and kind.has_state_view and not rebuilds(node, rebuild):
        return kind, None
    if "class" not in node.attrs:
        if kind is None or kind in objects.NEED_A_CLASS:
            raise malformed(path, "it names no class")
        return kind, kind.base
    cls = trust.find(str(node.attrs["class"]), as_value=False)
    if cls is None:  # only without `rebuild`; otherwise the survey has refused the file
        plain = plain_data.stand_in(kind)
        return plain, plain.base
    actual = registry.kind_of_class(cls) if isinstance(cls, type) else None
    if actual is None or actual.name != node.type:
        raise refusals.other_kind(node.attrs["class"], node.type, path)
    return actual, cls
