"""The `progress` argument: True for a bar on stderr, or a callable that takes (done, total)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], object] | None
Advance: TypeAlias = Callable[[int], object] | None


@contextlib.contextmanager
def tracking(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    """Yields what the core calls with each further number of bytes."""
    if not progress:
        yield None
    elif callable(progress):
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done = min(done + count, total)
            progress(done, total)

        yield advance
        advance(total)
    else:
        from rich import console, markup
        from rich import progress as bars

        columns = (*bars.Progress.get_default_columns(), bars.TransferSpeedColumn())
        with bars.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(markup.escape(label), total=total)
            yield lambda count: bar.advance(task, count)
            bar.update(task, completed=total)
