"""The files of the folder. There may be more of them than a process can have open."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable

from ... import _core
from ..._errors import CorruptError, FormatError
from ..._storage import streams
from ..._storage.folders import Folder, Listed, LocalFolder
from ..blobs import Blob, Part

METADATA = ".metadata"
_MOST_OPEN = 64
_COPY_AGAIN = "finish the copy or download, or use another checkpoint"


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class DataFile(Part):
    """It is opened when it is read, and `members` has those of the archives parsed so far."""

    def __init__(
        self, folder: Folder, name: str, listed: Listed, open_: Callable[[str], _core.Ranges]
    ) -> None:
        self.name, self.location, self.size = name, folder.join(name), listed.size
        self._version = _version_of(self.location) if isinstance(folder, LocalFolder) else None
        self._open = open_
        self.members, self.is_sequential = {}, False
        self.claimed = 0  # the bytes of the items that are said to be in it

    @property
    def ranges(self) -> _core.Ranges:  # type: ignore[override]
        """torch saves over a folder in place. A remote source watches for that by itself."""
        is_same = self._version is None or self._version == _version_of(self.location)
        if is_same and (ranges := self._open(self.name)).size == self.size:
            return ranges
        raise CorruptError(
            f"{self.name} changed while the folder was being read",
            "wait for the save or the copy to finish, and read the folder again",
        )


class DataFiles:
    """Only a name in the folder's listing is ever opened. Links are followed."""

    def __init__(self, folder: Folder, listing: dict[str, Listed]) -> None:
        self._folder, self._listing = folder, listing
        self.used: dict[str, DataFile] = {}
        self._is_sequential = streams.is_sequential(streams.open_source(folder.at(METADATA)))
        self._is_remote = not (isinstance(folder, LocalFolder) or self._is_sequential)
        # An object store keeps no handle, and would be asked again for each file that is reopened.
        most = None if self._is_remote else _MOST_OPEN
        self._open = functools.lru_cache(most)(
            lambda name: _core.Ranges(streams.open_source(folder.at(name)))
        )
        self.metadata = self.item("the list of entries", METADATA, 0, listing[METADATA].size)

    def item(self, key: str, name: str, offset: int, length: int) -> Blob:
        file = self.used.get(name) or self._add(key, name)
        file.claimed += length
        if not length or offset + length > file.size:
            raise CorruptError(
                f"{name} has {file.size:,} bytes, but {key} should be at {offset:,} to "
                f"{offset + length:,}",
                _COPY_AGAIN,
            )
        if file.claimed > file.size:
            raise CorruptError(f"{key} overlaps other entries in {name}", "use another checkpoint")
        return Blob(file, offset, length)

    def _add(self, key: str, name: str) -> DataFile:
        if not _core.is_bare_name(name):
            raise FormatError(
                f"{key} should be in {name[:200]}, which is not a plain file name",
                "use another checkpoint",
            )
        if name not in self._listing:
            reason = f"{METADATA} puts {key} in a file that is not there; copy it too"
            raise FileNotFoundError(errno.ENOENT, reason, streams.name_of(self._folder.join(name)))
        file = self.used[name] = DataFile(self._folder, name, self._listing[name], self._open)
        file.is_sequential, file.is_remote = self._is_sequential, self._is_remote
        return file
