"""The argument `collective`: which ranks make a call together."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

from .._backends.reseeding import current_rank
from .._engine.capabilities import HoldsData, MayBeSharded
from .._engine.registry import kind_of
from .._file import atoms
from .._storage.ranks import ALONE, Ranks

Collective: TypeAlias = Any  # True, False, None or a process group


def ranks_for(collective: Collective, tree: Any) -> Ranks:
    if isinstance(collective, Ranks):
        return collective
    is_flag = collective is None or isinstance(collective, bool)
    if collective is False or (is_flag and current_rank() is None):
        return ALONE
    if collective is None and not _is_sharded(tree):
        return ALONE
    from .._backends.torch.ranks import ranks_of

    return ranks_of(None if is_flag else collective)


def place_in(ranks: Ranks) -> tuple[int, int]:
    """This process's rank and the number of ranks, also where each makes its call alone."""
    if ranks is not ALONE or (rank := current_rank()) is None:
        return ranks.rank, ranks.count
    return rank, sys.modules["torch.distributed"].get_world_size()


def _is_sharded(tree: Any) -> bool:
    """Unlike `walk` it makes no paths, and stops at once, which shows with many small tensors."""
    seen, pending = {}, [iter([(None, tree)])]
    while pending:
        for _, obj in pending[-1]:
            if type(obj) in atoms.ENCODERS or id(obj) in seen:
                continue
            kind, seen[id(obj)] = kind_of(obj), obj
            if isinstance(kind, MayBeSharded) and kind.is_sharded(obj):
                return True
            if not (kind.opaque or isinstance(kind, HoldsData)):
                pending.append(iter(kind.children(obj)))
                break
        else:
            pending.pop()
    return False
