"""Running figures of finite numbers. Sums are fractions, which neither overflow nor vanish."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from .batches import Array, widened

# A sum of squares in this range has lost nothing that matters at either end of float64.
_SAFE = 1e-200, 1e200


class Summary:
    """A complex number counts by its magnitude. Callers turn NumPy's warnings off."""

    def __init__(self) -> None:
        self.finite = self.nans = self.infs = 0
        self.min: float | None = None
        self.max: float | None = None
        self.total = self.squares = Fraction()

    def add(self, numbers: Array) -> None:
        if not len(numbers):
            return
        if numbers.dtype.kind in "biu":
            self._include(int(numbers.min()), int(numbers.max()), len(numbers))
            self._sum(widened(numbers))
            return
        numbers = widened(numbers)
        if not (is_finite := np.isfinite(numbers)).all():
            nans, finite = int(np.count_nonzero(np.isnan(numbers))), numbers[is_finite]
            self.nans += nans
            self.infs += len(numbers) - len(finite) - nans
            self.add(finite)
        elif numbers.dtype.kind == "c":
            self.add_distances(numbers)
        else:
            self._add_reals(numbers)

    def add_distances(self, ends: Array, starts: Any = 0) -> None:
        """Both are finite and wide, but what lies between them may still pass float64."""
        distances = np.abs(ends - starts)
        if np.isinf(distances).any():
            self._add_reals(np.abs(ends / 4 - starts / 4), 2)
        elif len(distances):
            self._add_reals(distances)

    def repeat_zero(self, times: int) -> None:
        """As if a zero that was added had come this many more times."""
        self.finite += times

    def _add_reals(self, numbers: Array, exponent: int = 0) -> None:
        """Each stands for itself times 2 ** `exponent`."""
        unit = 1 << exponent
        self._include(float(numbers.min()) * unit, float(numbers.max()) * unit, len(numbers))
        self._sum(numbers, exponent)

    def _include(self, low: float, high: float, count: int) -> None:
        self.finite += count
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)

    def _sum(self, numbers: Array, exponent: int = 0) -> None:
        squares = np.einsum("i,i", numbers, numbers)  # `dot` would wake BLAS's threads each time
        if not _SAFE[0] < squares < _SAFE[1]:
            shift = int(np.frexp(np.abs(numbers).max())[1])
            numbers, exponent = np.ldexp(numbers, -shift), exponent + shift
            squares = np.einsum("i,i", numbers, numbers)
        self.total += _times_power(float(numbers.sum()), exponent)
        self.squares += _times_power(float(squares), 2 * exponent)

    @property
    def mean(self) -> float | None:
        return _rounded(self.total / self.finite) if self.finite else None

    @property
    def norm(self) -> float | None:
        return root(self.squares) if self.finite else None


def _times_power(number: float, exponent: int) -> Fraction:
    return Fraction(number) * Fraction(2) ** exponent if exponent else Fraction(number)


def _rounded(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def root(square: Fraction) -> float:
    """Infinite only if the root itself is beyond float64."""
    half = (square.numerator.bit_length() - square.denominator.bit_length()) // 2
    return _rounded(_times_power(math.sqrt(square / Fraction(4) ** half), half))
