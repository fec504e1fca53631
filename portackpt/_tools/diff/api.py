from __future__ import annotations

from ..._file import paths
from ..._file.collector import collector_paused
from ..._file.file import File
from ..._storage.progress import Progress, tracking
from . import data
from .trees import Change, TreeComparison


def compare(
    old: File,
    new: File,
    patterns: paths.Patterns | None = None,
    *,
    values_only: bool = False,
    progress: Progress = None,
) -> list[Change]:
    """In the order of the old tree. Values are the same if their bits are."""
    with collector_paused():
        trees = TreeComparison(old, new, patterns, values_only=values_only)
    if patterns:
        patterns.check_all_matched(path for f in (old, new) for path, _ in paths.walk(f.root))
    total = sum(first.nbytes for first, _ in trees.unread)
    with tracking(progress, "Comparing", total) as advance:
        tallies = data.compare(old, new, trees.unread, advance)
    changes: dict[Change, None] = {}  # a setting can be met both as state and as an attribute
    for path, found in trees.found:
        if isinstance(found, Change):
            changes[found] = None
        elif tally := tallies.get(found):
            changes[Change("changed", path, str(tally), tally.rank)] = None
    return list(changes)
