"""What the ranks of a collective restore have to settle together before any of them changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._engine.findings import Refusal, globs
from .._engine.leaf import is_trained
from .._engine.ledger import Ledger, Stray
from .._engine.plan import Plan
from .._engine.planner import Request
from .._engine.registry import kind_of
from .._errors import CorruptError, warn
from .._file import paths
from .._file.file import File
from .._file.selection import Selection
from .._file.sharded.views import PerRank, differences
from .._printable import listed
from .._storage.ranks import Ranks


def settle(ranks: Ranks, file: File, ledger: Ledger) -> bool:
    """What one rank has no place for is no mismatch if another restores it, as in a pipeline.

    Returns whether nothing matches on any rank.
    """
    if ranks.count == 1:
        return ledger.is_blank()

    def gather(found: list[tuple[str, str, bool, list[Stray]]]) -> tuple[bool, list[Stray]]:
        seen: dict[str, str] = {}
        for rank, (name, save_id, *_) in enumerate(found):
            if seen.setdefault(name, save_id) != save_id:
                raise CorruptError(
                    f"rank {rank} sees another save here than the ranks before it",
                    "let a save end before restoring, and use a directory that all ranks share",
                )
        return all(each[2] for each in found), list({s for each in found for s in each[3]})

    own = file.name, file.facts.save_id, ledger.is_blank(), ledger.strays()
    is_blank, strays = ranks.agree(own, gather)
    if strays:
        ledger.excuse(ranks.agree(ledger.claimed(strays), lambda found: set[Stray]().union(*found)))
    return is_blank


def refuse_undecided(
    undecided: Sequence[PerRank], request: Request, plan: Plan, ledger: Ledger
) -> None:
    """A buffer takes rank 0's values. For other state that differed there is no right answer."""
    skipped, found = tuple(f"{path}/" for path in ledger.report.skipped), dict[str, None]()
    for each in undecided:
        array = plan.existing.keys.get(each.node)
        is_buffer = each.is_buffer and not is_trained(kind_of(array), array)
        is_wanted = request.selects(each.path) and not request.excludes(each.path)
        if not (is_buffer or f"{each.path}/".startswith(skipped)) and is_wanted:
            found[each.unit] = None
    if found:
        named = f"exclude={globs(list(found))!r}" if len(found) <= 12 else "`exclude`"
        problem = f"{_differed(found, request.file)}, so no value is right for this run"
        remedy = f"resume on as many ranks with the same layout, or leave it alone with {named}"
        ledger.add(Refusal(problem, remedy))


def warn_of_first_rank(file: File, selection: Selection | None) -> None:
    """`load` gives one tree. Buffers and random streams differ in most runs, and go unmentioned."""
    undecided = differences(file) if file.ranks else []
    taken = (each for each in undecided if selection is None or selection.selects(each.path))
    if found := dict.fromkeys(each.unit for each in taken if not each.is_buffer):
        warn(f"{file.name}: {_differed(found, file)}; this is rank 0's")


def _differed(found: Iterable[str], file: File) -> str:
    names = listed(list(map(paths.shown, found)), 5)
    return f"{names} differed between the {len(file.ranks)} ranks that saved it"
