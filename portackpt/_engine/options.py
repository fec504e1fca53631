"""How to turn entries into objects."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from .._file.node import KEYS, Node
from .leaf import Leaf, Memory
from .placement import Placement
from .trust import Trust


class StandIn(Node):
    """In a copy of a saved group, it stands for a value that the target keeps."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        super().__init__({"type": "unsupported"})
        self.value = value


class Existing(NamedTuple):
    """Saved objects that the target has its own of, so that they are not made again."""

    objects: Mapping[Node, Any]  # modules, optimizers and the like
    keys: Mapping[Node, Any]  # arrays, where they are the keys of a dict
    parameters: Mapping[Node, Any]  # arrays, anywhere

    def find(self, node: Node, record: Node | None, path: str) -> Node | None:
        """The node under which `get` has it."""
        if type(node) is StandIn:
            return node
        if (identity := record or node) in self.objects or identity in self.parameters:
            return identity
        return node if node in self.keys and f"{KEYS}/" in path else None

    def get(self, found: Node) -> Any:
        if type(found) is StandIn:
            return found.value
        return next(t[found] for t in (self.objects, self.parameters, self.keys) if found in t)


@dataclasses.dataclass(frozen=True)
class Options:
    trust: Trust = dataclasses.field(default_factory=Trust)
    placement: Placement = dataclasses.field(default_factory=Placement)
    rebuild: bool = True
    arrays: Leaf | None = None  # by default, each is of the family that it was saved from
    dtype: str | None = None  # for floating-point tensors
    memory: Memory = Memory.FASTEST
    existing: Existing | None = None
    vouched: Container[Node] = ()  # of the trust's, those that count here

    def converted(self, dtype: str) -> str:
        # One element of a packed dtype is not one number.
        is_float = dtype.startswith(("float", "bfloat")) and not dtype.endswith("_x2")
        return self.dtype if self.dtype and is_float else dtype
