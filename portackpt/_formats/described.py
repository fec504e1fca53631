"""Values that are known only by what a file says of them, since making one would need its code."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._file import dtypes, strides
from .blobs import Blob


class View(NamedTuple):
    """Where a dense tensor's values lie in a blob. Equal views are one dataset."""

    blob: Blob
    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # in bytes
    strides: tuple[int, ...] | None = None  # in elements; None for those of C order
    is_swapped: bool = False  # big-endian
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.item_size(self.dtype)

    @property
    def end(self) -> int:
        if self.strides is None:
            return self.start + self.nbytes
        return self.start + strides.span(self.shape, self.strides) * dtypes.item_size(self.dtype)

    @property
    def is_verbatim(self) -> bool:
        """Whether the bytes from `start` on are the dataset's."""
        if self.is_swapped or self.is_conjugated or self.is_negated:
            return False
        if self.strides is None:
            return True
        steps = zip(self.shape, self.strides, strides.c_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in steps)

    def in_blob_order(self) -> tuple[View, list[int]]:
        """With its axes from the longest stride to the shortest, and those axes."""
        steps = self.strides or strides.c_strides(self.shape)
        axes = sorted(range(len(steps)), key=steps.__getitem__, reverse=True)
        shape, steps = (tuple(each[axis] for axis in axes) for each in (self.shape, steps))
        return self._replace(shape=shape, strides=steps), axes

    def gather(self, whole: np.ndarray[Any, Any], start: int, size: int) -> np.ndarray[Any, Any]:
        """Some bytes of the dataset, given all those of the blob."""
        item = dtypes.item_size(self.dtype)
        first, last = start // item, -(-(start + size) // item)
        steps = zip(self.shape, self.strides or strides.c_strides(self.shape), strict=True)
        shape, in_bytes = zip(
            (1, 0), *((n, step * item) for n, step in steps if n > 1), strict=True
        )
        element = np.dtype(f"u{item}" if item <= 8 else f"V{item}")
        source: Any = np.ndarray(shape, element, whole.data, self.start, in_bytes)
        out, at = np.empty(last - first, element), 0
        for corner, box in _core.covering(shape, first, last):
            count = math.prod(box)
            taken = tuple(slice(a, a + n) for a, n in zip(corner, box, strict=True))
            out[at : at + count].reshape(box)[...] = source[taken]
            at += count
        self._resolve(out.view(f"u{item // 2 if 'complex' in self.dtype else item}"))
        return out.view(np.uint8)[start - first * item :][:size]

    def _resolve(self, numbers: np.ndarray[Any, Any]) -> None:
        """`numbers` are unsigned, with two for each complex element."""
        if self.is_swapped:
            numbers.byteswap(inplace=True)
        sign = numbers.dtype.type(1 << (8 * numbers.itemsize - 1))
        if self.is_conjugated and "complex" in self.dtype:
            numbers[1::2] ^= sign
        if self.is_negated and "int" in self.dtype:
            np.negative(numbers, out=numbers)
        elif self.is_negated:
            numbers ^= sign


@dataclasses.dataclass(frozen=True)
class Text:
    """A device, one of torch's constants, or the name of a function or a class."""

    type: str
    text: str


@dataclasses.dataclass(eq=False)
class Group:
    attrs: dict[str, Any]
    items: dict[Any, Any]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Composite:
    """The values of a sparse, quantized, uninitialised or meta tensor."""

    attrs: dict[str, Any]
    parts: dict[str, Tensor]


@dataclasses.dataclass(eq=False)
class Tensor:
    values: View | Composite
    device: str = "cpu"
    is_parameter: bool = False
    requires_grad: bool = False
    class_name: str | None = None
    attributes: dict[Any, Any] = dataclasses.field(default_factory=dict)
    has_own_strides: bool = True  # or else those of its view are only how the file has it
    family: dict[str, Any] = dataclasses.field(default_factory=dict)  # attributes, unless torch's
    # For its class's `__setstate__`. It has no bound yet, so the label of a key must leave it out.
    state: Any = dataclasses.field(default=None, compare=False)


class Contents(NamedTuple):
    """What a file holds. The tree may have described values, and a pickle's calls."""

    tree: Any
    metadata: Mapping[str, Any] = MappingProxyType({})
