"""What becomes of state that the ranks saved differently, where a rank cannot have its own."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from .._engine.findings import Refusal, globs
from .._engine.leaf import is_trained
from .._engine.ledger import Ledger
from .._engine.plan import Plan
from .._engine.planner import Request
from .._engine.registry import kind_of
from .._engine.walk import arrays_in, walk
from .._errors import warn
from .._file import paths
from .._file.file import File
from .._file.selection import Selection
from .._file.sharded.views import PerRank, Use, differences
from .._printable import listed


def refuse_undecided(
    undecided: Sequence[PerRank], target: Any, request: Request, plan: Plan, ledger: Ledger
) -> None:
    """A buffer takes rank 0's values. For other state that differed there is no right answer."""

    @functools.cache
    def buffers() -> set[int]:
        models = (v.obj for v in walk(target, enters=_is_no_module) if v.kind.name == "module")
        arrays = (array for model in models for _, array in arrays_in(model))
        return {id(array) for array in arrays if not is_trained(kind_of(array), array)}

    skipped, found = tuple(f"{path}/" for path in ledger.report.skipped), dict[str, None]()
    taken = {n for step in plan.replacements if undecided for _, n in paths.walk(step.entry.stored)}
    for each in undecided:
        array = plan.existing.keys.get(each.node)
        is_harmless = (
            (each.use is Use.BUFFER and not is_trained(kind_of(array), array))
            or (each.use is Use.WEIGHT_OR_BUFFER and id(array) in buffers())
            or (each.use is Use.ATTRIBUTE and each.node not in taken)
        )
        is_wanted = request.selects(each.path) and not request.excludes(each.path)
        if is_wanted and not (is_harmless or f"{each.path}/".startswith(skipped)):
            found[each.unit] = None
    if found:
        named = f"exclude={globs(list(found))!r}" if len(found) <= 12 else "`exclude`"
        problem = (
            f"{_differed(found, request.file)}, and this run's ranks do not correspond to those"
        )
        remedy = f"resume on the same number of ranks with the same layout, or skip it with {named}"
        ledger.add(Refusal(problem, remedy))


def _is_no_module(obj: Any) -> bool:
    return kind_of(obj).name != "module"


def warn_of_first_rank(file: File, selection: Selection | None) -> None:
    """`load` gives one tree. Buffers and random streams differ in most runs, and go unmentioned."""
    undecided = differences(file) if file.ranks else []
    taken = (each for each in undecided if selection is None or selection.selects(each.path))
    if found := dict.fromkeys(each.unit for each in taken if each.use is not Use.BUFFER):
        warn(f"{file.name}: {_differed(found, file)}, so rank 0's value is used")


def _differed(found: Iterable[str], file: File) -> str:
    names = listed(list(map(paths.shown, found)), 5)
    return f"{names} differed between the {len(file.ranks)} ranks that saved it"
