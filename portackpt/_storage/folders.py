"""A folder of files, on a disk or behind a URL."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import posixpath
import re
import shutil
import stat
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from . import copies, locks, streams
from .remote import Remote, has_tag, is_a, version_of

# The most files that a save reads, unasked, to learn whether they need the one that it replaces.
FEW_ON_A_DISK, FEW_ON_A_URL = 256, 32
_CLOCK_TICK = 2 * 10**9  # in nanoseconds, of the coarsest disks
# Mounted buckets give these for a folder, and an overlay gives the second for one in a lower layer.
_CANNOT_RENAME = (errno.ENOSYS, errno.EXDEV, errno.ENOTSUP, errno.EMFILE)
_large: set[str] = set()  # the folders that have been seen with more


class Listed(NamedTuple):
    version: object  # changes when the file does
    is_link: bool
    size: int  # of what a link leads to
    is_settled: bool  # or else one more change might leave the version as it is
    is_directory: bool = False


_FOLDER = Listed(None, False, 0, False, True)


class LocalFolder:
    def __init__(self, path: str) -> None:
        # The working directory may change while the run goes on.
        is_plain = os.path.isabs(path) and not path.endswith(os.sep)  # a Path is slow to make
        self.name = path if is_plain else str(Path(path).absolute())

    def create(self) -> None:
        if os.path.isdir(self.name):
            return
        path = Path(self.name)
        missing = [each for each in (path, *path.parents) if not each.exists()]
        try:
            path.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:
            reason = "expected a folder for checkpoints, but this is not a folder; pass a folder"
            raise FileExistsError(errno.EEXIST, reason, error.filename) from None
        for each in missing:
            copies.sync_folder(each.parent)  # a file is only as durable as the folders above it

    def join(self, name: str) -> str:
        return os.path.join(self.name, name)

    at = join

    def below(self, name: str) -> LocalFolder:
        return LocalFolder(self.join(name))

    def has(self, name: str) -> bool:
        return os.path.isfile(self.join(name))

    def is_link(self, name: str) -> bool:
        return os.path.islink(self.join(name))

    def is_large(self) -> bool:
        if self.name not in _large:
            with os.scandir(self.name) as entries:
                if next(itertools.islice(entries, FEW_ON_A_DISK, None), None):
                    _large.add(self.name)
        return self.name in _large

    def changing(self) -> contextlib.AbstractContextManager[object]:
        return locks.changing(self.name)

    def wait_for_changes(self) -> None:
        locks.wait_for_changes(self.name)

    def files(self, *, with_folders: bool = False) -> dict[str, Listed]:
        found: dict[str, Listed] = {}
        gone, names = set(), os.listdir(self.name)
        while names:
            name = names.pop()
            try:
                found[name] = self._look_at(name)
            except FileNotFoundError:  # whoever removed it may have put another in its place
                gone.add(name)
                names = list(set(os.listdir(self.name)) - gone - found.keys())
        return {n: each for n, each in found.items() if with_folders or not each.is_directory}

    def files_below(self, names: Collection[str]) -> dict[str, dict[str, Listed]]:
        """What each of these subfolders holds. One that is gone holds nothing."""
        found: dict[str, dict[str, Listed]] = {name: {} for name in names}
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found[name] = self.below(name).files(with_folders=True)
        return found

    def look_at(self, name: str) -> Listed | None:
        return self._look_at(name) if self.has(name) else None

    def _look_at(self, name: str) -> Listed:
        path = self.join(name)
        try:
            status = os.lstat(path)
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOTCONN):  # as of a mount that has died
                raise
            return Listed(None, False, 1, False)  # whoever needs it fails to read it
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link and os.path.exists(path):
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return Listed(None, is_link, 0, False, True)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        is_settled = time.time_ns() - status.st_mtime_ns > _CLOCK_TICK
        return Listed((status.st_ino, size, status.st_mtime_ns), is_link, size, is_settled)

    def write(self, name: str, data: bytes) -> None:
        if os.path.lexists(path := self.join(name)):  # a link or a pipe is not written through
            self.remove(name)
        Path(path).write_bytes(data)

    def remove(self, name: str) -> None:
        Path(self.name, name).unlink(missing_ok=True)

    def rename(self, name: str, free_name: str) -> bool:
        """False if this disk cannot."""
        try:
            os.rename(self.join(name), self.join(free_name))
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        copies.sync_folder(self.name)
        return True

    def move(self, name: str, free_name: str) -> None:
        if not self.rename(name, free_name):
            copies.copy(self.join(name), self.join(free_name))
            self.remove(name)
            copies.sync_folder(self.name)

    def remove_tree(self, name: str) -> None:
        """A file or a link, or a folder with all that is in it."""
        path = Path(self.name, name)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            self.remove(name)


class RemoteFolder:
    def __init__(self, url: str, place: Remote | None = None) -> None:
        """With a `place`, the URL serves only for messages."""
        self._fixed = place
        # In zip://run::s3://bucket/all.zip, the folder's path ends at the second link.
        chain = re.fullmatch(r"(.*?://[^\[]*?)(::.*)", url, re.DOTALL)
        inner, self._outer = chain.groups() if chain else (url, "")
        self._url = inner if inner.endswith("/") else f"{inner}/"
        self._options = streams.options_of(url)
        self.name = streams.name_of(url)

    def _place(self, name: str = "") -> Remote:
        """Looked up each time, since fsspec gives each thread its own connection where it must."""
        place = self._fixed or streams.locate(self.join(""))
        assert isinstance(place, Remote)
        path = posixpath.join(place.path, name) if name else place.path
        return Remote(place.system, path, streams.name_of(self.join(name)))

    def create(self) -> None:
        place = self._place()
        if not place.is_object_store:  # where it would make a bucket out of a typing error
            with place.reporting():
                place.system.makedirs(place.path, exist_ok=True)

    def join(self, name: str) -> str:
        return streams.with_options(self._url + name + self._outer, self._options)

    def at(self, name: str) -> streams.FileLike:
        """Takes the name literally, which a URL may not."""
        return self._place(name).unopened()

    def below(self, name: str) -> RemoteFolder:
        return RemoteFolder(self.join(name), self._place(name) if self._fixed else None)

    def look_at(self, name: str) -> Listed | None:
        place = self._place(name)
        try:
            with place.reporting():
                listed = _listed(place.info())
        except FileNotFoundError:
            return None
        return None if listed.is_directory else listed

    def has(self, name: str) -> bool:
        return self.look_at(name) is not None

    def is_link(self, name: str) -> bool:
        return False

    def is_large(self) -> bool:
        if self.name not in _large and len(self.files()) > FEW_ON_A_URL:
            _large.add(self.name)
        return self.name in _large

    def changing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def wait_for_changes(self) -> None:
        """A URL has no locks to tell of them."""

    def files(self, *, with_folders: bool = False) -> dict[str, Listed]:
        """An object store may have a file and a folder of one name. The file then counts."""
        place = self._place()
        try:
            with place.reporting():
                place.forget()
                listing = place.system.ls(place.path, detail=True)
        except FileNotFoundError:  # an object store has no empty folders
            return {}
        found = [(posixpath.basename(info["name"].rstrip("/")), _listed(info)) for info in listing]
        folders = {name: each for name, each in found if each.is_directory and with_folders}
        return folders | {name: each for name, each in found if not each.is_directory}

    def files_below(self, names: Collection[str]) -> dict[str, dict[str, Listed]]:
        """S3 lists all the subfolders that begin alike at once, in place of a request for each."""
        place = self._place()
        if not is_a(place.system, "S3FileSystem"):
            return {name: self.below(name).files(with_folders=True) for name in names}
        found: dict[str, dict[str, Listed]] = {name: {} for name in names}
        for prefix in {re.split(r"(?<=.)\d", name)[0] for name in names}:
            with place.reporting():
                listing = place.system.find(place.path, prefix=prefix, detail=True)
            for path, info in listing.items():
                name, *way = path.removeprefix(place.path.rstrip("/") + "/").split("/")
                if name in found and way and way[0]:
                    found[name][way[0]] = _FOLDER if way[1:] else _listed(info)
        return found

    def write(self, name: str, data: bytes) -> None:
        place = self._place(name)
        with place.reporting():
            place.system.pipe_file(place.path, data)

    def remove(self, name: str) -> None:
        place = self._place(name)
        with contextlib.suppress(FileNotFoundError), place.reporting():
            place.system.rm_file(place.path)

    def move(self, name: str, free_name: str) -> None:
        """A kill may leave the file under both names."""
        copies.copy(self.at(name), self.at(free_name))
        self.remove(name)

    def remove_tree(self, name: str) -> None:
        """Not with fsspec's `rm`, which would take a name such as "epoch[1]" for a glob."""
        if self.has(name):
            self.remove(name)
            return
        place = self._place(name)
        with contextlib.suppress(FileNotFoundError), place.reporting():
            place.forget()
            found = list(place.system.walk(place.path, topdown=False))
            for folder, _, files in found or [(place.path, [], [])]:
                for file in files:
                    place.system.rm_file(posixpath.join(folder, file))
                with contextlib.suppress(FileNotFoundError):  # it went with its last file
                    _remove_empty(place, folder)


