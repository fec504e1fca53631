"""What the ranks of a collective restore agree on before any of them changes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from .._engine.ledger import Ledger, Stray
from .._errors import MismatchError
from .._file import paths
from .._file.file import File
from .._file.node import Node, nodes_under
from .._storage.ranks import Ranks, first_ranks

Sharded = Mapping[tuple[int, str], Node]  # what sharded arrays are read from, by team and path


class _Findings(NamedTuple):
    source: str  # what it reads, if all must read the same
    is_blank: bool
    strays: list[Stray]
    private: Mapping[tuple[int, str], object]  # nodes that it reads, and the united tree lacks


def agree(ranks: Ranks, file: File, ledger: Ledger, sharded: Sharded) -> bool:
    """What one rank has no place for is no mismatch if another restores it, as in a pipeline.

    Returns whether nothing matches on any rank.
    """
    united = set(nodes_under(file.united)) if file.ranks and sharded else None
    private = {k: file.origin(node) for k, node in sharded.items() if united and node not in united}
    # Each machine may have a copy of the checkpoint, and each rank a plain file of its own.
    source = file.facts.save_id or (os.path.basename(file.name) if sharded else "")
    joint = ranks.agree(_Findings(source, ledger.is_blank(), ledger.strays(), private), _joined)
    for key, node in joint.private.items():
        if key in sharded and file.origin(sharded[key]) != node:
            raise MismatchError(
                f"{paths.shown(key[1])} differed between the ranks that saved it, so its shards "
                "would be filled from different ranks' values",
                "restore it into plain tensors, or skip it with `exclude`",
            )
    if joint.strays:
        claimed = ranks.agree(
            ledger.claimed(joint.strays), lambda found: set[Stray]().union(*found)
        )
        ledger.drop_strays(claimed)
    return joint.is_blank


def _joined(found: list[_Findings]) -> _Findings:
    readers = [rank for source, rank in first_ranks(e.source for e in found).items() if source]
    if len(readers) > 1:
        one, other, *_ = readers
        raise MismatchError(
            f"rank {other} reads a different checkpoint from rank {one}",
            "pass the same checkpoint on every rank, and wait for any save to it to finish first",
        )
    strays = list({stray for each in found for stray in each.strays})
    private = {key: node for each in found for key, node in each.private.items()}
    return _Findings("", all(each.is_blank for each in found), strays, private)
