"""Statistics as the command prints them."""

from __future__ import annotations

import math
from typing import Any

from ..._file import dtypes, paths
from ..._printable import printable
from ..listing.facts import counted
from ..listing.outline import column_width
from .api import Stats

_FIGURES = ("min", "max", "mean", "norm", "nans", "infs")


def lines(name: str, found: list[Stats]) -> list[str]:
    bad = sum(bool(each.nans or each.infs) for each in found)
    title = f"{name}: {counted(len(found), 'tensor')}, {bad or 'none'} with NaNs or infinities"
    if unread := sum(each.nans is None for each in found):
        title += f", {unread:,} without numbers"
    rows = [("path", "type", *_FIGURES), *map(_row, found)] if found else []
    widths = list(map(column_width, zip(*rows, strict=True)))
    layout = "  ".join(f"%{'-' * (at < 2)}{width}s" for at, width in enumerate(widths))
    return [title, *(layout % row for row in rows)]


def _row(stats: Stats) -> tuple[str, ...]:
    figures = (getattr(stats, name) for name in _FIGURES)
    return (
        printable(paths.shown(stats.path)),
        printable(dtypes.describe(stats.dtype, stats.shape)),
        *("-" if n is None else f"{n:,}" if isinstance(n, int) else f"{n:.4g}" for n in figures),
    )


def as_json(stats: Stats) -> dict[str, Any]:
    """JSON has no infinity, so that becomes text."""
    return {
        name: repr(value) if value in (math.inf, -math.inf) else value
        for name, value in vars(stats).items()
    }
