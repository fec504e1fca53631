"""The argument `collective`: which ranks make a call together."""

from __future__ import annotations

import os
import sys
from typing import Any, TypeAlias

from .._backends.reseeding import current_rank
from .._engine.capabilities import HoldsData, MayBeSharded
from .._engine.registry import kind_of
from .._errors import UnsupportedError
from .._file import atoms
from .._storage import streams
from .._storage.ranks import ALONE, Ranks

Collective: TypeAlias = Any  # True, False, None or a process group

_BY_DEFAULT = Ranks()  # one of several ranks, whose tree holds nothing that is sharded
_HAS_FORKED: list[int | None] = []  # from a rank, whose number this process has inherited
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _HAS_FORKED.extend({current_rank()} - {None}))


def ranks_for(collective: Collective, tree: Any) -> Ranks:
    if isinstance(collective, Ranks):
        return collective
    is_flag = collective is None or isinstance(collective, bool)
    if collective is False or (is_flag and current_rank() is None):
        return ALONE
    if collective is None and not _is_sharded(tree):
        return _BY_DEFAULT
    from .._backends.torch.ranks import ranks_of

    return ranks_of(None if is_flag else collective)


def place_in(ranks: Ranks) -> tuple[int, int]:
    """This process's rank and the number of ranks, also where each makes its call alone."""
    if ranks not in (ALONE, _BY_DEFAULT) or (rank := current_rank()) is None:
        return ranks.rank, ranks.count
    return rank, sys.modules["torch.distributed"].get_world_size()


def check_may_follow_shards(ranks: Ranks) -> None:
    """Before a save takes the place of one by all ranks. A stage may hold only plain tensors."""
    if ranks is _BY_DEFAULT:
        raise UnsupportedError(
            "all ranks saved the checkpoint at this path together, and this rank would now "
            "replace it alone",
            "pass collective=True on every rank, or collective=False if this rank should save "
            "alone",
        )


def check_is_only_writer(ranks: Ranks, f: streams.FileLike) -> None:
    """Ranks that each save alone to one place, as a pipeline's stages might, erase each other."""
    if ranks is not _BY_DEFAULT or not isinstance(f, (str, bytes, os.PathLike)):
        return
    import multiprocessing
    import socket

    if _HAS_FORKED or multiprocessing.current_process().daemon:
        return  # a rank's worker shares its connection to the group's store, and would garble that

    from .._backends.torch.ranks import first_to_claim

    name = streams.name_of(f)
    if isinstance(path := streams.locate(f), bytes):  # each machine may have a disk of its own
        name = ascii((socket.gethostname(), os.path.realpath(path)))
    if (first := first_to_claim(name)) != current_rank():
        raise UnsupportedError(
            f"rank {first} saves to this path too, and each rank would replace what the other "
            "saved",
            "pass collective=True on every rank, or collective=False if this rank should save "
            "alone",
        )


def _is_sharded(tree: Any) -> bool:
    """`walk` would first make a path for each item of a container, which may have thousands."""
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
