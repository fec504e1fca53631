"""`DerivingReader`: a view of a file that has further datasets, each made by an `Array`."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..node import Node
from ..reader import Reader, ReadOptions, Request, WrappingReader
from ..share import Point
from .arrays import Array, Narrowed, fill_range
from .boxes import Reads

_FIRST_ID = 1 << 40  # beyond any that the inner reader has, or gives to a box


class DerivingReader(WrappingReader):
    """`add` gives a dataset, which a view may link into its `nodes`, or a caller may just read.

    Damage is reported under the id of the stored dataset that has it.
    """

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner)
        self._arrays: dict[int | None, Array] = {}
        self._first = max(each or 0 for each in self.stored) + _FIRST_ID

    def add(self, array: Array, attrs: dict[str, Any] | None = None) -> Node:
        nbytes = math.prod(array.shape) * dtypes.item_size(array.dtype)
        node = Node(attrs or {}, None, array.dtype, array.shape, nbytes)
        node.id = self._first + len(self._arrays)
        self._arrays[node.id] = array
        return node

    def add_box(self, dataset: int | None, start: Point, size: Point) -> int | None:
        if (array := self._arrays.get(dataset)) is None:
            return self.inner.add_box(dataset, start, size)
        for dim, (at, count) in enumerate(zip(start, size, strict=True)):
            array = Narrowed(array, dim, at, count)
        return self.add(array).id

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        damaged = super().read_into([r for r in requests if r[0] not in self._arrays], options)
        derived = [request for request in requests if request[0] in self._arrays]
        quiet = options._replace(progress=None)  # its reads may include gaps
        reads, ends = Reads(lambda some: self.read_into(some, quiet)), []
        for number, start, size, address in derived:
            array = self._arrays[number]
            item = dtypes.item_size(array.dtype)
            if min(start, size) < 0 or start + size > item * math.prod(array.shape):
                raise IndexError("the read goes past the end of its dataset")
            first, count = start // item, -(-(start + size) // item) - start // item
            element = np.dtype(f"u{item}" if item <= 8 else f"V{item}")
            if not (address and size):
                out = np.broadcast_to(np.empty((), element), count if size else 0)
            elif count * item == size:
                out = np.frombuffer(
                    memoryview((ctypes.c_char * size).from_address(address)), element
                )
            else:  # the range cuts through an element
                out = np.empty(count, element)
                ends.append((address, out, start % item, size))
            fill_range(array, first, out, reads)
        reads.flush()
        for address, out, offset, size in ends:
            ctypes.memmove(address, out.ctypes.data + offset, size)
        if options.progress and derived:
            options.progress(sum(size for _, _, size, _ in derived))
        return [*damaged, *reads.damaged]

    def sources(self, ids: Iterable[int | None]) -> list[Any]:
        found: list[int | None] = []
        for each in ids:
            array = self._arrays.get(each)
            found += self.sources(node.id for node in array.sources()) if array else [each]
        return found

    def require(self, nodes: Iterable[Node] | None = None) -> None:
        ids = None if nodes is None else self.sources(node.id for node in nodes)
        if ids is None or not all(each in self.stored for each in ids):
            self.inner.require()
        else:
            self.inner.require([self.stored[each] for each in ids])
