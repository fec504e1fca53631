"""Reads a tensor, or a box of one, from the chunks that it touches and from no others."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._errors import CorruptError, UnsupportedError
from ..._file import dtypes
from ..._file.node import Node
from ..._file.reader import ReadOptions, Request
from ..._file.share import Point
from ..blobs import Blob, Part
from ..described import View
from ..reader import FormatReader
from . import tiling
from .files import METADATA
from .items import Items, is_plain
from .metadata import THROUGH_DCP, SavedTensor
from .tiling import Box, Move, Tiling


class _Chunked(NamedTuple):
    """A dataset. Each of its chunks becomes a dataset without a node when it is first read."""

    id: int
    saved: SavedTensor
    chunks: dict[int, int]  # their ids, by their number in the tiling


class FolderReader(FormatReader):
    def __init__(
        self,
        nodes: list[Node],
        views: dict[int | None, View],
        parts: list[Part],
        losses: list[str],
        items: Items,
        chunked: dict[Blob, SavedTensor],
    ) -> None:
        """`chunked` has the tensors of several chunks, by the blob that stands in for each."""
        super().__init__(nodes, views, parts, losses)
        self._items, self._parsing = items, threading.Lock()
        self._new_ids = itertools.count(len(nodes))
        self._moves = functools.lru_cache(1024)(tiling.moves)
        self._damaged: defaultdict[int, set[int]] = defaultdict(set)  # the chunks of each dataset
        self._boxes: dict[int | None, tuple[_Chunked, Box]] = {
            key: (_Chunked(key or 0, saved, {}), saved.tiling.whole)
            for key, view in views.items()
            if (saved := chunked.get(view.blob))
        }

    def add_box(self, dataset: int | None, start: Point, size: Point) -> int | None:
        if dataset in self._boxes:
            tensor, _ = self._boxes[dataset]
        else:  # it is its own one chunk
            view = self._views[dataset]
            whole = Tiling(view.shape, (((0,) * len(view.shape), view.shape),))
            saved = SavedTensor("", view.dtype, False, whole, [])
            tensor = _Chunked(dataset or 0, saved, {0: dataset or 0})
        self._boxes[key := next(self._new_ids)] = tensor, (tuple(start), tuple(size))
        return key

    def culprits(self, ids: Iterable[int]) -> str:
        return super().culprits(chunk for i in ids for chunk in self._damaged.get(i, [i]))

    def read_into(self, requests: Sequence[Request], options: ReadOptions) -> list[int]:
        direct: list[Request] = []
        moves: list[tuple[_Chunked, Move, int]] = []
        for request in requests:
            key, start, size, address = request
            if key not in self._boxes:
                direct.append(request)
                continue
            tensor, box = self._boxes[key]
            item_size = dtypes.item_size(tensor.saved.dtype)
            if min(start, size) < 0 or start + size > math.prod(box[1]) * item_size:
                raise IndexError("the read goes past the end of its dataset")
            found = self._moves(tensor.saved.tiling, item_size, box, start, start + size)
            moves += [(tensor, move, address) for move in found]
        with self._parsing:
            self._add_chunks(moves)
        owners, staged = {}, []
        for tensor, move, address in moves:
            owners[chunk := tensor.chunks[move.chunk]] = tensor.id
            if move.layout and address:
                staged.append((chunk, move, address))
            else:
                direct.append((chunk, move.start, move.nbytes, address and address + move.place))
        damaged = [*super().read_into(direct, options), *self._read_staged(staged, options)]
        for chunk in damaged:
            self._damaged[owners.get(chunk, chunk)].add(chunk)
        return [owners.get(chunk, chunk) for chunk in damaged]

    def _add_chunks(self, moves: list[tuple[_Chunked, Move, int]]) -> None:
        new = {(t.id, move.chunk): t for t, move, _ in moves if move.chunk not in t.chunks}
        wanted = [(tensor.saved, number) for (_, number), tensor in new.items()]
        views: dict[int | None, View] = {
            next(self._new_ids): _view_of(value, *chunk)
            for chunk, value in zip(wanted, self._items.chunks(wanted), strict=True)
        }
        self._add_views(views)
        for ((_, number), tensor), key in zip(new.items(), views, strict=True):
            tensor.chunks[number] = key or 0

    def _read_staged(self, moves: list[tuple[int, Move, int]], options: ReadOptions) -> list[int]:
        """A chunk that was cut along another dimension than the box passes through a buffer."""
        room = np.empty(min(tiling.LARGEST_STAGED, sum(m.size for _, m, _ in moves)), np.uint8)
        damaged = []
        for batch in _batches(moves, room.ctypes.data, room.size):
            requests = [(chunk, move.start, move.size, at) for chunk, move, _, at in batch]
            damaged += super().read_into(requests, options._replace(progress=None))
            for _, move, address, at in batch:
                move.scatter(at, address)
            if options.progress:
                options.progress(sum(move.nbytes for _, move, _, _ in batch))
        return damaged

    def _without_sums(self) -> list[Part]:
        """A file may hold only empty chunks, or archives beside the chunks of safetensors."""
        members = (blob for part in self._parts for blob in part.members.values())
        every = itertools.chain(members, (view.blob for view in self._views.values()))
        return [blob.home for blob in every if blob.crc is None and isinstance(blob.home, Part)]


def _batches(
    moves: list[tuple[int, Move, int]], address: int, room: int
) -> Iterator[list[tuple[int, Move, int, int]]]:
    """As many as fit in the buffer, each with its address there."""
    batch: list[tuple[int, Move, int, int]] = []
    used = 0
    for chunk, move, destination in moves:
        if used + move.size > room:
            yield batch
            batch, used = [], 0
        batch.append((chunk, move, destination, address + used))
        used += move.size
    if batch:
        yield batch


def _view_of(value: Any, tensor: SavedTensor, number: int) -> View:
    if not is_plain(value):
        raise UnsupportedError(
            f"{tensor.key} is sharded, and its chunks are not plain tensors",
            f"leave it out with `select`, or {THROUGH_DCP}",
        )
    check_chunk(value.values, tensor, number, tensor.dtype)
    return value.values  # type: ignore[no-any-return]


def check_chunk(view: View, tensor: SavedTensor, number: int, dtype: str) -> None:
    start, shape = tensor.tiling.boxes[number]
    if (view.dtype, view.shape) != (dtype, shape):
        raise CorruptError(
            f"the chunk of {tensor.key} at {list(start)} is {dtypes.describe(dtype, shape)} in "
            f"{METADATA} but {dtypes.describe(view.dtype, view.shape)} in "
            f"{tensor.items[number].name}",
            f"if its planner converted it, {THROUGH_DCP}; otherwise use another checkpoint",
        )
