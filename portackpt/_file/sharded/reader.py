"""A directory of shards behind the interface of the native reader, as if it were one file."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ... import _core
from ..._storage.folders import Folder
from ..._storage.progress import Advance
from .. import dtypes
from ..capsules import address_of
from ..node import Node
from . import boxes, shards
from .boxes import Axis, Box
from .index import Index, Tensor
from .shards import Shard
from .tiling import Point
from .transfer import Request, Transfer


class _Part(NamedTuple):
    """What one chunk contributes to one request."""

    tensor: Tensor
    chunk: int
    start: int
    address: int
    axes: list[Axis]


class ShardedReader:
    def __init__(self, folder: Folder, file: _core.Reader, index: Index) -> None:
        self._folder, self._file, self.index = folder, file, index
        self._shards: dict[int, Shard] = {}
        self._windows: dict[int | None, tuple[Tensor, Box]] = {
            key: (tensor, Box((0,) * len(tensor.node.shape), tensor.node.shape))
            for key, tensor in index.tensors.items()
        }
        self._culprits: defaultdict[int | None, set[str]] = defaultdict(set)

    def require_shards(self) -> None:
        shards.require_all(self._folder, self.index)

    def window(self, node: Node, start: Point, size: Point) -> Node:
        """A dataset that is a box of a tensor, for `read_into`."""
        part = Node({}, None, node.dtype, size, math.prod(size) * dtypes.item_size(node.dtype))
        part.id = -len(self._windows)
        self._windows[part.id] = self.index.tensors[node.id], Box(start, size)
        return part

    def culprits(self, ids: Iterable[int]) -> str:
        """The shards in which these tensors were found damaged, for a message."""
        names = {name for each in ids for name in self._culprits.get(each, ())}
        return f" in {shards.named(names)}" if names else ""

    def read_into(
        self, requests: Sequence[Request], verify: bool, keep_cached: bool | None, progress: Advance
    ) -> list[int]:
        by_shard: defaultdict[int, list[_Part]] = defaultdict(list)
        for request in requests:
            for part in self._parts(*request) if request[0] in self._windows else ():
                by_shard[part.tensor.shards.item(part.chunk)].append(part)
        own = [request for request in requests if request[0] not in self._windows]
        damaged = self._file.read_into(own, verify, keep_cached, progress)
        for number, parts in by_shard.items():
            damaged += self._read(self._shard(number), parts, verify, keep_cached, progress)
        return damaged

    def read_new(
        self,
        ids: Sequence[int | None],
        verify: bool,
        mmap: bool,
        keep_cached: bool | None,
        progress: Advance,
    ) -> tuple[list[Any], list[int]]:
        """Only a tensor that is one chunk lies in a file as it does in memory, to be mapped."""
        own, pieced = [], []
        whole: defaultdict[int, list[Tensor]] = defaultdict(list)
        for each in ids:
            tensor = self.index.tensors.get(each)
            if tensor is None:
                own.append(each)
            elif len(tensor.shards) == 1:
                whole[tensor.shards.item()].append(tensor)
            else:
                pieced.append(tensor.node)
        capsules, damaged = self._file.read_new(own, verify, mmap, keep_cached, progress)
        made = dict(zip(own, capsules, strict=True))
        for number, tensors in whole.items():
            shard = self._shard(number)
            owners = {shard.chunk(tensor, 0): tensor.node.id for tensor in tensors}
            with shard.blamed():
                capsules, failed = shard.reader.read_new(
                    list(owners), verify, mmap, keep_cached, progress
                )
            made.update(zip(owners.values(), capsules, strict=True))
            damaged += self._blame(shard, [owners[each] for each in failed])
        capsules = _core.allocate([(node.dtype, node.shape) for node in pieced])
        made.update(zip((node.id for node in pieced), capsules, strict=True))
        requests = [(node.id, 0, node.nbytes, address_of(made[node.id])) for node in pieced]
        damaged += self.read_into(requests, verify, keep_cached, progress)
        return [made[each] for each in ids], damaged

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            name = self.index.files[number]
            self._shards[number] = Shard(self._folder, name, others=len(self._shards))
        return self._shards[number]

    def _parts(self, window: int | None, begin: int, size: int, address: int) -> Iterator[_Part]:
        tensor, box = self._windows[window]
        tiling, item = tensor.tiling, dtypes.item_size(tensor.node.dtype)
        if min(begin, size) < 0 or begin + size > item * math.prod(box.size):
            raise IndexError("the read goes past the end of its dataset")
        if not size:
            return
        if (number := tiling.numbers.get(box)) is not None:  # as when resuming on the same ranks
            yield _Part(tensor, number, begin, address, [Axis(size, 1, 1)])
            return
        for piece in boxes.covering((*box.size, item), begin, begin + size):
            start = tuple(a + b for a, b in zip(piece.start, (*box.start, 0), strict=True))
            for number in tiling.touching(start[:-1], piece.size[:-1]):
                origin, extent = tiling.chunks[number]
                chunk = Box((*origin, 0), (*extent, item))
                source, target, axes = boxes.overlap(chunk, Box(start, piece.size))
                yield _Part(tensor, number, source, address and address + target, axes)
            address = address and address + math.prod(piece.size)

    def _read(
        self,
        shard: Shard,
        parts: list[_Part],
        verify: bool,
        keep_cached: bool | None,
        progress: Advance,
    ) -> list[int]:
        failed: list[int] = []

        def read(requests: list[Request]) -> None:
            with shard.blamed():
                failed.extend(shard.reader.read_into(requests, verify, keep_cached, progress))

        transfer, owners = Transfer(read), {}
        for part in parts:
            dataset = shard.chunk(part.tensor, part.chunk)
            owners[dataset] = part.tensor.node.id
            transfer.add(dataset, part.start, part.address, part.axes)
        transfer.flush()
        return self._blame(shard, [owners[each] for each in failed])

    def _blame(self, shard: Shard, ids: list[Any]) -> list[int]:
        for each in ids:
            self._culprits[each].add(shard.name)
        return ids
