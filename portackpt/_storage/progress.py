"""The `progress` argument: True for a bar on stderr, or a callable that takes (done, total)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from .._printable import printable

if TYPE_CHECKING:
    import rich.progress

Progress: TypeAlias = bool | Callable[[int, int], object] | None
Advance: TypeAlias = Callable[[int], object] | None

_LONGEST_LABEL = 40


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
        with _bar() as bar:
            task = bar.add_task(_shortened(printable(label)), total=total)
            yield lambda count: bar.advance(task, count)
            bar.update(task, completed=total)


def _shortened(label: str) -> str:
    """A long path would leave no room for the bar. Its end says the most."""
    if len(label) <= _LONGEST_LABEL:
        return label
    return f"{label[:10]}...{label[13 - _LONGEST_LABEL :]}"


def _bar() -> rich.progress.Progress:
    from importlib.util import find_spec

    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_jupyter and find_spec("ipywidgets") is None:
        # Rich would only warn. A notebook redraws a line of text as a terminal does.
        console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TransferSpeedColumn(),
        console=console,
        # Or what the caller's other threads print would go to stderr.
        redirect_stdout=False,
    )
