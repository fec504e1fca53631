"""A folder holds one line of history, also after a run has gone back to an earlier step.

Such a save writes its file under an *incoming* name. From the moment that this file exists, it is
its step and no later step counts. The renaming that follows changes nothing that a reader sees, so
a kill may stop it anywhere, and the next save finishes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from ..._storage.folders import Folder
from . import names


def steps_in(listing: Collection[str]) -> dict[int, str]:
    """The name of each step that counts."""
    steps = _plainly_named(listing)
    for number, step in incoming_in(listing):
        steps = {each: name for each, name in steps.items() if each < step}
        steps[step] = names.incoming(number, step)
    return steps


def _plainly_named(listing: Iterable[str]) -> dict[int, str]:
    return {step: name for name in listing if (step := names.step_of(name)) is not None}


def incoming_in(listing: Collection[str]) -> list[tuple[int, int]]:
    found = filter(None, map(names.numbered, listing))
    return sorted({pair for pair in found if names.incoming(*pair) in listing})


def next_number(listing: Iterable[str]) -> int:
    return 1 + max((number for number, _ in filter(None, map(names.numbered, listing))), default=0)


def make_way(folder: Folder, listing: Collection[str]) -> None:
    """Sets aside the steps that an incoming file has superseded, and gives it its step's name."""
    present = set(listing)

    def move(name: str, free_name: str) -> None:
        folder.move(name, free_name)
        present.remove(name)
        present.add(free_name)

    for number, step in incoming_in(listing):
        for each, name in sorted(_plainly_named(present).items()):
            if each >= step:
                # The first is taken only if a kill on a URL fell between a copy and its deletion.
                asides = (names.aside(n, each) for n in itertools.count(number))
                move(name, next(aside for aside in asides if aside not in present))
        if (note := names.of_step(step) + names.NOTE) in present:
            folder.remove(note)
        move(names.incoming(number, step), names.of_step(step))
