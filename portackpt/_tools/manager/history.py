"""A folder holds one line of history, also after a run has gone back to an earlier step.

Such a save writes its file under an *incoming* name. From the moment that this file is whole, it is
its step and no abandoned one counts. The renaming that follows changes nothing that a reader sees,
so a kill may stop it anywhere, and the next save finishes it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping

from ..._file.sharded import directory
from ..._storage.bases import Survey
from ..._storage.folders import Folder, Listed
from . import names


def steps_in(folder: Folder, listing: Mapping[str, Listed]) -> dict[int, str]:
    """The name of each step that counts."""
    steps = dict(_plainly_named(listing))
    for new in incoming_in(folder, listing):
        steps = {each: name for each, name in steps.items() if each < new.first}
        steps[new.step] = new.name
    return steps


def _plainly_named(listing: Mapping[str, Listed]) -> list[tuple[int, str]]:
    """In order. Only a directory may lack the ending, and comes before the one that has it."""
    named = (name for name, each in listing.items() if each.is_directory or name.endswith(".h5"))
    return sorted((step, name) for name in named if (step := names.step_of(name)) is not None)


def incoming_in(folder: Folder, listing: Mapping[str, Listed]) -> list[names.Incoming]:
    """Only sealed ones: where files are written in place, a kill leaves a part of one."""
    found = sorted(filter(None, map(names.of_incoming, listing)))
    for new in list(found):
        with contextlib.suppress(FileNotFoundError):  # it has just got its step's name
            if not _is_sealed(folder, listing, new.name):
                found.remove(new)
    return found


def _is_sealed(folder: Folder, listing: Mapping[str, Listed], name: str) -> bool:
    if listing[name].is_directory:
        below = folder.below(name)
        if not (index := below.look_at(directory.INDEX)):
            return listing[name].version is not None  # it has just got its step's name
        folder, listing, name = below, {directory.INDEX: index}, directory.INDEX
    return bool(Survey(folder, listing).digest_of(name))


def last_number(listing: Iterable[str]) -> int:
    found = (names.of_aside(name) or names.of_incoming(name) for name in listing)
    return max((each[0] for each in found if each), default=0)


def make_way(folder: Folder, listing: Mapping[str, Listed]) -> None:
    """Sets aside the steps that an incoming file has superseded, and gives it its step's name."""
    present = dict(listing)

    def move(name: str, free_name: str) -> None:
        if (listed := present.pop(name)).is_directory:
            directory.move(folder, name, free_name)
        else:
            folder.move(name, free_name)
        present[free_name] = listed

    for new in incoming_in(folder, listing):
        number, step, first = new
        for each, name in _plainly_named(present):
            if each >= first:
                # The first is taken only if a kill on a URL fell between a copy and its deletion.
                asides = (names.aside(n, each) for n in itertools.count(number))
                move(name, next(aside for aside in asides if aside not in present))
        if (note := names.of_step(step) + names.NOTE) in present:
            folder.remove(note)
        move(new.name, names.of_step(step))
