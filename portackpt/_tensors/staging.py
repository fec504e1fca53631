"""Tensors that the core cannot reach directly pass through a small ring of buffers.

With a GPU the buffers are pinned and the copies run on the device's stream, so while one buffer is
being copied, the disk and the checksums work on another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from . import layout

SLOTS = 2


class Lane:
    """How bytes get between the buffers and the tensors. This one finishes each copy at once."""

    def buffer(self, size: int) -> torch.Tensor:
        return layout.arrange([layout.Blueprint(torch.uint8, (size,), layout.CPU)])[0]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        layout.copy_values(target, source)

    def fence(self) -> Callable[[], None]:
        """A function that waits for every copy that has been started so far."""
        return lambda: None


class CudaLane(Lane):
    """Uses each device's current stream, so copies are ordered with the caller's own work."""

    def __init__(self) -> None:
        self._busy: set[torch.device] = set()

    def buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        on_gpu = [tensor.device for tensor in (target, source) if tensor.is_cuda]
        self._busy.update(on_gpu)
        layout.copy_values(target, source, non_blocking=bool(on_gpu))

    def fence(self) -> Callable[[], None]:
        events = [torch.cuda.current_stream(device).record_event() for device in self._busy]
        self._busy.clear()

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait


def lane_for(tensors: Iterable[Any]) -> Lane:
    return CudaLane() if any(getattr(tensor, "is_cuda", False) for tensor in tensors) else Lane()


class Piece(NamedTuple):
    """A box of a tensor whose values are consecutive in the file."""

    box: tuple[Any, ...]
    shape: layout.Shape
    start: int  # in bytes, from the start of the dataset
    size: int


def pieces(shape: layout.Shape, item_size: int, largest: int) -> Iterator[Piece]:
    """In file order, each of at most `largest` bytes."""
    total = math.prod(shape) * item_size
    if total <= largest:
        yield Piece((), shape, 0, total)
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) * item_size <= largest)
    row = math.prod(shape[dim + 1 :]) * item_size
    start = 0
    for outer in itertools.product(*map(range, shape[:dim])):
        for first in range(0, shape[dim], largest // row):
            rows = min(largest // row, shape[dim] - first)
            box = (*outer, slice(first, first + rows))
            yield Piece(box, (rows, *shape[dim + 1 :]), start, rows * row)
            start += rows * row


def padded(size: int) -> int:
    """The room that this many bytes take in a buffer, where each piece starts aligned."""
    return -(-size // 64) * 64


def part(tensor: Any, piece: Piece) -> Any:
    return tensor[piece.box] if piece.box else tensor


class Ring:
    """Hands out room in the current buffer. `turn` moves on to the next one."""

    def __init__(self, lane: Lane, slot_size: int) -> None:
        self.lane, self.slot_size = lane, slot_size
        self._buffers: list[torch.Tensor] = []
        self._fences: list[Callable[[], None]] = [lambda: None] * SLOTS
        self._slot = self._used = 0

    def has_room(self, size: int) -> bool:
        return self._used + size <= self.slot_size

    def take(self, dtype: torch.dtype, piece: Piece) -> torch.Tensor:
        if self._slot >= len(self._buffers):
            self._buffers += [
                self.lane.buffer(self.slot_size) for _ in range(len(self._buffers), self._slot + 1)
            ]
        if not self._used:
            self._fences[self._slot]()
        room = self._buffers[self._slot][self._used : self._used + piece.size]
        self._used += padded(piece.size)
        return room.view(dtype).view(piece.shape)

    def turn(self) -> Callable[[], None]:
        """Returns the function that waits for the copies of the buffer that it leaves."""
        fence = self._fences[self._slot] = self.lane.fence()
        self._slot, self._used = (self._slot + 1) % SLOTS, 0
        return fence

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, *error: object) -> None:
        self.lane.fence()()
        for fence in self._fences:
            fence()
