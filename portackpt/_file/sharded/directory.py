"""The files of a sharded checkpoint, and the order in which they replace an earlier one."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from ... import _core
from ..._errors import CorruptError, Error, FormatError, warn
from ..._printable import listed
from ..._storage import streams
from ..._storage.folders import Folder, LocalFolder
from ..node import Node
from ..writer import write_tree

FEATURE = "shards"
INDEX = "index.h5"
TABLE = ".shards"


def new_shard_name(rank: int) -> str:
    """No other shard has had it, so writing it harms no checkpoint."""
    return f"shard-{rank:05}-{os.urandom(16).hex()}.h5"


def prepare(folder: Folder) -> list[str]:
    """Called on one rank before any writes. Returns the shards that are there already."""
    folder.create()
    present = folder.files()
    old_shards = list(filter(_core.is_shard_name, present))
    if INDEX in present and _is_something_else(folder.join(INDEX), bool(old_shards)):
        raise FormatError(
            f"its {INDEX} is not an index of shards, and saving would replace it",
            "move it away, or save to another directory",
        )
    return old_shards


def _is_something_else(path: str, has_shards: bool) -> bool:
    """A file that does not open is taken for a damaged index if there are shards beside it."""
    try:
        return FEATURE not in _core.SealedFile(streams.open_source(path)).features
    except (CorruptError, FormatError):
        return not has_shards


def commit(
    folder: Folder, index: Node, shards: Collection[str], old_shards: Iterable[str], fsync: bool
) -> None:
    """Called on one rank, once all the `shards` are written."""
    if unseen := sorted(_absent(folder, shards)):
        raise Error(
            f"the coordinator cannot see the shard{'s' if unseen[1:] else ''} {listed(unseen, 8)}",
            "save to a directory that all ranks share, and one checkpoint at a time",
        )
    write_tree(index, folder.join(INDEX), fsync, None)
    try:
        for name in set(old_shards).difference(shards):
            folder.remove(name)
    except OSError as error:
        warn(f"{folder.name} is saved, but older shards remain until the next save: {error}")


def _absent(folder: Folder, names: Iterable[str]) -> list[str]:
    if isinstance(folder, LocalFolder):  # a network disk's listing may be out of date
        return [name for name in names if not folder.has(name)]
    present = folder.files()
    return [name for name in names if name not in present]
