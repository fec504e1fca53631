"""Where a collective save goes, which may be the name of a checkpoint in one file."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Collection

from ..._errors import UnsupportedError
from ..._storage import bases, copies, streams
from ..._storage.folders import Folder, LocalFolder, folder_at, places_of
from ..node import Node
from . import directory

_BESIDE = ".portackpt-new"  # after the name of a file that a directory is about to replace
_WORKING_DIRECTORY, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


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
            self._clear_beside()
        self._old_shards = directory.prepare(self.folder(self._ending))
        return self._ending

    def commit(self, index: Node, shards: Collection[str], fsync: bool) -> None:
        directory.commit(self.folder(self._ending), index, shards, self._old_shards, fsync)
        for above, name in self._file:
            with bases.replacement([(above, name)]) as spare_bases:
                spare_bases()
                if not (self._ending and _swap(above, name, name + _BESIDE)):
                    above.remove(name)
                    if self._ending:
                        directory.move(above, name + _BESIDE, name)
        with contextlib.suppress(OSError):  # the old file, or what a kill has left
            self._clear_beside()

    def _clear_beside(self) -> None:
        for above, name in places_of(self._location)[:1]:
            if isinstance(above, LocalFolder):
                above.remove_tree(name + _BESIDE)


def _swap(folder: Folder, name: str, other: str) -> bool:
    """A rename cannot put a directory in a file's place. False if the system cannot do this."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    first, second = (os.fsencode(folder.join(each)) for each in (name, other))
    if not rename or rename(_WORKING_DIRECTORY, first, _WORKING_DIRECTORY, second, _EXCHANGE):
        return False
    copies.sync_folder(folder.name)
    return True
