"""An incremental save of shards: a rank's unchanged chunks stay in the shard that has them.

The new directory gets that shard as a hard link, or as a copy that an object store makes by itself.
So it needs no other directory, and deleting one never harms another.
"""

from __future__ import annotations

import contextlib
import os

from ..._errors import Error, FormatError
from ..._storage import copies, streams
from ..._storage.folders import Folder, folder_at
from ..comparing import Digests
from ..incremental.base import OpenBase, base_at, refer
from ..incremental.referring import Earlier, references_to
from ..native import read_index
from ..node import Node


def bases_in(earlier: Earlier | None, count: int) -> list[str | None]:
    """For each rank, the first shard that it has in the earlier checkpoint. That one is whole."""
    names: dict[int, str] = {}
    try:
        for name in _shards_of(earlier.location) if earlier else ():
            names.setdefault(int(name.split("-")[1]), name)
    except (Error, OSError):
        if earlier and earlier.least_share is None:
            raise
    return [names.get(rank) for rank in range(count)]


def _shards_of(location: streams.FileLike) -> list[str]:
    with contextlib.suppress(NotADirectoryError):
        if reader := read_index(_folder_of(location)):
            return reader.core.file_names()[1:]
    raise _not_sharded(location)


def _folder_of(location: streams.FileLike) -> Folder:
    if not isinstance(location, (str, bytes, os.PathLike)):
        raise _not_sharded(location)
    return folder_at(location if isinstance(location, str) else os.fsdecode(location))


def _not_sharded(location: streams.FileLike) -> FormatError:
    return FormatError(
        "the base of a sharded checkpoint must be a sharded checkpoint too, and "
        f"{streams.name_of(location)} is not",
        "pass a directory that these ranks have saved, or save without `base`",
    )


def reuse(
    root: Node, earlier: Earlier, shard: str, folder: Folder, stack: contextlib.ExitStack
) -> OpenBase | None:
    """Takes the chunks that `shard` has out of a new shard's `root`, and makes deltas of others.

    If that needs `shard`, it is put in `folder` and returned.
    """
    chunks = root.children or {}
    # The checkpoint that is being replaced may need the copy in `folder`, so that one is used.
    home = folder if folder.has(shard) else _folder_of(earlier.location)
    try:
        known = _take_digests(earlier, home, shard)
        base = base_at(home.at(shard))
        digests = None if known is None else {base.digest: known}
        found = references_to(base, root, earlier._replace(digests=digests), stack)
        names = [name for name, n in chunks.items() if n in found and found[n].path == name]
        if names and home is not folder:
            copies.copy(home.at(shard), folder.at(shard))
        if names and known and earlier.digests is not None:
            earlier.digests[_version(folder, shard)] = known
    except (Error, OSError):
        if earlier.least_share is None and home is not folder:
            raise
        return None
    for name in names:
        if not found[chunks[name]].changes:
            del chunks[name]
    if deltas := {chunks[name]: found[chunks[name]] for name in names if name in chunks}:
        refer(root, shard, base.digest, deltas)
    return base if names else None


def _take_digests(earlier: Earlier, folder: Folder, shard: str) -> Digests | None:
    """They hold for the copy that the last save made, unless that has been changed since."""
    if earlier.digests is None:
        return None
    known = earlier.digests.get(_version(folder, shard), {})
    earlier.digests.clear()
    return known


def _version(folder: Folder, shard: str) -> str:
    listed = folder.look_at(shard)
    return f"{folder.name} {shard} {listed and listed.version}"
