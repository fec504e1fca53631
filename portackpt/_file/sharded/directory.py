"""The names that the writer of a sharded checkpoint gives to its files and to what is in them."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..._storage.folders import Folder, LocalFolder, folder_at

FEATURE = "shards"
INDEX = "index.h5"
TABLE = ".shards"
PLANNER_DATA = "planner_data"

Point = tuple[int, ...]  # the start or the size of a box


def new_shard_name(rank: int) -> str:
    """No other shard has had it, so writing it harms no checkpoint."""
    return f"shard-{rank:05}-{os.urandom(16).hex()}.h5"


def is_location(location: str | os.PathLike[str]) -> bool:
    try:
        folder_at(location)
    except (ImportError, TypeError, ValueError):  # such as for an unknown protocol
        return False
    return True


def absent(folder: Folder, names: Iterable[str]) -> list[str]:
    if isinstance(folder, LocalFolder):  # a network disk's listing may be out of date
        return [name for name in names if not os.path.isfile(folder.join(name))]
    present = folder.files()
    return [name for name in names if name not in present]
