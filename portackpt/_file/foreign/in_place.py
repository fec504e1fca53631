"""Reads the plain datasets of another program's HDF5 file where they lie, without libhdf5."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ... import _core
from .. import dtypes
from ..node import Node
from ..reader import Reader, ReadOptions, Request, WrappingReader


class InPlace(WrappingReader):
    """Gives the copy's empty stand-ins their shapes, and their bytes from the original."""

    def __init__(
        self, copy: Reader, original: _core.Ranges, places: Iterable[tuple[int, list[int], int]]
    ) -> None:
        super().__init__(copy)
        by_id = {node.id: node for node in self.nodes}
        self._original, self._places = original, dict[int | None, tuple[int, int]]()
        for number, shape, offset in places:
            node = by_id[number]
            node.shape, node.data = tuple(shape), None
            node.nbytes = math.prod(shape) * dtypes.item_size(node.dtype)
            self._places[number] = offset, node.nbytes

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        ranges, unchecked = [], 0
        for number, start, size, address in (r for r in requests if r[0] in self._places):
            offset, nbytes = self._places[number]
            if min(start, size) < 0 or start + size > nbytes:
                raise IndexError("the read goes past the end of its dataset")
            if address:
                ranges.append((offset + start, size, address))
            else:  # there is no checksum to verify
                unchecked += size
        self._original.read(ranges, options.keep_cached, options.progress)
        if options.progress and unchecked:
            options.progress(unchecked)
        return super().read_into([r for r in requests if r[0] not in self._places], options)

    def read_new(
        self, nodes: Sequence[Node], mmap: bool, options: ReadOptions
    ) -> tuple[list[Any], list[int]]:
        copied = [node for node in nodes if node.id not in self._places]
        capsules, damaged = self.inner.read_new(copied, mmap, options)
        made = dict(zip(copied, capsules, strict=True))
        aligned = {
            node: (node.dtype, node.shape, offset)
            for node in (nodes if mmap else ())
            if node not in made
            and (offset := self._places[node.id][0]) % dtypes.item_size(node.dtype) == 0
        }
        if aligned:
            made.update(zip(aligned, self._original.map(list(aligned.values())), strict=False))
            self.read_into([(n.id, 0, n.nbytes, 0) for n in aligned if n in made], options)
        rest = [node for node in nodes if node not in made]
        made.update(zip(rest, super().read_new(rest, False, options)[0], strict=True))
        return [made[node] for node in nodes], damaged
