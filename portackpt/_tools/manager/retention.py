"""Which checkpoints are worth keeping, and deleting those that no rule keeps and no file needs."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from .catalog import Catalog, Identity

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


def tidy(
    catalog: Catalog, step: int, retention: Retention, complain: Callable[[str], None]
) -> Identity | None:
    """Returns the file of `step`. That is durable by now, so no failure here stops the run."""

    @contextlib.contextmanager
    def tolerating() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            complain(f"step {step} is saved, but older files may be left: {error}")

    saved = None
    with tolerating(), catalog.folder.changing():
        catalog.refresh()
        if saved := catalog.files.get(step):
            catalog.found(saved, None)
        with tolerating():
            catalog.write_notes()
        metrics: dict[int, float | None] = {}
        unread = 0
        for each in [] if retention.keeps_all else sorted(s for s in catalog.steps if s <= step):
            last, unread = unread, each
            with tolerating():
                metrics |= catalog.metrics([each])
                unread = last
        surplus = retention.surplus(metrics)
        whole = [each for each in surplus if catalog.info(each).base is None]
        for each in (each for each in surplus if each not in whole):  # first, to free their bases
            with tolerating():
                catalog.remove(each)
        survey = catalog.survey()
        # A step that could not be read may need any step before its own.
        for each in (each for each in whole if each >= unread):
            with tolerating():
                digest = survey.digest_of(catalog.files[each].name)
                if not (digest and survey.needs(digest)):
                    catalog.remove(each)
                elif survey.failure:
                    raise survey.failure
        survey.sweep()
        for each in sorted(each for each in catalog.steps if each < step)[-1:]:
            catalog.remove_strays(each)  # only the latest step is ever replaced
    return saved
