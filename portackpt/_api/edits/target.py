"""What edits take from the target of a restore: shapes, the values of new elements, positions."""

from __future__ import annotations

import functools
from collections import ChainMap, defaultdict
from typing import Any

import numpy as np

from ..._engine.encode import Encoder
from ..._engine.leaf import META, Leaf, Trainable
from ..._engine.walk import Visit, walk
from ..._file import dtypes, paths
from ..._file.comparing import contents
from ..._file.derived.arrays import Array, Zeros
from ..._file.derived.values import Given
from ..._file.renaming import Renaming
from ..._file.strides import Shape
from ..._storage.ranks import Ranks


class Target:
    """It is asked with the file's paths."""

    def __init__(self, tree: Any, renaming: Renaming) -> None:
        self._tree, self.renamed = tree, renaming.new_path
        self._of_others: dict[str, tuple[str, Shape]] = {}

    @functools.cached_property
    def visits(self) -> dict[str, Visit]:
        """By the target's own paths, in their canonical form."""
        return {paths.canonical(each.path): each for each in walk(self._tree) if each.is_owned}

    @functools.cached_property
    def forms(self) -> dict[str, tuple[str, Shape]]:
        """The dtype and the shape of each array there."""
        arrays = ((p, v.kind, v.obj) for p, v in self.visits.items() if isinstance(v.kind, Leaf))
        return {path: leaf.spec(array)[:2] for path, leaf, array in arrays}

    def share_forms(self, ranks: Ranks) -> None:
        """So that each stage of a pipeline also edits the others' tensors, and expects those."""
        self._of_others = ranks.agree(self.forms, lambda found: dict(ChainMap(*found)))

    def form(self, path: str) -> tuple[str, Shape] | None:
        return self.forms.get(path := self._own(path)) or self._of_others.get(path)

    def _own(self, path: str) -> str:
        """A state dict may have one step more or less, for a wrapper or for a base model."""
        if (path := self.renamed(path)) in self.forms or path in self._of_others:
            return path
        found = self._by_shortened.get(path, set()) | (self.forms.keys() & _shortened(path))
        return found.pop() if len(found) == 1 else path

    @functools.cached_property
    def _by_shortened(self) -> dict[str, set[str]]:
        found = defaultdict[str, set[str]](set)
        for path in self.forms:
            for each in _shortened(path):
                found[each].add(path)
        return found

    def number(self, path: str, name: str) -> int | None:
        """The attribute of the object at a path, if that is an integer."""
        visit = self.visits.get(self.renamed(path))
        value = getattr(visit and visit.obj, "__dict__", {}).get(name)
        return value if type(value) is int else None

    def values(self, found: list[str], dtype: str, start: Shape, size: Shape) -> Array:
        """A copy of what this rank has of a box, in the arrays at the paths of one tensor."""
        own = {id(self.visits[p].obj): p for p in map(self._own, found) if p in self.forms}
        boxes = [self._box(path, dtype, start, size) for path in own.values()]
        if len({self.forms[p] for p in own.values()}) > 1 or not all(
            each.is_like(boxes[0]) for each in boxes[1:]
        ):
            raise ValueError(
                f"{' and '.join(own.values())} are tied in the file, but differ in the target",
                "restore the run at its old size and save it, and then resize when you restore "
                "that file",
            )
        return boxes[0] if boxes else Zeros(dtype, size)

    def _box(self, path: str, dtype: str, start: Shape, size: Shape) -> Given:
        leaf: Any = self.visits[path].kind
        array = self.visits[path].obj
        if leaf.device(array) == META:
            raise ValueError(
                "the target is on the meta device, and has no values for new elements",
                "call to_empty() on the model and initialize its weights first",
            )
        array = leaf.detach(array) if isinstance(leaf, Trainable) else array
        share = leaf.share_of(array, path)
        array, origin = (array.to_local(), share.start) if share else (array, (0,) * len(size))
        if share and 0 in share.size:
            return Given(dtype, size, 0)
        ranges = list(zip(start, size, origin, strict=True))
        box = array[tuple(slice(max(at - o, 0), max(at + n - o, 0)) for at, n, o in ranges)]
        node: Any = Encoder().encode({"box": box}, None).get("box")
        if not node.is_dense_array:
            raise ValueError("the tensor in the target is not dense")
        values = np.frombuffer(contents(node), dtypes.to_numpy(node.dtype)).reshape(node.shape)
        return Given(dtype, size, values, tuple(max(o - at, 0) for at, _, o in ranges))

    def _members(self, optimizer: str) -> list[int]:
        visit = self.visits.get(self.renamed(optimizer))
        groups = getattr(visit and visit.obj, "param_groups", ())
        return [id(each) for group in groups for each in group["params"]]

    def may_train(self, optimizer: str, model: str) -> bool:
        members, root = (
            set(self._members(optimizer)),
            paths.join(self.renamed(model.rstrip("/")), ""),
        )
        return any(p.startswith(root) and id(v.obj) in members for p, v in self.visits.items())

    def positions(self, optimizer: str, count: int, found: list[str]) -> list[int] | None:
        """Where the target's optimizer has these arrays, if it has `count`, all with paths."""
        members = self._members(optimizer)
        if len(members) != count or not self._with_paths.issuperset(members):
            return None
        own = {id(self.visits[p].obj) for p in map(self._own, found) if p in self.visits}
        return [number for number, each in enumerate(members) if each in own]

    @functools.cached_property
    def _with_paths(self) -> set[int]:
        return {id(each.obj) for each in self.visits.values()}


def _shortened(path: str) -> set[str]:
    steps = path.split("/")
    return {"/".join(steps[:at] + steps[at + 1 :]) for at in range(len(steps) - 2)}
