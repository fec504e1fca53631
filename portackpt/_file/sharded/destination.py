"""Where a collective save goes, which may be the name of a checkpoint in one file."""

from __future__ import annotations

import os
from collections.abc import Collection

from ..._errors import UnsupportedError
from ..._storage import bases, streams
from ..._storage.folders import Folder, LocalFolder, folder_at, places_of
from ..node import Node
from . import directory

_BESIDE = ".portackpt-new"  # after the name of a file that a directory is about to replace


def holds_shards(f: streams.FileLike) -> bool:
    """Whether a local path is a sharded checkpoint. One process replaces it with another."""
    return isinstance(f, (str, bytes, os.PathLike)) and os.path.isfile(
        os.path.join(os.path.expanduser(os.fsdecode(f)), directory.INDEX)
    )


class Destination:
    """Rank 0 calls `prepare`, each rank writes to `folder`, and rank 0 calls `commit`."""

    def __init__(self, f: streams.FileLike) -> None:
        if not isinstance(f, (str, bytes, os.PathLike)):
            raise UnsupportedError(
                "a collective save writes a directory, which a file object cannot hold",
                "pass a path or a URL that all ranks share",
            )
        self._location = f if isinstance(f, str) else os.fsdecode(f)
        self._file: list[tuple[Folder, str]] = []  # its place, if there is one of this name
        self._ending = ""
        self._old_shards: list[str] = []

    def folder(self, ending: str) -> Folder:
        folder = folder_at(self._location)
        return LocalFolder(folder.name + ending) if ending else folder

    def prepare(self) -> str:
        """Returns what `folder` takes. Only an object store has a file and a folder of one name."""
        self._file = [
            (above, name) for above, name in places_of(self._location)[:1] if above.has(name)
        ]
        if self._file and isinstance(self._file[0][0], LocalFolder):
            self._ending = _BESIDE
        self._old_shards = directory.prepare(self.folder(self._ending))
        return self._ending

    def commit(self, index: Node, shards: Collection[str], fsync: bool) -> None:
        directory.commit(self.folder(self._ending), index, shards, self._old_shards, fsync)
        for above, name in self._file:
            bases.remove(above, name)
            if self._ending:
                above.move(name + self._ending, name)
