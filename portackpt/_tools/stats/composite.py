"""Arrays that are groups of datasets, measured by the elements that they stand for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from ..._file import dtypes
from ..._file.file import File
from ..._file.node import Node, malformed
from ..._storage.progress import Advance
from .batches import Array, decoder, stretches, unpacked, widened
from .sums import Summary

_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}
_NUMBER_CODE = re.compile(r"[<>](?:[iu][248]|f(?:2|4|8|16)|c(?:8|16|32))")
# Elements of an uncoalesced tensor that are summed in one pass over it.
PLACES = 1 << 20


class Composite:
    def __init__(self, file: File, node: Node, path: str, advance: Advance) -> None:
        self._file, self._node, self._path, self._advance = file, node, path, advance
        self.dtype, self.shape = str(node.attrs.get("dtype", "")), node.tensor_shape
        self._size = math.prod(self.shape)
        # None if it has no numbers, as before a lazy layer has run.
        self.summary: Summary | None = None
        if node.type == "sparse":
            self._sparse()
        elif node.type == "quantized":
            self._quantized()
        elif node.type == "numpy_other":
            self._other()

    def _expect(self, condition: object) -> None:
        if not condition:
            raise malformed(self._path, f"its parts do not fit its type, {self._node.type}")

    def _part(self, name: str) -> Node:
        if (part := self._node.at(name)) is None:
            raise malformed(self._path, f"it has no {name}")
        return part

    def _stretches(self, part: Node) -> Iterator[Array]:
        for _, _, rows in stretches([self._file], {(part,): part.nbytes}, self._advance):
            yield rows[0]

    def _read(self, part: Node, first: int = 0, count: int | None = None) -> Array:
        if (decode := decoder(part.dtype)) is None:
            raise malformed(
                self._path, f"a part of it is {part.dtype}, which is not a numeric dtype"
            )
        item = dtypes.item_size(part.dtype)
        raw = self._file.raw(part, first * item, None if count is None else count * item)
        return decode(np.frombuffer(raw, np.uint8))

    def _sparse(self) -> None:
        values = self._part("values")
        if (decode := decoder(values.dtype)) is None:
            return
        attrs = self._node.attrs
        may_repeat = attrs.get("layout") == "coo" and not attrs.get("coalesced")
        self.summary, zeros = Summary(), self._size
        for numbers in (
            self._coalesced(values) if may_repeat else map(decode, self._stretches(values))
        ):
            self.summary.add(numbers)
            zeros -= len(numbers)
        self._expect(zeros >= 0)
        if zeros:
            self.summary.add(np.zeros(1, decode(np.empty(0, np.uint8)).dtype))
            self.summary.repeat_zero(zeros - 1)

    def _coalesced(self, values: Node) -> Iterator[Array]:
        """Values at one place add up. Each pass takes the lowest places that are left."""
        done = -1
        while done < self._size - 1:
            last = self._size - 1
            kept: list[tuple[Array, Array]] = []
            for places, numbers in self._placed(values):
                is_due = (done < places) & (places <= last)
                kept.append((places[is_due], numbers[is_due]))
                if sum(len(each) for each, _ in kept) > 2 * PLACES:
                    places, numbers = _summed(kept)
                    kept = [(places[:PLACES], numbers[:PLACES])]
                    last = int(places[PLACES - 1]) if len(places) > PLACES else last
            if kept:
                yield _summed(kept)[1]
            done = last

    def _placed(self, values: Node) -> Iterator[tuple[Array, Array]]:
        """The stored numbers of a COO tensor, and their places in C order."""
        indices = self._part("indices")
        self._expect(indices.dtype == "int64" and len(indices.shape) == 2 and self._size < 2**63)
        rank, stored = indices.shape
        self._expect(rank <= len(self.shape) and values.shape == (stored, *self.shape[rank:]))
        width, step = math.prod(self.shape[rank:]), -(-PLACES // 4)
        for start in range(0, stored * width, step):
            end = min(start + step, stored * width)
            first, count = start // width, (end - 1) // width - start // width + 1
            rows = np.zeros(count, np.int64)
            for dim, length in enumerate(self.shape[:rank]):
                along = self._read(indices, dim * stored + first, count)
                self._expect(along.min() >= 0 and along.max() < length)
                rows = rows * length + along
            row, column = np.divmod(np.arange(start, end), width)
            numbers = self._read(values, start, end - start)
            self._expect(len(numbers) == end - start)
            yield rows[row - first] * width + column, numbers

    def _quantized(self) -> None:
        values, axis = self._part("values"), self._node.attrs.get("axis")
        self._expect(axis is None or 0 <= axis < len(self.shape))
        channels = 1 if axis is None else self.shape[axis]
        run = 1 if axis is None else math.prod(self.shape[axis + 1 :])
        scale, zero = (widened(self._read(self._part(name))) for name in ("scale", "zero_point"))
        per_byte = _PER_BYTE.get(self.dtype)
        self._expect(values.dtype in (("uint8",) if per_byte else ("int8", "uint8", "int32")))
        self._expect(math.prod(values.shape) * (per_byte or 1) >= self._size)
        self._expect(len(scale) == len(zero) == channels)
        self.summary, done = Summary(), 0
        for raw in self._stretches(values) if self._size else ():
            codes = unpacked(raw, per_byte) if per_byte else raw.view(values.dtype)
            codes = codes[: self._size - done]  # packed ones end in padding
            at = 0 if axis is None else np.arange(done, done + len(codes)) // run % channels
            self.summary.add((widened(codes) - zero[at]) * scale[at])
            done += len(codes)

    def _other(self) -> None:
        """Of these, big-endian arrays and long doubles have numbers."""
        sizes = self._part("shape")
        parts = [sizes] if sizes.children is None else list(sizes.children.values())
        self._expect(all(part.dtype == "int64" for part in parts))
        self.shape = tuple(int(size) for part in parts for size in self._read(part))
        code = self._part("dtype/description")
        self.dtype = self._file.text(code, self._path) if code.children is None else "structured"
        if _NUMBER_CODE.fullmatch(self.dtype):
            data, dtype = self._part("data"), np.dtype(self.dtype)
            self._expect(data.nbytes == math.prod(self.shape) * dtype.itemsize)
            self.summary = Summary()
            for raw in self._stretches(data):
                self.summary.add(raw.view(dtype))


def _summed(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Each place once and in order, with the sum of its numbers."""
    places, numbers = map(np.concatenate, zip(*parts, strict=True))
    order = places.argsort(kind="stable")
    places, numbers = places[order], numbers[order]
    firsts = np.flatnonzero(np.diff(places, prepend=-1))
    # As in torch, integers wrap and booleans are ORed.
    dtype = numbers.dtype if numbers.dtype.kind in "biu" else widened(numbers[:0]).dtype
    return places[firsts], np.add.reduceat(numbers, firsts, dtype=dtype)