def _remove_empty(place: Remote, folder: str) -> None:
    """Some servers for S3 keep an empty folder, and then take no file of its name."""
    if not place.is_object_store:
        place.system.rmdir(folder)
    elif is_a(place.system, "S3FileSystem"):
        bucket, key, _ = place.system.split_path(folder)
        place.system.call_s3("delete_object", Bucket=bucket, Key=key.rstrip("/") + "/")
        place.forget()


def _listed(info: dict[str, Any]) -> Listed:
    if info["type"] == "directory":
        return _FOLDER
    return Listed(version_of(info), info["type"] == "link", info["size"] or 0, has_tag(info))


Folder = LocalFolder | RemoteFolder


def folder_at(directory: str | os.PathLike[str]) -> Folder:
    path = os.fsdecode(directory)
    place = streams.locate(path)
    return LocalFolder(os.fsdecode(place)) if isinstance(place, bytes) else RemoteFolder(path)


def places_of(f: streams.FileLike) -> list[tuple[Folder, str]]:
    """The folder of a file, and its name there. A symlink's target comes after the link itself.

    There are none for a file object, nor on a web server, which lists no folders.
    """
    place = streams.locate(f)
    if isinstance(place, bytes):
        path = os.fsdecode(place)
        paths = [path, os.path.realpath(path)] if os.path.islink(path) else [path]
        return [(LocalFolder(above), name) for above, name in map(os.path.split, paths)]
    if place is None or place.is_http:
        return []
    above, name = posixpath.split(place.path)
    url = place.name.removesuffix(name)
    system = place.system
    while is_a(system, "CachingFileSystem"):  # which would fetch each file whole, or an old copy
        system = system.fs
    return [(RemoteFolder(url, Remote(system, above, url)), name)]
