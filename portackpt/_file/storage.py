"""The storages that the core is handed, so that a base or shards may lie wherever a file may."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from .._printable import printable
from .._storage import bases, streams
from .._storage.folders import Folder, LocalFolder, places_of
from . import places

_NO_SUCH_NAME = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


class ShardStorage:
    """A directory of shards, in which a file's location is its name."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.is_local = folder, isinstance(folder, LocalFolder)

    def locate(self, name: str) -> list[str]:
        return [name]

    def open(self, location: str) -> bytes | streams.Source | None:
        return _regular_file(self._folder.join(location))

    def sizes(self) -> dict[str, int]:
        return {name: listed.size for name, listed in self._folder.files().items()}


class BaseStorage:
    """The folder of the file `neighbour`, in which the base of `f` is looked for."""

    is_local = False  # a base is never opened anew, since a manager may have deleted it
    last_opened: tuple[streams.FileLike, bytes | streams.Source]

    def __init__(self, f: streams.FileLike, neighbour: streams.FileLike) -> None:
        self._f, self._neighbour = f, neighbour
        self._offered: dict[str, streams.FileLike] = {}

    def locate(self, name: str) -> list[str]:
        found = places.beside(self._neighbour, name)[::-1]
        return [self._offer(each) for each in found if not places.is_same(each, self._f)]

    def search(self, digest: str) -> list[str]:
        for folder, _ in places_of(self._neighbour):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if name := bases.Survey(folder, folder.files()).find(digest):
                    return [self._offer(folder.at(name))]
        return []

    def open(self, location: str) -> bytes | streams.Source | None:
        if (source := _regular_file(f := self._offered[location])) is not None:
            self.last_opened = f, source
        return source

    def _offer(self, f: streams.FileLike) -> str:
        self._offered[location := printable(streams.name_of(f))] = f
        return location


class _GivenBase:
    """The one file that the caller has named as the base, whatever its name."""

    is_local = False

    def __init__(self, f: streams.FileLike) -> None:
        self._location = printable(streams.name_of(f))
        self._source: bytes | streams.Source | None = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            source = streams.open_source(f)
            if isinstance(source, bytes) and stat.S_ISDIR(os.stat(source).st_mode):
                raise IsADirectoryError(source)
            self._source = source

    def locate(self, name: str) -> list[str]:
        return [self._location]

    def search(self, digest: str) -> list[str]:
        return []

    def open(self, location: str) -> bytes | streams.Source | None:
        return self._source


def storage_of_base(
    f: streams.FileLike, given: streams.FileLike | None
) -> BaseStorage | _GivenBase:
    """The base of `f` lies beside it, unless the caller has `given` that file or its folder."""
    if given is None:
        return BaseStorage(f, f)
    try:
        return _GivenBase(given)
    except IsADirectoryError:
        return BaseStorage(f, places.inside(given, "any name"))


def _regular_file(f: streams.FileLike) -> bytes | streams.Source | None:
    """None for anything else, such as a named pipe, which would keep us waiting for ever."""
    try:
        source = streams.open_source(f)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, UnicodeError):
        return None
    try:
        if not isinstance(source, bytes) or stat.S_ISREG(os.stat(os.fsdecode(source)).st_mode):
            return source
    except OSError as error:
        if error.errno not in _NO_SUCH_NAME:  # a disk that does not answer has lost no file
            raise
    return None
