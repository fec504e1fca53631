"""Which checkpoints are worth keeping."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

Metrics = Mapping[int, float | None]  # by step


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_every: int | None
    keep_best: int | None
    mode: str

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            count = getattr(self, name)
            is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
            if count is not None and not (is_whole and count > 0):
                raise ValueError(f"`{name}` takes a positive integer or None, not {count!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"`mode` takes 'min' or 'max', not {self.mode!r}")

    @property
    def keeps_all(self) -> bool:
        return not (self.keep_last or self.keep_every or self.keep_best)

    def ranked(self, metrics: Metrics) -> list[int]:
        """The steps that have a metric, best first. Of equals, the earlier is better."""
        sign = 1 if self.mode == "min" else -1
        scored = [(sign * m, s) for s, m in metrics.items() if m is not None and not math.isnan(m)]
        return [step for _, step in sorted(scored)]

    def surplus(self, metrics: Metrics) -> list[int]:
        """The steps that no rule keeps, oldest first. The last one is always kept."""
        steps = sorted(metrics)
        kept = {*steps[-(self.keep_last or 1) :], *self.ranked(metrics)[: self.keep_best or 0]}
        if self.keep_every:
            kept.update(step for step in steps if step % self.keep_every == 0)
        return [step for step in steps if step not in kept]
