"""Fills the tensors that the core cannot reach, through buffers that a pool of threads reads."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ... import _core
from ..._file import pools
from ..._file.dtype_ranges import can_overflow
from ..._file.file import File
from ..._file.node import Node
from ..._file.pieces import Piece, pieces
from ..._file.strides import c_strides
from ..._file.writer import padded
from ..._storage import streams
from . import dtypes, layout, staging, torch_private

HOST_SLOT_SIZE = 6 << 20  # a larger one leaves the processor's cache before it is emptied
SLOT_SIZE = 16 << 20
URL_SLOT_SIZE = 64 << 20  # the readers' slots are all that can be in flight at once
_RING_READERS, _URL_READERS = 8, 2
_LONGEST_RUN = 8  # batches that a thread takes at once

_EXPONENTS = {
    torch.float16: 0x7C00_7C00_7C00_7C00,
    torch.bfloat16: 0x7F80_7F80_7F80_7F80,
    torch.float32: 0x7F80_0000_7F80_0000,
}

_Targets = list[tuple[Node, torch.Tensor]]


class _Move(NamedTuple):
    node: Node
    target: torch.Tensor
    piece: Piece
    offset: int  # in its slot


def fill(file: File, targets: _Targets) -> None:
    copier = staging.copier_for(tensor for _, tensor in targets)
    cores = _core.usable_cores()
    if file.facts.is_sequential:
        _fill_from_ring(file, targets, copier, SLOT_SIZE, 1, None)
    elif streams.is_url(file.name):  # each read has many threads of its own
        _fill_from_ring(file, targets, copier, URL_SLOT_SIZE, min(_URL_READERS, cores), None)
    elif copier.works_on_any_thread and torch_private.openmp_setters():
        _fill_on_readers(file, targets, copier, cores)
    else:
        _fill_from_ring(
            file, targets, copier, SLOT_SIZE, min(_RING_READERS, cores), _core.join_pool
        )


def _batches(targets: _Targets, largest: int) -> tuple[list[list[_Move]], int]:
    """What fills each slot in turn, and the size of a slot."""
    batches: list[list[_Move]] = []
    used = slot_size = min(largest, sum(padded(node.nbytes) for node, _ in targets))
    for node, tensor in targets:
        for piece in pieces(node.shape, dtypes.to_torch(node.dtype).itemsize, slot_size):
            if used + piece.size > slot_size:
                batches.append([])
                used = 0
            batches[-1].append(_Move(node, tensor, piece, used))
            used += padded(piece.size)
    return batches, slot_size


def _read(file: File, slot: torch.Tensor, batch: list[_Move]) -> None:
    """It holds the slot, which must outlive it even if the caller stops waiting."""
    base = slot.data_ptr()
    file.read_quietly([(n.id, piece.start, piece.size, base + at) for n, _, piece, at in batch])


def _empty(copier: staging.Copier, slot: torch.Tensor, move: _Move) -> torch.Tensor:
    """Returns the part of the target that it copies to."""
    node, target, piece, offset = move
    if target.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(target.is_inference()):
            return _empty(copier, slot, move)
    room = slot.view(dtypes.to_torch(node.dtype))
    room = room.as_strided(piece.shape, c_strides(piece.shape), offset // room.itemsize)
    part: torch.Tensor = piece.of(target)
    copier.copy(part, room)
    return part


def _fill_from_ring(
    file: File,
    targets: _Targets,
    copier: staging.Copier,
    largest: int,
    readers: int,
    start: Callable[[], None] | None,
) -> None:
    """Other threads read and verify the next slots, while this one empties the oldest.

    The copies stay on this thread, since torch's streams and modes belong to it.
    """
    batches, slot_size = _batches(targets, largest)
    reads: deque[tuple[torch.Tensor, Callable[[], object]]] = deque()
    slots = max(readers, 2) + 2
    with (
        staging.Ring(copier, slot_size, slots) as ring,
        pools.joined(readers, start) as pool,
    ):
        for number, batch in enumerate(batches):
            for ahead in range(number + len(reads), min(number + slots - 1, len(batches))):
                slot = ring.slot(ahead)
                work = functools.partial(_read, file, slot, batches[ahead])
                reads.append((slot, pools.begin(pool, work) if batches[1:] else work))
            slot, wait = reads.popleft()
            wait()
            for move in batch:
                _empty(copier, slot, move)
            ring.turn()
            if file.advance:
                file.advance(sum(move.piece.size for move in batch))


def _fill_on_readers(file: File, targets: _Targets, copier: staging.Copier, readers: int) -> None:
    """Each thread empties the slot that it has just read, and looks for overflow in the result."""
    batches, slot_size = _batches(targets, HOST_SLOT_SIZE)
    own, doubtful = threading.local(), set[Node]()
    narrowed = {
        node: tensor.dtype
        for node, tensor in targets
        if tensor.dtype in _EXPONENTS and can_overflow(node.dtype, dtypes.name_of(tensor.dtype))
    }

    def fill_run(run: list[list[_Move]]) -> int:
        if not hasattr(own, "slot"):
            own.slot = copier.buffer(slot_size)
        for batch in run:
            _read(file, own.slot, batch)
            for move in batch:
                part = _empty(copier, own.slot, move)
                if narrowed.get(move.node) is part.dtype and not _is_finite(part):
                    doubtful.add(move.node)
        return sum(move.piece.size for batch in run for move in batch)

    with pools.joined(readers, _join_pool) as pool:
        works = [functools.partial(fill_run, run) for run in _runs(batches, readers)]
        for wait in [pools.begin(pool, work) for work in works] if works[1:] else works:
            size = wait()
            if file.advance:
                file.advance(size)
    file.fitting.update((n.id, dtypes.name_of(d)) for n, d in narrowed.items() if n not in doubtful)


def _runs(batches: list[list[_Move]], readers: int) -> Iterator[list[list[_Move]]]:
    """Consecutive batches for one thread. The last runs are short, so the threads end together."""
    start = 0
    while left := len(batches) - start:
        length = min(_LONGEST_RUN, 1 + left // (2 * readers))
        yield batches[start : start + length]
        start += length


def _join_pool() -> None:
    """The pool fills the cores, so neither the core nor torch may bring threads of its own."""
    _core.join_pool()
    torch.get_num_threads()  # or torch would set this thread's number later
    for set_threads in torch_private.openmp_setters():
        set_threads(1)


def _is_finite(part: torch.Tensor) -> bool:
    """False also where the values do not lie side by side."""
    return layout.is_addressable(part) and _core.are_finite(
        part.data_ptr(), part.nbytes, _EXPONENTS[part.dtype]
    )
