from __future__ import annotations

from ..._file.collector import collector_paused
from ..._file.file import File
from ..._storage.progress import Progress, tracking
from . import data
from .trees import Change, TreeComparison


def compare(
    old: File, new: File, *, values_only: bool = False, progress: Progress = None
) -> list[Change]:
    """In the order of the old tree. Values are the same if their bits are."""
    with collector_paused():
        trees = TreeComparison(old, new, values_only=values_only)
    total = sum(first.nbytes for first, _ in trees.unread)
    with tracking(progress, "Comparing", total) as advance:
        tallies = data.compare(old, new, trees.unread, advance)
    changes: dict[Change, None] = {}  # a setting can be met both as state and as an attribute
    for path, found in trees.found:
        if isinstance(found, Change):
            changes[found] = None
        elif found in tallies:
            changes[Change("changed", path, str(tallies[found]))] = None
    return list(changes)
