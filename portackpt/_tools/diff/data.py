"""Compares datasets of one dtype and shape, whatever their size, and measures the change."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from ..._file import dtypes
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import Node
from ..._storage.progress import Advance
from ..stats.batches import Array, Datasets, decoder, stretches, widened
from ..stats.sums import Summary, root
from .parts import is_scalar, old_and_new, scalar_text

Pair = Datasets
# Sorts changes: 2 with a NaN, 1 with an infinity, else 0; and then the relative change.
Rank = tuple[int, float]
UNRANKED = (0, -1.0)


class Tally:
    """The size of the change to one dataset. Callers turn NumPy's warnings off."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._is_text = node.type in ("str", "bytes")
        self.decode = None if self._is_text or node.dtype == "bool" else decoder(node.dtype)
        self._differing = self._nans = self._infs = 0
        self._old, self._gaps = Summary(), Summary()
        self._scalars = ""

    def add(self, old: Array, new: Array) -> None:
        """Takes the bytes of whole elements."""
        if is_scalar(self._node):
            self._scalars = old_and_new(*(scalar_text(self._node, bytes(n)) for n in (old, new)))
        item = dtypes.item_size(self._node.dtype)
        bits = np.dtype(f"u{item}" if item <= 8 else f"V{item}")
        differs = old.view(bits) != new.view(bits)
        self._differing += (count := int(np.count_nonzero(differs)))
        if self.decode:
            self._old.add(self.decode(old))
            if count < len(differs):
                old, new = (each.view(bits)[differs].view(np.uint8) for each in (old, new))
            self._measure(self.decode(old), self.decode(new))

    def _measure(self, old: Array, new: Array) -> None:
        if old.dtype.kind in "iu":
            # Floats would lose small changes to large integers. What wraps here is right unsigned.
            self._gaps.add((np.maximum(old, new) - np.minimum(old, new)).view(f"u{old.itemsize}"))
            return
        if not (are_finite := np.isfinite(old) & np.isfinite(new)).all():
            nans = int(np.count_nonzero(np.isnan(old) | np.isnan(new)))
            self._nans += nans
            self._infs += len(old) - int(np.count_nonzero(are_finite)) - nans
            old, new = old[are_finite], new[are_finite]
        self._gaps.add_distances(widened(new), widened(old))

    @property
    def _relative(self) -> float | None:
        """The norm of the change over the old norm, both of finite elements."""
        if not self._gaps.squares:
            return None
        return root(self._gaps.squares / self._old.squares) if self._old.squares else math.inf

    @property
    def rank(self) -> Rank:
        if self.decode is None:
            return UNRANKED
        return 2 if self._nans else 1 if self._infs else 0, self._relative or 0.0

    def __str__(self) -> str:
        if self._scalars:
            return self._scalars
        unit = "bytes" if self._is_text else "elements"
        parts = [f"{self._differing:,} of {math.prod(self._node.shape):,} {unit} differ"]
        largest = math.inf if self._infs else self._gaps.max
        if largest:
            parts.append(f"by at most {largest:{',' if isinstance(largest, int) else '.3g'}}")
        elif isinstance(largest, float):
            parts.append("in the sign of zero")
        if self._nans:
            parts.append(f"{self._nans:,} with a NaN")
        if (relative := self._relative) is not None:
            parts.append(f"relative change {relative:.3g}")
        return ", ".join(parts)


@np.errstate(all="ignore")
def rank_of(old: Entry, new: Entry) -> Rank:
    """Of a change to a plain value."""
    first, second = old.stored, new.stored
    if first.shape or second.shape or first.dtype != second.dtype or first.dtype == "string":
        return UNRANKED
    tally = Tally(first)
    tally.add(*(np.frombuffer(each.file.raw(each.stored), np.uint8) for each in (old, new)))
    return tally.rank


@np.errstate(all="ignore")
def compare(old: File, new: File, pairs: Collection[Pair], advance: Advance) -> dict[Pair, Tally]:
    """A tally for each pair that differs."""
    tallies: dict[Pair, Tally] = {}
    # Most data is either equal throughout, and needs no norm, or differs from its start. So what
    # comes before a first difference is not measured on the way, but read again.
    passed: dict[Pair, int] = {}
    sizes = {pair: pair[0].nbytes for pair in pairs}
    for pair, start, (first, second) in stretches([old, new], sizes, advance):
        if pair not in tallies:
            if _are_equal(first, second):
                continue
            tallies[pair] = Tally(pair[0])
            passed[pair] = start if tallies[pair].decode else 0
        tallies[pair].add(first, second)
    for pair, _, rows in stretches([old], passed, None):
        tallies[pair].add(rows[0], rows[0])
    return tallies


def _are_equal(first: Array, second: Array) -> bool:
    word = np.uint8 if len(first) % 8 else np.uint64
    return not (first.view(word) != second.view(word)).any()
