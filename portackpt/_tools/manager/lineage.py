"""Which of a folder's steps lead up to the state that is being saved, and which are abandoned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._storage.origins import Origin
from . import names
from .catalog import Catalog, Identity


class Descent(NamedTuple):
    first_abandoned: int | None  # the steps from this one on are set aside
    same: str | None = None  # the file whose very step is being saved again
    is_new_run: bool = False


def descent(
    catalog: Catalog, step: int, tree: Any, current: Identity | None, seen: Sequence[Origin]
) -> Descent:
    """`current` is the manager's last file, and `seen` is what the process has read since."""
    later = [each for each in catalog.steps if each >= step]
    read = [each for each in seen if each.how != "saved"]
    is_alone = all(each.name == names.of_step(step) for each in read)
    is_again = later == [step] and catalog.files[step] == current and is_alone
    if is_again and catalog.info(step).is_own:
        return Descent(None, catalog.files[step].name)
    goes_on = current or read or any(each.shares_objects_with(tree) for each in seen)
    if not goes_on and any(catalog.info(each).is_own for each in catalog.steps):
        return Descent(0, is_new_run=True)
    same, abandoned = None, later
    if source := _source(seen, step, tree, current is None):
        name, number, origin = source
        if origin == step and name in catalog.listing and catalog.read(name, step).is_own:
            same = name
        for each in (each for each in catalog.steps if each < step):
            is_past = each > origin and catalog.is_sound(each)
            if is_past or (number and catalog.info(each).attempt >= number):
                abandoned.append(each)
    return Descent(min(step, *abandoned) if abandoned else None, same)


def _source(
    seen: Sequence[Origin], step: int, tree: Any, is_first: bool
) -> tuple[str, int, int] | None:
    """The step that `tree` was restored from: its name, its number if set aside, and the step.

    In the middle of a run, a restore into other objects is taken for an evaluation.
    """
    ours, likely = [], []
    for each in (each for each in seen if each.how == "restored"):
        plain = names.step_of(each.name)
        if found := names.of_aside(each.name) if plain is None else (0, plain):
            if not each.members or each.shares_objects_with(tree):
                ours.append((each.name, *found))
            elif is_first or found[1] == step:
                likely.append((each.name, *found))
    return next(reversed(ours or likely), None)
