"""The names in the directory of a sharded checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..._errors import CorruptError, FormatError
from ..._storage.folders import Folder, LocalFolder, folder_at

INDEX = "index.h5"
SHARD_NAME = re.compile(r"shard-[0-9]{1,10}-[0-9a-f]{32}\.h5")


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


def has_index(folder: Folder) -> bool:
    """Raises for a directory that looks like a checkpoint but has none."""
    if not absent(folder, [INDEX]):
        return True
    names = folder.files()
    if any(map(SHARD_NAME.fullmatch, names)):
        raise CorruptError(
            f"there are shards but no {INDEX}, so the save did not finish; use another checkpoint"
        )
    if ".metadata" in names:
        raise FormatError(
            "expected a portackpt checkpoint but found one from torch's FileSystemWriter; load it "
            "with FileSystemReader, and save it with portackpt.distributed.StorageWriter"
        )
    return False
