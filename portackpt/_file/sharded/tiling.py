"""How a tensor is cut into chunks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

Point = tuple[int, ...]

_PRIME = 2**31 - 1  # so that a product fits in 64 bits
_TRIALS = 3


class Tiling:
    """`boxes[n]` is the start and the size of chunk n. Tensors that are cut alike share one."""

    def __init__(self, boxes: np.ndarray[Any, Any]) -> None:
        self.boxes = boxes

    @functools.cached_property
    def chunks(self) -> list[tuple[Point, Point]]:
        return [(tuple(start), tuple(size)) for start, size in self.boxes.tolist()]

    @functools.cached_property
    def numbers(self) -> dict[tuple[Point, Point], int]:
        return {chunk: number for number, chunk in enumerate(self.chunks)}

    def touching(self, start: Sequence[int], size: Sequence[int]) -> list[int]:
        """The chunks that have an element in a box."""
        starts, sizes = self.boxes[:, 0], self.boxes[:, 1]
        hits = (starts < np.add(start, size)) & (starts + sizes > start)
        return list(np.flatnonzero(hits.all(axis=1)).tolist())

    def flaw(self, shape: Point) -> str | None:
        """Why the chunks do not hold each element of a tensor exactly once, if they do not."""
        starts, sizes, whole = self.boxes[:, 0], self.boxes[:, 1], np.array(shape, np.int64)
        if (sizes <= 0).any():
            return "a chunk is empty"
        if (starts < 0).any() or (starts > whole - sizes).any():
            return "a chunk reaches outside the tensor"
        if not _add_up(np.concatenate([self.boxes, np.stack([0 * whole, whole])[None]])):
            return "its chunks overlap or leave a gap"
        return None


def _add_up(boxes: np.ndarray[Any, Any]) -> bool:
    """Whether all boxes but the last add up to the last, in time that is not quadratic.

    Each axis is stretched at random, modulo a prime. Boxes that add up keep the volume of the
    whole under any stretching. Others do so in one trial with a chance of at most rank / prime.
    """
    generator = np.random.default_rng()
    volumes = np.ones((len(boxes), _TRIALS), np.int64)
    for starts, sizes in boxes.transpose(2, 1, 0):
        edges, where = np.unique(np.concatenate([starts, starts + sizes]), return_inverse=True)
        moved = generator.integers(_PRIME, size=(len(edges), _TRIALS))[where]
        volumes = volumes * (moved[len(boxes) :] - moved[: len(boxes)]) % _PRIME
    return bool((volumes[:-1].sum(axis=0) % _PRIME == volumes[-1]).all())
