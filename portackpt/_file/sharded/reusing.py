"""An incremental save of shards: a rank's unchanged chunks stay in the shard that has them.

The new directory gets that shard as a hard link, or as a copy that an object store makes by itself.
So it needs no other directory, and deleting one never harms another.
"""

from __future__ import annotations

from ..._errors import Error, FormatError
from ..._storage import copies, streams
from ..._storage.folders import Folder, folder_at
from ..incremental.base import base_at
from ..incremental.referring import Earlier, unchanged_in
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
    if not (isinstance(location, str) and (reader := read_index(folder_at(location)))):
        raise FormatError(
            f"the base of a sharded checkpoint is one too, and {streams.name_of(location)} is not",
            "pass a directory that these ranks have saved, or save without `base`",
        )
    return reader.core.file_names()[1:]


def reuse(chunks: dict[str, Node], earlier: Earlier, shard: str, folder: Folder) -> set[str]:
    """The names of the chunks that `shard` has already. If there are any, it is now in `folder`."""
    location: str = earlier.location  # type: ignore[assignment]
    origin = folder_at(location).at(shard)
    try:
        base = base_at(origin)
        found = unchanged_in(base, Node({}, chunks), earlier)
        names = {name for name, node in chunks.items() if found.get(node) == name}
        if names and folder.name != folder_at(location).name:
            folder.remove(shard)  # a kill may have left a part of a copy
            copies.copy(origin, folder.at(shard))
    except (Error, OSError):
        if earlier.least_share is None:
            raise
        return set()
    return names
