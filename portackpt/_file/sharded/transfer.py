"""Reads boxes from one shard: straight into their place where they are one run of bytes."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import _core
from . import boxes
from .boxes import Axis

_BUFFER_SIZE = 8 << 20

Request = tuple[int | None, int, int, int]


def _array_at(address: int, axes: list[Axis], steps: list[int]) -> np.ndarray[Any, Any]:
    shape = tuple(axis.length for axis in axes)
    described = {"data": (address, False), "shape": shape, "strides": tuple(steps)}
    return np.asarray(
        types.SimpleNamespace(__array_interface__={**described, "typestr": "|u1", "version": 3})
    )


class Transfer:
    """Gathers reads, and hands them to `read` in as few calls as its buffer allows."""

    def __init__(self, read: Callable[[list[Request]], None]) -> None:
        self._read = read
        self._requests: list[Request] = []
        self._copies: list[tuple[int, int, list[Axis]]] = []
        self._buffer: np.ndarray[Any, Any] | None = None
        self._used = 0

    def add(self, dataset: int | None, start: int, address: int, axes: list[Axis]) -> None:
        """An address of 0 only verifies."""
        outer, *inner = axes
        if not inner:
            self._requests.append((dataset, start, outer.length, address))
            return
        # A shorter gap cannot hold a whole block, so reading across it adds none.
        is_sparse = outer.source_step - boxes.span(inner) >= _core.BLOCK_SIZE
        most = 1 if is_sparse else max(1, _BUFFER_SIZE // outer.source_step)
        for first in range(0, outer.length, most):
            count = min(most, outer.length - first)
            place = (
                dataset,
                start + first * outer.source_step,
                address and address + first * outer.target_step,
            )
            if count == 1:
                self.add(*place, inner)
            else:
                self._stage(*place, [outer._replace(length=count), *inner])

    def _stage(self, dataset: int | None, start: int, address: int, axes: list[Axis]) -> None:
        size, room = boxes.span(axes), 0
        if address:
            if self._buffer is None:
                self._buffer = np.empty(_BUFFER_SIZE, np.uint8)
            if self._used + size > _BUFFER_SIZE:
                self.flush()
            room = self._buffer.ctypes.data + self._used
            self._used += size
            self._copies.append((room, address, axes))
        self._requests.append((dataset, start, size, room))

    def flush(self) -> None:
        self._read(self._requests)
        for room, address, axes in self._copies:
            source = _array_at(room, axes, [axis.source_step for axis in axes])
            _array_at(address, axes, [axis.target_step for axis in axes])[...] = source
        self._requests, self._copies, self._used = [], [], 0
