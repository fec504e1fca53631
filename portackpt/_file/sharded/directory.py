"""The files of a sharded checkpoint, and the order in which they replace an earlier one."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from ... import _core
from ..._errors import CorruptError, Error, FormatError, warn
from ..._printable import listed
from ..._storage import copies, streams
from ..._storage.folders import Folder, LocalFolder
from ..native import read_index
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
            f"the {INDEX} in this directory is not an index of shards, and saving would replace "
            "that file",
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
            f"the rank that writes the index cannot see the shard{'s' if unseen[1:] else ''} "
            f"{listed(unseen, 8)}",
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


def is_leftover(name: str) -> bool:
    """Whether a save or a deletion that was cut short can leave such a file in a directory."""
    return _core.is_shard_name(name) or name.endswith(".tmp") or name.startswith(".nfs")


def remove_strays(folder: Folder, present: Iterable[str]) -> None:
    """Removes the leftovers among these files, which the index does not list."""
    if reader := read_index(folder):
        for name in filter(is_leftover, set(present).difference(reader.core.file_names())):
            folder.remove(name)


def remove(above: Folder, name: str) -> None:
    """The index goes first and the shards last, so a kill leaves what an unfinished save does."""
    folder = above.below(name)
    folder.remove(INDEX)
    for each in folder.files(with_folders=True):
        if not is_leftover(each):
            folder.remove_tree(each)
    above.remove_tree(name)


def move(above: Folder, name: str, free_name: str) -> None:
    """Where that takes a copy, a kill may leave both, or a part of either that has no index."""
    above.remove_tree(free_name)
    if not (isinstance(above, LocalFolder) and above.rename(name, free_name)):
        _copy(above.below(name), above.below(free_name))
        remove(above, name)


def _copy(old: Folder, new: Folder) -> None:
    new.create()
    present = old.files(with_folders=True)
    for name in sorted(present, key=lambda name: (name == INDEX, not is_leftover(name))):
        if present[name].is_directory:
            _copy(old.below(name), new.below(name))
        else:
            copies.copy(old.at(name), new.at(name))
