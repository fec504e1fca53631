"""`Change`: one use of an edit, which makes some tensors of others."""

from __future__ import annotations

import functools
import math

from ..._file import dtypes
from ..._file.derived.arrays import Array, Stored, Zeros
from ..._file.derived.values import Converted
from ..._file.file import File
from ..._file.node import LAYOUT, Node, datasets_under
from .kinds import Edit, NewElements
from .target import Target
from .tree import substituted


def derived(file: File, array: Array, like: Node) -> Node:
    """A dataset with the attributes of another, but in memory of its own."""
    node = file.derive(array)
    node.attrs = {name: v for name, v in like.attrs.items() if name not in (*LAYOUT, "order")}
    return node


class Change:
    def __init__(self, file: File, edit: Edit, sources: list[Node]) -> None:
        self._file, self.edit, self.sources = file, edit, sources
        self.is_in_place = edit._patterns()[1] is None
        self.paths: list[str] = []  # each one of the first source
        self.made: list[Node] = []
        self.homes: dict[int, str] = {}  # a path for each that is made

    def make(self, wanted: list[str], target: Target | None) -> None:
        """`wanted` has the path of each tensor to be made, or all the paths of a tied one."""
        forms = [target and target.form(path) for path in wanted]
        if self.is_in_place:
            forms = [next((f for f in forms if f and f[1] != self.sources[0].shape), None)]
        self._shapes = [form[1] if form else None for form in forms]
        first, own = self.sources[0], forms[0] if self.edit._needs_target else None
        if not (self.is_in_place or first.shape):
            self.made = self.carried(self.sources, "a value without dimensions")
        elif not all(each.is_dense_array and each.dtype != "string" for each in self.sources):
            raise ValueError("only dense tensors and NumPy arrays can be edited")
        elif self.is_in_place and target and own:
            # Both the saved values and the target's have to come through unrounded.
            dtype = _wider(first.dtype, own[0])
            array = Stored(first) if dtype == first.dtype else Converted(Stored(first), dtype, "")
            new = functools.partial(target.values, wanted, dtype)
            self.made = [
                derived(self._file, self.edit._arrays([array], self._shapes, new)[0], first)
            ]
        else:
            self.made = self.applied_to(self.sources, lambda _, size: Zeros(first.dtype, size))

    def applied_to(self, nodes: list[Node], new: NewElements) -> list[Node]:
        """The same edit of other tensors that have the shapes of the sources."""
        arrays = self.edit._arrays([Stored(each) for each in nodes], self._shapes, new)
        return [derived(self._file, each, nodes[0]) for each in arrays]

    def carried(self, nodes: list[Node], name: str) -> list[Node]:
        """A scalar, such as a count of steps, for each tensor that is made."""
        first, *others = nodes
        arrays = [each for each in datasets_under(first) if each.is_dense_array]
        if any(math.prod(each.shape) > 1 for each in arrays):
            raise ValueError(f"{name} is neither a scalar nor a tensor of its parameter's shape")
        if not all(self._file.have_same_values(first, each) for each in others):
            raise ValueError(f"{name} differs between the tensors that are joined")
        # Parameters that shared a counter would each step it.
        copies = ({n: derived(self._file, Stored(n), n) for n in arrays} for _ in self._shapes[1:])
        return [first, *(substituted(first, each) for each in copies)]


def _wider(one: str, other: str) -> str:
    if one == other or dtypes.item_size(one) != dtypes.item_size(other):
        return max(one, other, key=dtypes.item_size)
    return "float32" if "float" in one else "int64"
