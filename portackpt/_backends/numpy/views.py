"""NumPy arrays of the target that overlap other arrays. A file does not say which of its own did.

So the saved values are tried out on a scratch copy of the memory. Where they agree, the arrays
overlapped when they were saved too, and they go on doing so.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ..._engine import registry
from ..._engine.findings import tied
from ..._engine.leaf import Fillable
from ..._engine.plan import Fill
from ..._engine.planner import Planner
from ..._file import dtypes
from ..._file.node import Node
from ..._file.pieces import pieces
from ..._file.strides import overlapping_runs

_COMPARED_AT_ONCE = 4 << 20


class _Member(NamedTuple):
    node: Node
    array: Any
    values: Any  # a NumPy array on its memory
    path: str | None  # None unless it is filled

    @property
    def place(self) -> tuple[int, int, int]:
        values, start = self.values, self.values.ctypes.data
        reach = [(size - 1) * step for size, step in zip(values.shape, values.strides, strict=True)]
        below, above = (sum(pick(each, 0) for each in reach) for pick in (min, max))
        return 0, start + below, start + above + values.itemsize


def find(
    planner: Planner, numpy: Fillable, fills: Sequence[Fill], replaced: Sequence[tuple[Node, Any]]
) -> dict[Node, Any]:
    filled = ((fill.entry.stored, fill.array, fill.path) for fill in fills)
    members, reused = [], {}
    for node, array, path in (*filled, *((node, array, None) for node, array in replaced)):
        leaf = registry.kind_of(array)
        is_shown = isinstance(leaf, Fillable) and numpy.fits(node, array)
        values = cast(Fillable, leaf).as_numpy(array) if is_shown else None
        if values is not None and values.size and dtypes.to_numpy(node.dtype) is not None:
            members.append(_Member(node, array, values, path))
    for indices in overlapping_runs([member.place for member in members]):
        run = [members[index] for index in indices]
        if any(member.array is member.values for member in run):
            reused.update(_Trial(planner, numpy, run).run())
    return reused


class _Trial:
    def __init__(self, planner: Planner, numpy: Fillable, run: list[_Member]) -> None:
        self._planner, self._numpy, self._members = planner, numpy, run
        self._start = min(member.place[1] for member in run) // 64 * 64
        self._size = max(member.place[2] for member in run) - self._start

    def _on(self, scratch: Any, member: _Member) -> Any:
        values = member.values
        offset = values.ctypes.data - self._start
        return np.ndarray(values.shape, values.dtype, scratch, offset, values.strides)

    def _agrees(self, scratch: Any, member: _Member) -> bool:
        """In pieces, since it may be a replay buffer that nearly fills the memory."""
        file, node, own = self._planner.request.file, member.node, self._on(scratch, member)
        dtype = dtypes.to_numpy(node.dtype)
        return all(
            np.frombuffer(file.raw(node, piece.start, piece.size), dtype)
            .astype(own.dtype)
            .tobytes()
            == piece.of(own).tobytes()
            for piece in pieces(node.shape, dtypes.item_size(node.dtype), _COMPARED_AT_ONCE)
        )

    def run(self) -> dict[Node, Any]:
        """Returns an array, by its node, for each replaced one that goes on overlapping."""
        filled = [member for member in self._members if member.path is not None]
        held = [m for m in self._members if m.path is None and m.values.dtype.name == m.node.dtype]
        forms = {(m.place, m.values.strides, type(m.array)) for m in filled or held}
        if len(forms) < 2 and not (filled and held):
            return {}  # one array under several names, for which the file does say
        scratch = np.empty(self._size, np.uint8)
        for member in self._members:
            self._on(scratch, member)[...] = member.values
        for member in filled or held:
            self._numpy.fill(self._planner.request.file, [(member.node, self._on(scratch, member))])
        for member in filled[:-1]:
            if not self._agrees(scratch, member):
                self._planner.report(tied(str(member.path), str(filled[-1].path)))
        agreeing = [member for member in held if self._agrees(scratch, member)]
        if filled:
            return {member.node: member.array for member in agreeing}
        return {
            m.node: cast(Fillable, registry.kind_of(m.array)).from_numpy(self._on(scratch, m))
            for m in (agreeing if len(agreeing) == len(held) else ())
        }
