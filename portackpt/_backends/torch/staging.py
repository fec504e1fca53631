"""Tensors that the core cannot reach directly pass through a small ring of buffers.

With a GPU the buffers are pinned and the copies run on the device's stream, so while one buffer is
being copied, the disk and the checksums work on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from ..._engine.leaf import Spec
from ..._file.pieces import Piece
from ..._file.writer import padded
from . import layout, pinning, torch_private

SLOTS = 2
WITH_STREAMS = ("cuda", "xpu")


class Copier:
    """How bytes get between the buffers and the tensors. This one finishes each copy at once."""

    works_on_any_thread = False

    def buffer(self, size: int) -> torch.Tensor:
        return layout.arrange([Spec("uint8", (size,))])[0]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        layout.copy_values(target, source)

    def fence(self) -> Callable[[], None]:
        """A function that waits for every copy that has been started so far."""
        return lambda: None


class HostCopier(Copier):
    """For tensors whose values lie in ordinary memory."""

    works_on_any_thread = True


class StreamCopier(Copier):
    """Uses each device's current stream, so copies are ordered with the caller's own work."""

    def __init__(self) -> None:
        self._busy: set[torch.device] = set()

    def buffer(self, size: int) -> torch.Tensor:
        return pinning.from_torch(size)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Only plain bytes cross. torch would do any other work on the host, before they land."""
        devices = [t.device for t in (target, source) if t.device.type in WITH_STREAMS]
        self._busy.update(devices)
        if devices and target.is_cpu:
            source = source.resolve_conj().resolve_neg()
        elif devices and not (source.dtype == target.dtype and layout.is_in_order(target)):
            landed = torch.empty(source.shape, dtype=source.dtype, device=target.device)
            layout.copy_values(landed, source, non_blocking=True)
            source = landed
        layout.copy_values(target, source, non_blocking=bool(devices))

    def fence(self) -> Callable[[], None]:
        # torch.accelerator's events set the current device, which would start the first GPU too.
        events = [torch.get_device_module(d).current_stream(d).record_event() for d in self._busy]
        self._busy.clear()

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait


def copier_for(tensors: Iterable[torch.Tensor]) -> Copier:
    others = [t for t in tensors if not t.is_cpu or torch_private.intercepts_operations(type(t))]
    if any(each.device.type in WITH_STREAMS for each in others):
        return StreamCopier()
    return Copier() if others else HostCopier()


class Ring:
    """Buffers that are used in turn. A buffer is handed out once its last copies have ended."""

    def __init__(self, copier: Copier, slot_size: int, slots: int = SLOTS) -> None:
        self.copier, self.slot_size = copier, slot_size
        self._buffers: dict[int, torch.Tensor] = {}
        self._fences: list[Callable[[], None]] = [lambda: None] * slots
        self._turn = self._used = 0

    def slot(self, turn: int) -> torch.Tensor:
        """The buffer of the current turn, or of one that is less than a round ahead."""
        index = turn % len(self._fences)
        if index not in self._buffers:
            self._buffers[index] = self.copier.buffer(self.slot_size)
        self._fences[index]()
        self._fences[index] = lambda: None
        return self._buffers[index]

    def has_room(self, size: int) -> bool:
        return self._used + size <= self.slot_size

    def take(self, dtype: torch.dtype, piece: Piece) -> torch.Tensor:
        """Room in the current buffer."""
        room = self.slot(self._turn)[self._used : self._used + piece.size]
        self._used += padded(piece.size)
        return room.view(dtype).view(piece.shape)

    def turn(self) -> Callable[[], None]:
        """Returns the function that waits for the copies of the buffer that it leaves."""
        fence = self.copier.fence()
        self._fences[self._turn % len(self._fences)] = fence
        self._turn, self._used = self._turn + 1, 0
        return fence

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, *error: object) -> None:
        self.copier.fence()()
        for fence in self._fences:
            fence()
