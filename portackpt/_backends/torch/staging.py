"""Tensors that the core cannot reach directly pass through a small ring of buffers.

With a GPU the buffers are pinned and the copies run on the device's stream, so while one buffer is
being copied, the disk and the checksums work on another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..._engine.leaf import Spec
from ..._file.pieces import Piece
from ..._file.writer import padded
from . import layout

SLOTS = 2


class Lane:
    """How bytes get between the buffers and the tensors. This one finishes each copy at once."""

    def buffer(self, size: int) -> torch.Tensor:
        return layout.arrange([Spec("uint8", (size,))])[0]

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
